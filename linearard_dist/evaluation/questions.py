"""Reading `eval.qa`: JSON Lines in SQuAD's columns."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow

from linearard_dist.errors import InputError, first_line

_FORM = 'Each line should be like {"context": "...", "question": "...", "answers": ["..."]}'


class Question(NamedTuple):
    context: str
    question: str
    answer: str  # the first that the row gives


def read_questions(path: str) -> list[Question]:
    """Rows with no answer, as SQuAD 2 has them, are passed over."""
    try:
        with pyarrow.input_stream(path) as stream:
            raw = stream.read()
        lines = raw.decode(json.detect_encoding(raw)).split("\n")
    except (OSError, ValueError) as error:
        raise InputError(f"eval.qa: cannot read {path} from {Path.cwd()} ({first_line(error)}). {_FORM}") from None
    rows = (_parse(line, f"eval.qa: {path}, line {n}") for n, line in enumerate(lines, 1) if line.strip())
    if not (questions := [row for row in rows if row.answer]):
        raise InputError(f"eval.qa: {path} has no question with an answer. {_FORM}")
    return questions


def _parse(line: str, where: str) -> Question:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        raise InputError(f"{where}: not JSON. {_FORM}") from None
    row = row if isinstance(row, dict) else {}
    answer: Any = row.get("answers")
    while isinstance(answer, dict | list):
        answer = answer.get("text") if isinstance(answer, dict) else next(iter(answer), "")
    cells = {"context": row.get("context"), "question": row.get("question"), "answers": answer}
    if wrong := [name for name, cell in cells.items() if not isinstance(cell, str)]:
        raise InputError(f"{where}: no text under '{wrong[0]}'. {_FORM}")
    return Question(*(str(cell).encode(errors="replace").decode().strip() for cell in cells.values()))
