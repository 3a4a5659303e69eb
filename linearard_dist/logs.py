"""Logging handlers for the package: one for the console, and one for a run's log file."""

import contextlib
import logging
import logging.handlers
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from linearard_dist.errors import printable
from linearard_dist.progress import TICK

PACKAGE = logging.getLogger("linearard_dist")
ONCE = {"once": True}  # as a record's `extra`: the console shows the same text only once
_ERASE_LINE = "\r\x1b[K"


def write(stream: TextIO, text: str) -> bool:
    """Write and flush. Returns False if the pipe or terminal has closed, which must not end the job.

    The stream is then redirected to /dev/null, so that later writes succeed.
    """
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with Path(os.devnull).open("w") as devnull:
            os.dup2(devnull.fileno(), stream.fileno())
        return False
    return True


class Console(logging.Handler):
    """Prints warnings and errors to stderr, and the rest to `stream`, by default stdout.

    On a terminal, each progress update overwrites the one before it.
    """

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self._progress_shown = False
        self._shown: set[str] = set()
        super().__init__(TICK if self._stream.isatty() else logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self.flush()
        text = printable(self.format(record))
        if text in self._shown:
            return
        if getattr(record, "once", False):
            self._shown.add(text)
        if record.levelno >= logging.WARNING:
            write(sys.stderr, f"{record.levelname.capitalize()}: {text}\n")
        elif self.level == TICK and getattr(record, "is_progress", False):
            self._progress_shown = True
            write(self._stream, text[: shutil.get_terminal_size().columns - 1])
        else:
            write(self._stream, f"{text}\n")

    def flush(self) -> None:
        """Erase the progress line, if one is shown."""
        if self._progress_shown:
            self._progress_shown = False
            write(self._stream, _ERASE_LINE)


class _FileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. A full disk is reported by the next write of something more important than the log."""


@contextlib.contextmanager
def add_handler(handler: logging.Handler) -> Iterator[None]:
    """Also send the package's records to `handler` inside the block, and close it afterwards."""
    level = PACKAGE.level
    PACKAGE.addHandler(handler)
    PACKAGE.setLevel(level or TICK)
    try:
        yield
    finally:
        PACKAGE.setLevel(level)
        PACKAGE.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.flush()
            handler.close()


@contextlib.contextmanager
def console_logging() -> Iterator[None]:
    """Print the package's records inside the block, unless the calling program has set up logging for them."""
    if PACKAGE.handlers or PACKAGE.level or PACKAGE.isEnabledFor(logging.INFO):
        yield
        return
    propagate = PACKAGE.propagate
    PACKAGE.propagate = False
    try:
        with add_handler(Console()):
            yield
    finally:
        PACKAGE.propagate = propagate


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """Drop the package's records below the level of a warning inside the block."""
    level = PACKAGE.level
    PACKAGE.setLevel(logging.WARNING)
    try:
        yield
    finally:
        PACKAGE.setLevel(level)


def replace_handlers(handler: logging.Handler) -> None:
    """Send the package's records to `handler` and nowhere else. Only for a process that runs no code of the user's."""
    PACKAGE.handlers = [handler]
    PACKAGE.propagate = False
    PACKAGE.setLevel(TICK)


class RunLog(logging.handlers.MemoryHandler):
    """The handler for run.log. It buffers records until the job may write to its folder, and calls `open`."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        self.setLevel(logging.INFO)

    def open(self, path: Path) -> None:
        """Append the buffered records to `path`, and all later ones as they come."""
        file = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()

    def record_failure(self, error: Exception) -> None:
        """Write the job's cause of failure to the file only. The launcher prints it."""
        self.handle(PACKAGE.makeRecord(PACKAGE.name, logging.ERROR, "", 0, str(error), (), None))
