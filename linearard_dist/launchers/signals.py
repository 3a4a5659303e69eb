"""The signals that ask a job to stop: Ctrl-C, SIGTERM, and SIGHUP from a terminal that was dropped."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def handle(handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """Gives the handlers from before. Under nohup, SIGHUP stays ignored."""
    wanted = [number for number in STOPPING if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    before: dict[int, Any] = {number: signal.signal(number, handler) for number in wanted}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPPING)
    return before


@contextlib.contextmanager
def handled_by(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread gets signals, so in any other this does nothing."""
    before = handle(handler) if threading.current_thread() is threading.main_thread() else {}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """A process that is started within gets no signal until it has called `handle`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPPING)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def stop_on_signals() -> threading.Event:
    """An event that these signals set, in place of ending the process."""
    stop = threading.Event()
    handle(lambda *_: stop.set())
    return stop
