"""Call a function in a fresh interpreter, and pass its log records, its result and its errors back to the caller.

The caller keeps its own environment, modules and GPU memory, and unlike with `multiprocessing`, its main script is
not run again. The child stays in the caller's process group, so the terminal suspends and resumes both.
"""

import contextlib
import logging
import logging.handlers
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

import psutil

from linearard_dist import logs
from linearard_dist.errors import JobError, StoppedError
from linearard_dist.imports import safe_path
from linearard_dist.launchers import signals
from linearard_dist.launchers.libraries import loading_libraries

POLL_SECONDS = 0.2
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from linearard_dist.launchers import process as p; p.serve(p.Connection(int(sys.argv[1])))"
)

log = logging.getLogger(__name__)


class PipeHandler(logging.handlers.QueueHandler):
    """Sends log records, and other messages, to the parent process for as long as it listens."""

    def __init__(self, connection: Connection) -> None:
        logging.Handler.__init__(self)
        self._connection = connection
        self._send_lock = threading.RLock()

    def enqueue(self, record: Any) -> None:
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.send(record)


def receive(connection: Connection) -> Any:
    """Return the next message from a `PipeHandler`. A log record is logged here, and None is returned."""
    message = connection.recv()
    if not isinstance(message, logging.LogRecord):
        return message
    logger = logging.getLogger(message.name)
    if logger.isEnabledFor(message.levelno):
        logger.handle(message)
    return None


def start(connection: Connection) -> int:
    """Start a process that runs `serve(connection)`, and return its id."""
    command = [sys.executable, "-P", "-c", _BOOT, str(connection.fileno()), *safe_path()]
    with signals.blocked():
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[connection.fileno()])
    threading.Thread(target=child.wait, daemon=True).start()
    return child.pid


def call(function: str, *arguments: Any) -> Any:
    """Call `function(*arguments)` in a new process, and return its result.

    A stop signal asks the child to stop, and a second Ctrl-C kills it.

    Args:
        function: Its name as "module:name", so that only the child imports it.
        *arguments: They are pickled, and so is the result.

    Raises:
        JobError: If the function raised any error, or the child was killed.
        KeyboardInterrupt: If Ctrl-C stopped the child.
    """
    parent_end, child_end = multiprocessing.Pipe()
    with child_end:
        child = psutil.Process(start(child_end))
    received_signals: list[int] = []
    try:
        with parent_end, signals.handled_by(lambda number, _: received_signals.append(number)):
            parent_end.send((function, arguments))
            result, error = _wait_for_outcome(parent_end, child, received_signals)
            if received_signals.count(signal.SIGINT) < 2:
                psutil.wait_procs([child], timeout=10)
    finally:
        _kill_tree(child)
    if signal.SIGINT in received_signals and isinstance(error, StoppedError):
        raise KeyboardInterrupt(str(error)) from error
    if error:
        raise error
    return result


def _wait_for_outcome(
    connection: Connection, child: psutil.Process, received_signals: list[int]
) -> tuple[Any, Exception | None]:
    """Relay the child's log until it sends (result, error). A signal handler appends to `received_signals`."""
    stop_sent = False
    while received_signals.count(signal.SIGINT) < 2:
        if received_signals and not stop_sent:
            stop_sent = True
            log.info("Stopping. A second Ctrl-C ends it at once")
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()
        try:
            outcome = receive(connection) if connection.poll(POLL_SECONDS) else None
        except (EOFError, ConnectionError):
            return None, JobError(f"process {child.pid} was killed: the machine may have run out of memory")
        if outcome:
            return outcome
    return None, StoppedError("Ended at once. The same command resumes from the last checkpoint.")


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [root, *root.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)


def serve(connection: Connection) -> None:
    """The child's side of `call`: run the function that arrives, send back (result, error), and exit."""

    def interrupt(*_: Any) -> None:
        signals.install_handler(lambda *_: None)  # one request often arrives twice
        raise KeyboardInterrupt

    def stop_when_orphaned() -> None:
        connection.poll(None)  # the parent sends nothing more, so this returns when its end closes
        os.kill(os.getpid(), signal.SIGTERM)

    to_parent = PipeHandler(connection)
    result = None
    error: JobError | None = None
    logs.replace_handlers(to_parent)
    try:
        signals.install_handler(interrupt)
        function, arguments = connection.recv()
        threading.Thread(target=stop_when_orphaned, daemon=True).start()
        with loading_libraries():
            resolved = pkgutil.resolve_name(function)
        result = resolved(*arguments)
    except KeyboardInterrupt:
        error = StoppedError("Stopped on request.")
    except JobError as failure:
        error = failure
    except OSError as failure:
        error = JobError(str(failure))
    except Exception:
        error = JobError(f"an unexpected error, which is a fault of ours:\n{traceback.format_exc()}")
    signals.install_handler(lambda *_: None)
    to_parent.enqueue((result, error))
    logs.write(sys.stdout, "")  # flushes
    os._exit(0)  # unloading PyTorch takes seconds, and streamed datasets can abort in it
