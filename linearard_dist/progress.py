"""Progress reports for slow phases of work, through `logging`. The heartbeat and status.json read them too."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

TICK = logging.DEBUG + 5  # the log level of the frequent updates, which only a terminal shows
TICK_SECONDS = 0.5
LINE_SECONDS = 10  # between the updates at level INFO, which a log file keeps

log = logging.getLogger(__name__)
T = TypeVar("T")
_active: list["Phase"] = []  # the outermost first. Other threads change it, so readers take a copy
_background = threading.local()


@dataclass(eq=False)
class Phase:
    """The counts of one phase. Use `phase` to open one."""

    name: str
    total: float | None = None
    unit: str = ""
    done: float = 0
    note: str = ""  # shown in place of the counts
    start_time: float = field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        self.done += amount

    def track(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, and count each one as done when the next is requested."""
        for item in items:
            yield item
            self.advance()

    def __str__(self) -> str:
        elapsed = duration(time.monotonic() - self.start_time)
        if detail := self.note or self._counts():
            return f"{self.name}: {detail} ({elapsed})"
        return f"{self.name} ({elapsed})"

    def _counts(self) -> str:
        if self.total:
            return f"{self.done:,.0f} of {self.total:,.0f} {self.unit}".rstrip()
        if self.done:
            return f"{self.done:,.0f} {self.unit}".rstrip()
        return ""


def duration(seconds: float) -> str:
    """Format seconds as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def mark_background_thread() -> None:
    """From now on, this thread's phases count as progress, but do not hide those of the other threads."""
    _background.is_marked = True


def current() -> Phase | None:
    """Return the innermost phase that this process is in, if any."""
    return next(reversed(_active.copy()), None)


def position() -> list[tuple[str, float]]:
    """Return the name and count of each open phase. The result changes whenever this process makes progress."""
    return [(phase.name, phase.done) for phase in _active.copy()]


@contextlib.contextmanager
def phase(name: str, total: float | None = None, unit: str = "", quiet: bool = False) -> Iterator[Phase]:
    """Report progress from a background thread, for as long as the block runs.

    Args:
        name: What is being done, such as "Hashing".
        total: The count at which the phase is complete, if that is known.
        unit: What is counted, such as "files".
        quiet: Do not announce the start, so that a log shows the phase only if it is slow.

    Yields:
        The phase, whose count the caller advances.
    """
    new_phase = Phase(name, total, unit)
    ended = threading.Event()

    def report() -> None:
        last_line_time = time.monotonic()
        while not ended.wait(TICK_SECONDS):
            if current() is not new_phase:
                continue
            level = TICK
            if time.monotonic() - last_line_time >= LINE_SECONDS:
                level = logging.INFO
                last_line_time = time.monotonic()
            log.log(level, "%s", new_phase, extra={"is_progress": True})

    log.log(logging.DEBUG if quiet else logging.INFO, "%s", name)
    reporter = threading.Thread(target=report, daemon=True)
    if getattr(_background, "is_marked", False):
        _active.insert(0, new_phase)
    else:
        _active.append(new_phase)
    reporter.start()
    try:
        yield new_phase
    finally:
        ended.set()
        reporter.join()
        _active.remove(new_phase)
