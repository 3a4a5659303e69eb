"""Extend each model by the command that a user would type, and print the docs' table of gates.

Baselines and ablations go through the same gates. A run that is in --runs already is resumed or only read, so the
command can be stopped and started again.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from tabulate import tabulate

from benchmarks.common import RESULTS, save
from linearard_dist.config.reader import dump_recipe
from linearard_dist.runs.folder import RunFolder

Tree = dict[str, Any]
LEAD = "135M"
NO_RELATION = "135M, no relation"  # the lead's resolved recipe, without that term
DAMAGED = "linear scaling and CPT"
REPAIRED = f"{DAMAGED}, repaired"
BUILDS_ON = {NO_RELATION: LEAD, REPAIRED: DAMAGED}


class Row(NamedTuple):
    command: str
    corpora: tuple[str, ...] = ("books",)
    gib: float = 12  # its memory, where rows share the card


ROWS = {
    LEAD: Row("extend HuggingFaceTB/SmolLM2-135M --to 32k"),
    "360M-Instruct": Row("extend HuggingFaceTB/SmolLM2-360M-Instruct --to 32k", ("books", "chat"), gib=18),
    "1.7B": Row("extend HuggingFaceTB/SmolLM2-1.7B --to 32k", gib=40),
    "pythia-160m": Row("extend EleutherAI/pythia-160m --to 8k"),
    "SmolLM-135M, 16×": Row("extend HuggingFaceTB/SmolLM-135M --to 32k"),
    NO_RELATION: Row("train", corpora=()),
    "135M, no calibration": Row("extend HuggingFaceTB/SmolLM2-135M --to 32k auto.calibrate=false"),
    "135M, no data": Row("extend HuggingFaceTB/SmolLM2-135M --to 32k", corpora=()),
    "CPT": Row("train cpt-smollm2-135m"),
    "LongReD": Row("train longred-smollm2-135m"),
    "the paper's recipe": Row("train paper-smollm2-135m"),
    DAMAGED: Row("train cpt-smollm2-135m rope.type=linear stages.0.steps=64 stages.0.lr=3e-4 eval.untrained=false"),
    REPAIRED: Row("extend --teacher HuggingFaceTB/SmolLM2-135M eval.untrained=false"),
}


def run_of(label: str, runs: Path) -> RunFolder:
    return RunFolder(runs / re.sub(r"\W+", "-", label))


def words_of(label: str, data: Path, runs: Path) -> list[str]:
    """The row's arguments to `linearard`, for a GPU of its own."""
    row = ROWS[label]
    words = row.command.split()
    sources = {name: str(data / f"{name}-train.jsonl.gz") for name in row.corpora}
    if label == REPAIRED:
        words.insert(1, str(run_of(DAMAGED, runs).model))
    if label == NO_RELATION:
        words.append(str(write_without_relation(runs)))
    elif words[0] == "train":
        words.append(f"data={json.dumps({'corpora': sources})}")
    else:
        words += [f"--data={name}={source}" for name, source in sources.items()]
    return [*words, f"eval.qa={data / 'qa-validation.jsonl.gz'}"]


def command_line(words: list[str], run: RunFolder) -> list[str]:
    return [sys.executable, "-m", "linearard_dist", *words, f"output={run.path}"]


def run_logged(words: list[str], run: RunFolder) -> None:
    """Run `linearard` into `run`, with its output in a file beside that."""
    run.path.parent.mkdir(parents=True, exist_ok=True)
    # Against fragmentation, with which a job can hold 1.6 times what it uses, and leave its neighbours short.
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} | dict(os.environ)
    with run.path.with_suffix(".log").open("a") as log:
        subprocess.run(command_line(words, run), stdout=log, stderr=subprocess.STDOUT, env=environment, check=True)


def write_without_relation(runs: Path) -> Path:
    recipe = yaml.safe_load(dump_recipe(run_of(LEAD, runs).read_recipe()))
    for stage in recipe["stages"]:
        for batch in (stage, *stage["mix"]):
            batch["loss"]["relation"] = 0
    path = runs / "no-relation.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return path


def measure(label: str, arguments: argparse.Namespace) -> Tree:
    """Run the row unless it has been judged, and describe it."""
    run = run_of(label, arguments.runs)
    if not run.report.exists():
        memory = [f"memory.gib={ROWS[label].gib}"] if arguments.jobs > 1 else []
        run_logged([*words_of(label, arguments.data, arguments.runs), *memory, *arguments.overrides], run)
    return describe_run(label, run)


def describe_run(label: str, run: RunFolder) -> Tree:
    """What a finished run chose, and its gates."""
    recipe = run.read_recipe()
    evaluation = json.loads(run.evaluation.read_text())
    hidden = ("advice", "topic", "description")
    return {
        "row": label,
        "tokens": recipe.tokens,
        "precision": evaluation["precision"],
        "rope": recipe.rope.model_dump(exclude_none=True),
        "lr": recipe.stages[0].lr,
        "ready": evaluation["ready"],
        "gates": [{key: value for key, value in gate.items() if key not in hidden} for gate in evaluation["gates"]],
    }


def table(rows: list[Tree]) -> str:
    """In Markdown, with failed gates in bold."""

    def cell(gate: Tree) -> str:
        figure = "not measured" if gate["value"] is None else f"{gate['value']:.{3 if gate['limit'] < 10 else 2}f}"
        return f"**{figure}**" if gate["passed"] is False else figure

    def heading(gate: Tree) -> str:
        return gate["corpus"].removeprefix("builtin:") if gate["name"] == "short_accuracy" else f"`{gate['name']}`"

    lines = [{"": row["row"]} | {heading(gate): cell(gate) for gate in row["gates"]} for row in rows]
    return tabulate(lines, "keys", tablefmt="github", disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of text that docs/results.md describes")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every recipe")
    parser.add_argument("--row", action="append", choices=ROWS)
    parser.add_argument("--jobs", type=int, default=1, help="rows at once")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"))
    parser.add_argument("--output", type=Path, default=RESULTS / "quality.json", help="updated only on a GPU")
    arguments = parser.parse_intermixed_args()
    kept = json.loads(arguments.output.read_text())["results"] if arguments.output.exists() else []
    rows = {row["row"]: row for row in kept if torch.cuda.is_available()}
    asked = arguments.row or list(ROWS)
    for label in asked:
        if label in BUILDS_ON:
            measure(BUILDS_ON[label], arguments)

    failed = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        labels = {pool.submit(measure, label, arguments): label for label in asked}
        for done in as_completed(labels):
            if error := done.exception():
                failed.append(labels[done])
                print(f"Failed: {labels[done]}: {error!r}", flush=True)
                continue
            print(f"Measured: {labels[done]}", flush=True)
            rows[labels[done]] = done.result()
            if torch.cuda.is_available():
                save(arguments.output, [rows[label] for label in ROWS if label in rows])
    print(table([rows[label] for label in ROWS if label in rows and label not in failed]))
    if failed:
        raise SystemExit(f"Error: not measured: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
