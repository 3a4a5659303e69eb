"""Handle the signals that ask a job to stop: Ctrl-C, SIGTERM, and SIGHUP from a closed terminal."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Handler = Callable[[int, Any], None]


def install_handler(handler: Handler) -> dict[int, Any]:
    """Handle and unblock the stop signals. Returns the previous handlers, by signal number."""
    previous: dict[int, Any] = {}
    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            previous[number] = signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return previous


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    """Use `handler` inside the block. Only the main thread receives signals, so in any other this does nothing."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = install_handler(handler)
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, signal.SIG_DFL if old_handler is None else old_handler)


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Block the stop signals. A process started inside the block receives none until it calls `install_handler`."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def stop_on_signals() -> threading.Event:
    """Return an event that the stop signals set from now on. They no longer end the process.

    A handler runs in the main thread, and takes the event's lock. So that thread may only ask `is_set`.
    """
    stop = threading.Event()
    first_signal = threading.Lock()

    def request_stop(*_: Any) -> None:
        if first_signal.acquire(blocking=False):  # a second signal can interrupt `set`, and must not wait for its lock
            stop.set()

    install_handler(request_stop)
    return stop
