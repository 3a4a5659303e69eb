"""Train SmolLM2-135M from 8K to 32K by each method, at one token budget, and measure all on the same text and prompts.

Rows that are already in --runs are kept, so the command can be stopped and started again.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import RESULTS, require_gpu, save
from linearard_dist.config.evaluation import NEEDLE_TASKS
from linearard_dist.config.reader import load_recipe
from linearard_dist.data.sources import read_documents
from linearard_dist.data.tokens import TokenStream
from linearard_dist.evaluation import results
from linearard_dist.evaluation.measure import measure, run_subjects
from linearard_dist.evaluation.suite import Suite
from linearard_dist.launchers import local
from linearard_dist.models import hub
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel.hardware import GIB
from linearard_dist.runs import atomic
from linearard_dist.runs.folder import RunFolder

ROWS = {  # recipe, and which of its models
    "teacher": ("smollm2-135m", "teacher"),
    "untrained linear": ("paper-smollm2-135m", "untrained"),
    "untrained YaRN": ("smollm2-135m", "untrained"),
    "YaRN + CPT": ("cpt-smollm2-135m", "trained"),
    "YaRN + LongReD": ("longred-smollm2-135m", "trained"),
    "paper's recipe": ("paper-smollm2-135m", "trained"),
    "recommended": ("smollm2-135m", "trained"),
}
SUITE = Suite(
    native_length=8192,
    target_length=32768,
    seed=2026,
    short_len=2048,
    short_windows=192,
    long_len=32768,
    long_windows=12,
    lengths=(32768,),
    tasks=NEEDLE_TASKS,
    samples=40,
)
GIB_PER_ROW = 22


def measure_row(label: str, runs: Path, overrides: list[str]) -> list[dict[str, Any]]:
    name, role = ROWS[label]
    kept = runs / f"{name}-{role}.json"
    if not kept.exists():
        fixed = ["eval.enabled=false", "checkpoint.every=0", "parallel={teachers: 0, students: 1}"]
        recipe = load_recipe(name, [f"output={runs / name}", f"memory.gib={GIB_PER_ROW}", *fixed, *overrides])
        if role == "trained":
            local.train(recipe)
        spec, tokenizer, data = read_spec(recipe), hub.load_tokenizer(recipe.model), recipe.data
        documents = read_documents(data.validation, data, data.validation_split)
        text = TokenStream(documents, tokenizer, spec.vocab_size).take(SUITE.text_tokens)
        subject = run_subjects(recipe, spec, RunFolder(recipe.output))[role]
        model = subject.load(torch.bfloat16, "cuda")
        suite = SUITE.fitted(len(text))
        atomic.write_json(kept, measure(model, tokenizer, text, None, suite, subject.window, GIB_PER_ROW * GIB))
    return json.loads(kept.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="data.source=... data.validation=...")
    parser.add_argument("--row", action="append", choices=ROWS)
    parser.add_argument("--jobs", type=int, default=3, help=f"rows at once; each takes up to {GIB_PER_ROW} GiB")
    parser.add_argument("--runs", type=Path, default=Path("runs/quality"))
    parser.add_argument("--output", type=Path, default=RESULTS / "quality.json")
    arguments = parser.parse_args()
    require_gpu()
    labels = arguments.row or list(ROWS)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        pending = {
            label: pool.submit(measure_row, label, arguments.runs, arguments.overrides) for label in labels[::-1]
        }
    table: dict[str, Any] = {"models": {}}
    for label in labels:
        results.add(table, label, pending[label].result())
    rows = []
    for label, model in table["models"].items():
        scores = [record["score"] for record in model.pop("records") if "score" in record]
        rows.append({"row": label, **model, "scores": scores})
        found = {
            task: round(score["value"]) for score_by in model["retrieval"].values() for task, score in score_by.items()
        }
        short, tail = model["short"].get("share_of_teacher", float("nan")), model["long"]["tail"]["value"]
        print(f"{label:<18} short {short:.2f}%  tail {tail:.2f}  {found}")
    save(arguments.output, rows)


if __name__ == "__main__":
    main()
