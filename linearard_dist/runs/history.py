"""metrics.jsonl: a line of figures for each step."""

import contextlib
import json
import os
from typing import Any

from linearard_dist.runs import atomic
from linearard_dist.runs.folder import RunFolder

Row = dict[str, Any]


def read_metrics(run: RunFolder) -> list[Row]:
    """The logged steps. A line that a crash cut short is dropped."""
    rows = []
    for line in run.metrics.read_bytes().splitlines() if run.metrics.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def rewrite(run: RunFolder, rows: list[Row]) -> None:
    atomic.write_text(run.metrics, "".join(json.dumps(row) + "\n" for row in rows))


def append(run: RunFolder, row: Row, *, durably: bool) -> None:
    with atomic.writing(run.metrics), run.metrics.open("a") as file:
        file.write(json.dumps(row) + "\n")
        if durably:
            file.flush()
            os.fsync(file.fileno())
