"""What the API's calls do, in the process that is started for each. Each imports only what it needs."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from linearard_dist.config.schema import Eval, Recipe
from linearard_dist.runs.folder import RunFolder

if TYPE_CHECKING:
    from linearard_dist.evaluation.command import Target

TargetWords = tuple[str, str | None, Path | None, bool]  # the arguments of `find_target`

log = logging.getLogger(__name__)


def plan(recipe: Recipe, gpus: int | None, gpu_gib: float) -> dict[str, Any]:
    from linearard_dist.models.spec import read_spec
    from linearard_dist.parallel import layout
    from linearard_dist.parallel.hardware import Hardware
    from linearard_dist.planning import describe, proposal
    from linearard_dist.planning.plan import make_plan

    RunFolder(recipe.output)
    hardware, spec = Hardware("cuda", gpu_gib, bf16=True), read_spec(recipe)
    if gpus:
        layout.check_size(gpus)
        found = proposal.propose(recipe, gpus, hardware, spec)
        log.info("Proposed for %d GPUs of %g GiB:\n", gpus, gpu_gib)
    else:
        found = make_plan(recipe, layout.wanted_size(recipe.parallel, 1), hardware, spec)
    log.info("%s", describe.details(found))
    return describe.figures(found)


def _target(words: TargetWords) -> "Target":
    from linearard_dist.evaluation.command import find_target
    from linearard_dist.runs.result import check_result

    if (run := RunFolder(words[0])).manifest.exists() and run.model.exists():
        check_result(run)
    return find_target(*words)


def evaluate(target: TargetWords, overrides: list[str], sources: list[str], column: str | None) -> Any:
    from linearard_dist.evaluation import command

    return command.evaluate(_target(target), overrides, sources, column)


def evaluate_official(
    target: TargetWords, short: list[str] | None, long: list[str] | None, settings: Eval, task_folder: Path | None
) -> Any:
    from linearard_dist.evaluation import official

    tasks = official.SHORT_TASKS if short is None else short, official.LONG_TASKS if long is None else long
    return official.evaluate_official(_target(target), *tasks, settings.lengths, settings.samples, task_folder)


def export(run: RunFolder, step: int | None, output: Path | None, adapter: bool, base: str | None) -> Path:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # saving imports DeepSpeed, which warns if it finds no GPU
    from linearard_dist.runs.export import export_run

    written = export_run(run, step, output, adapter, base)
    log.info("Written to %s", written)
    return written
