"""The ways a command ends badly, and how each is reported."""

import difflib
from collections.abc import Iterable


class JobError(Exception):
    """A failure whose message is all that the user needs. Running the job again would not help."""

    exit_status = 1
    retry = False


class InputError(JobError, ValueError):
    """The recipe, data, model or layout is wrong. The message names the key or file, and the remedy."""

    exit_status = 2


class RequirementError(JobError):
    """The work is done, and its result falls short of what `--require` asked for."""

    exit_status = 3


class StoppedError(JobError):
    """The job was asked to stop, and did."""


class RankLostError(JobError):
    """A rank died, stalled or crashed. A restart may get further."""

    retry = True


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word: its nearest match, or else every choice."""
    known = list(known)
    match = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean '{match[0]}'?" if match else f"choose from {', '.join(known)}"


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
