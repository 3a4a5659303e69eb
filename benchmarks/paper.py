"""Compare the paper's loss with others where the paper uses it: on a model that linear scaling has damaged.

Each loss gets the two stages of `paper-smollm2-135m`, with its own short stage and the same long one, and is judged
after each. Its learning rate is the best of a sweep, by its own training loss after an eighth of the short stage.
"""

import argparse
import json
import shutil
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import record
from benchmarks.quality import Tree, describe_run, run_logged, run_of, table
from linearard_dist.config.reader import load_recipe
from linearard_dist.runs.history import read_metrics

RECIPE = "paper-smollm2-135m"
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
SWEEP_SHARE = 8  # a trial has one in so many of the short stage's steps
SHORT_STAGES = {
    "relation, all layers": {"loss": {"relation": 1}, "layers": "all"},
    "relation, final layer": {"loss": {"relation": 1}, "layers": "final"},
    "logit": {"loss": {"logit": 1}},
    "CPT alone": {"loss": {"lm": 1}},
}


class Setup(NamedTuple):
    """What all runs have in common."""

    data: Path
    runs: Path
    overrides: list[str]

    @property
    def books(self) -> str:
        return str(self.data / "books-train.jsonl.gz")

    @property
    def questions(self) -> str:
        return f"eval.qa={self.data / 'qa-validation.jsonl.gz'}"

    def train(self, label: str, stages: list[Tree], *keys: str) -> None:
        data = json.dumps({"corpora": {"books": self.books}})
        words = ["train", RECIPE, f"data={data}", self.questions, *self.overrides, f"stages={json.dumps(stages)}"]
        run_logged([*words, *keys], run_of(label, self.runs))


def best_rate(label: str, short: Tree, rates: list[float], setup: Setup) -> float:
    steps = max(short["steps"] // SWEEP_SHARE, 1)
    losses = {}
    for rate in rates:
        trial = f"{label}, trial at {rate:g}"
        setup.train(trial, [short | {"steps": steps, "lr": rate}], "eval.enabled=false")
        rows = read_metrics(run_of(trial, setup.runs))
        losses[rate] = statistics.fmean(row["loss"] for row in rows[steps * 3 // 4 :])
    print(f"{label}: the loss at each rate is {losses}", flush=True)
    return min(losses, key=losses.__getitem__)


def measure_loss(label: str, rates: list[float], setup: Setup) -> list[Tree]:
    """Return the row after the short stage, and the row after both."""
    short, long = (stage.model_dump(exclude_unset=True) for stage in load_recipe(RECIPE, setup.overrides).stages)
    short |= SHORT_STAGES[label]
    short["lr"] = best_rate(label, short, rates, setup)
    before = f"{label}, short stage"
    setup.train(before, [short])
    if not run_of(label, setup.runs).path.exists():
        shutil.copytree(run_of(before, setup.runs).path, run_of(label, setup.runs).path)
    setup.train(label, [short, long])
    return [describe_run(name, run_of(name, setup.runs)) for name in (before, label)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of text that docs/results.md describes")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=f"for {RECIPE}")
    parser.add_argument("--loss", action="append", choices=SHORT_STAGES, help="may be repeated (default: all)")
    parser.add_argument("--rate", action="append", type=float, help="for the sweep; may be repeated")
    parser.add_argument("--jobs", type=int, default=1, help="losses at once. With more than 1, set memory.gib")
    parser.add_argument("--runs", type=Path, default=Path("runs/paper"))
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_intermixed_args()
    setup = Setup(arguments.data, arguments.runs, arguments.overrides)
    labels = arguments.loss or list(SHORT_STAGES)
    rates = arguments.rate or list(RATES)

    rows = []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for pair in pool.map(lambda label: measure_loss(label, rates, setup), labels):
            rows += pair
            record(arguments.output, "paper", rows)
    print(table(rows))


if __name__ == "__main__":
    main()
