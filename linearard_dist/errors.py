"""The errors that a command can end with, their exit statuses, and helpers for their messages."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class JobError(Exception):
    """A failure whose message is all that the user needs. Running the job again would not help."""

    exit_status = 1
    retry = False  # whether a launcher that can restart the job should do so

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(JobError, ValueError):
    """The recipe, data, model or layout is wrong. The message names the key or file, and the remedy."""

    exit_status = 2


class RequirementError(JobError):
    """The work is done, and its result falls short of what `--require` asked for."""

    exit_status = 3


class StoppedError(JobError):
    """The job was asked to stop, and did."""


class RankLostError(JobError):
    """A rank died, stalled or crashed. A restart may succeed."""

    retry = True


@contextlib.contextmanager
def errors_under(key: str) -> Iterator[None]:
    """Within this context, bad input that would be blamed on the recipe's `model` is blamed on `key`."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith("model: "):
            raise
        raise InputError(key + str(error).removeprefix("model")) from None


def printable(text: str) -> str:
    """Escape control characters, so that a file's name or text cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about a misspelt word: its nearest match in `known`, or else all of them."""
    known = list(known)
    match = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean '{match[0]}'?" if match else f"choose from {', '.join(known)}"


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, shortened, or its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
