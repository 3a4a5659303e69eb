"""Time `linearard extend` from the command to the report, beside continued pre-training. Nothing is reused."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmarks.common import record
from benchmarks.quality import LEAD, ROWS, command_line, run_of, words_of
from linearard_dist.runs import history

PHASES = (
    "Loading the teacher",
    "Generating",
    "Calibrating",
    "Scanning",
    "Evaluating the teacher",
    "Evaluating the untrained",
    "Loading the student",
    "Training",
    "Exporting",
    "Evaluating the trained",
)


def timed(label: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """Run a row of benchmarks.quality. Return its seconds, and the second at which each phase began."""
    run = run_of(label, arguments.runs)
    command = command_line([*words_of(label, arguments.data, arguments.runs), *arguments.overrides], run)
    environment = os.environ | {"LINEARARD_REUSE": "0"}
    timeline = {}
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as job:
        for line in job.stdout or ():
            print(line, end="", flush=True)
            for phase in filter(line.startswith, PHASES):
                timeline.setdefault(phase, round(time.monotonic() - began))
    if job.returncode:
        raise SystemExit(job.returncode)
    seconds = round(time.monotonic() - began)

    stages = run.read_recipe().stages
    steps = [row for row in history.read_metrics(run) if "tokens_per_s" in row]
    models = json.loads(run.evaluation.read_text())["models"]
    return {
        "row": label,
        "seconds": seconds,
        "began_at": timeline,
        "step_seconds": round(sum(stages[row["stage"]].step_tokens / row["tokens_per_s"] for row in steps), 1),
        "evaluation_seconds": {role: model["seconds"] for role, model in models.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of text that docs/results.md describes")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every command")
    parser.add_argument("--row", action="append", choices=ROWS, help=f"may be repeated (default: {LEAD} and CPT)")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"), help="benchmarks.quality takes them up")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_intermixed_args()
    labels = arguments.row or [LEAD, "CPT"]
    for label in labels:
        if (path := run_of(label, arguments.runs).path).exists():
            raise SystemExit(f"Error: {path} exists, and would be resumed: choose other --runs")
    results = []
    for label in labels:
        results.append(timed(label, arguments))
        print(results[-1], flush=True)
        record(arguments.output, "extend", results)


if __name__ == "__main__":
    main()
