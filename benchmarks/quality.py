"""Extend SmolLM2 by each method at one token budget, and put every result through the same gates.

What is in --runs already is kept, so the command can be stopped and started again. It prints the docs' tables.
"""

import argparse
import json
import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

import linearard_dist as ld
from benchmarks.common import RESULTS, save
from linearard_dist import logs
from linearard_dist.config.evaluation import Eval
from linearard_dist.config.reader import dump_recipe, load_recipe
from linearard_dist.evaluation import command
from linearard_dist.evaluation.subject import run_subjects
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.runs.folder import RunFolder
from linearard_dist.training.settling import settle

Tree = dict[str, Any]
SMALL, CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
FIXED = ["eval.enabled=false", "checkpoint.every=0", "parallel={teachers: 0, students: 1}"]


def parts(tree: Tree) -> list[Tree]:
    return [part for stage in tree["stages"] for part in (stage, *stage["mix"])]


def weigh(**factors: float) -> Callable[[Tree], None]:
    def change(tree: Tree) -> None:
        for part in parts(tree):
            part["loss"] |= {term: part["loss"][term] * factor for term, factor in factors.items()}

    return change


def everywhere(**keys: Any) -> Callable[[Tree], None]:
    def change(tree: Tree) -> None:
        for part in parts(tree):
            part |= keys

    return change


def drop_drills(tree: Tree) -> None:
    for stage in tree["stages"]:
        stage["loss"]["lm"] *= stage.pop("drills")["text_weight"]


def drop_mix(place: int) -> Callable[[Tree], None]:
    def change(tree: Tree) -> None:
        for stage in tree["stages"]:
            del stage["mix"][place]

    return change


class Row(NamedTuple):
    recipe: str = "auto"  # or a built-in one
    overrides: tuple[str, ...] = ()
    corpora: tuple[str, ...] = ("books",)
    change: Callable[[Tree], None] | None = None  # to the automatic recipe, once it is settled
    subject: str = "trained"


ROWS = {
    "untrained YaRN": Row("smollm2-135m", subject="untrained"),
    "smollm2-135m": Row("smollm2-135m"),
    "CPT": Row("cpt-smollm2-135m"),
    "LongReD": Row("longred-smollm2-135m"),
    "the paper's recipe": Row("paper-smollm2-135m"),
    "extend": Row(),
    "extend, seed 1": Row(overrides=("seed=1",)),
    "extend, no data": Row(corpora=()),
    "extend, 128K": Row(overrides=("rope.target_length=128k",)),
    "extend, 360M-Instruct": Row(overrides=(f"model={CHAT}",), corpora=("books", "chat")),
    "no relation": Row(change=weigh(relation=0)),
    "no relation, twice the logit": Row(change=weigh(relation=0, logit=2)),
    "no logit": Row(change=weigh(logit=0)),
    "no drills": Row(change=drop_drills),
    "no anchor": Row(change=drop_mix(0)),
    "no quiz": Row(change=drop_mix(1)),
    "YaRN's cut-off": Row(overrides=("rope.type=yarn", "rope.factor=8", "rope.attention_factor=1.09")),
    "relation at the teacher's positions": Row(change=everywhere(relation_positions="teacher")),
    "relation on all layers": Row(change=everywhere(layers="all")),
}


def held_out(data: Path, corpus: str) -> str:
    return str(data / f"{corpus}-validation.jsonl.gz")


def recipe_for(row: Row, output: Path, arguments: argparse.Namespace) -> Tree:
    keys = [f"output={output}", f"memory.gib={arguments.gib}", *FIXED, *row.overrides, *arguments.overrides]
    files = {name: str(arguments.data / f"{name}-train.jsonl.gz") for name in row.corpora}
    if row.recipe != "auto":
        return load_recipe(row.recipe, [f"data={json.dumps({'source': files['books']})}", *keys]).model_dump()
    corpora = {name: {"source": file, "validation": held_out(arguments.data, name)} for name, file in files.items()}
    tree = {"model": SMALL, "rope": {"target_length": "32k"}, "stages": "auto", "data": {"corpora": corpora or None}}
    asked = load_recipe(tree, keys)
    if not row.change:
        return yaml.safe_load(dump_recipe(asked))
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    asked = asked.model_copy(update={"output": str(output.with_name("settled"))})
    changed = yaml.safe_load(dump_recipe(settle(asked, device, Hardware.of(device), 1))) | {"output": str(output)}
    row.change(changed)
    return changed


def measure(label: str, arguments: argparse.Namespace) -> Tree:
    row, folder = ROWS[label], arguments.runs / re.sub(r"\W+", "-", label)
    folder.mkdir(parents=True, exist_ok=True)
    logs.take_over(logs.Console((folder / "log.txt").open("a")))
    run, tree = RunFolder(folder / "run"), recipe_for(row, folder / "run", arguments)
    if row.subject == "trained":
        ld.train(tree)
    recipe = run.read_recipe() if row.subject == "trained" else load_recipe(tree)
    spec = read_spec(recipe)
    subjects = run_subjects(recipe, spec, run)
    target = command.compare(subjects[row.subject], subjects["teacher"], spec.target_length, folder)
    keys = {"tasks": [], "qa": held_out(arguments.data, "qa")}
    texts = [f"{name}={held_out(arguments.data, name)}" for name in dict.fromkeys(("books", *row.corpora))]
    known = [path.parent for path in sorted(arguments.runs.rglob("eval.json"))]
    found = command.judge(target, Eval(**keys), texts, reuse=known, gib=arguments.gib)
    gates = [{key: value for key, value in gate.items() if key != "advice"} for gate in found["gates"]]
    return {"row": label, "tokens": recipe.tokens * (row.subject == "trained"), "ready": found["ready"], "gates": gates}


def table(rows: list[Tree]) -> str:
    """In Markdown, with failed gates in bold."""

    def cell(gate: Tree) -> str:
        figure = "not measured" if gate["value"] is None else f"{gate['value']:.{3 if gate['limit'] < 10 else 2}f}"
        return f"**{figure}**" if gate["passed"] is False else figure

    def heading(gate: Tree) -> str:
        return gate["corpus"].removeprefix("builtin:") if gate["name"] == "short_accuracy" else f"`{gate['name']}`"

    cells = [{heading(gate): cell(gate) for gate in row["gates"]} for row in rows]
    columns = list(dict.fromkeys(name for own in cells for name in own))
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[row["row"], *(own.get(name, "") for name in columns)] for row, own in zip(rows, cells, strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of text that docs/results.md describes")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every recipe")
    parser.add_argument("--row", action="append", choices=ROWS)
    parser.add_argument("--jobs", type=int, default=3, help="rows at once")
    parser.add_argument("--gib", type=float, default=18, help="the memory of each")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"))
    parser.add_argument("--output", type=Path, default=RESULTS / "quality.json", help="updated only on a GPU")
    arguments = parser.parse_intermixed_args()
    # Against fragmentation, with which a row can hold 1.6 times what it uses, and leave its neighbours short.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    kept = json.loads(arguments.output.read_text())["results"] if arguments.output.exists() else []
    rows = {row["row"]: row for row in kept if torch.cuda.is_available()}
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for done in as_completed([pool.submit(measure, label, arguments) for label in arguments.row or ROWS]):
            rows[done.result()["row"]] = done.result()
            ordered = [rows[label] for label in ROWS if label in rows]
            print(f"Measured: {done.result()['row']}", flush=True)
            if torch.cuda.is_available():
                save(arguments.output, ordered)
    print(table(ordered))


if __name__ == "__main__":
    main()
