"""The work behind the API's calls, which runs in a child process. Each function imports only what it needs."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from linearard_dist import logs
from linearard_dist.config.evaluation import Eval
from linearard_dist.errors import InputError
from linearard_dist.extend.describe import describe_choices, unused_keys
from linearard_dist.extend.request import Auto, Request
from linearard_dist.runs import migrate
from linearard_dist.runs.bucket import editing, open_run
from linearard_dist.storage import Bucket, is_bucket

if TYPE_CHECKING:
    from linearard_dist.evaluation.command import Target

log = logging.getLogger(__name__)


class TargetArguments(NamedTuple):
    """What `linearard eval` is to evaluate, as the user named it."""

    model: str
    teacher: str | None
    output: str | None
    trust_remote_code: bool


def plan(request: Request, gpus: int | None, gpus_per_node: int, gpu_gib: float) -> dict[str, Any]:
    """Log what a job would do, and return the plan's fields."""
    from linearard_dist.data.source_checks import check_data
    from linearard_dist.evaluation.eval_data import check_files
    from linearard_dist.extend.resolve import NOT_CALIBRATED, expected_preparation, resolve_without_weights
    from linearard_dist.models import hub
    from linearard_dist.models.shared_vocabulary import check_shared_vocabulary
    from linearard_dist.parallel import layout
    from linearard_dist.parallel.hardware import Hardware
    from linearard_dist.planning import describe
    from linearard_dist.planning.planner import make_plan

    size = layout.choose_world_size(request.parallel, gpus or 1)
    layout.check_size(size)
    hardware = Hardware.planned(size, gpus or size, gpus_per_node, gpu_gib)
    dry_run = resolve_without_weights(request, open_run(request.output), ranks=size)
    recipe = dry_run.recipe
    job = make_plan(recipe, size, hardware)
    warnings = unused_keys(request, recipe)
    if not hub.has_only_config(recipe.model):  # which is enough to book hardware with, and has no tokenizer
        tokenizer = hub.load_tokenizer(recipe.model, recipe.trust_remote_code)
        if not hub.has_only_config(recipe.teacher_source):
            warnings += check_shared_vocabulary(recipe, job.spec, tokenizer)
        check_data(recipe, tokenizer, job.spec.shared_vocab_size)
    check_files(recipe.eval)
    if gpus and gpus != size:
        warnings.append(
            f"The recipe's `parallel` makes {size} ranks on {gpus} GPUs. Set parallel={{}} to leave it open."
        )
    preparation = expected_preparation(request, dry_run, job)
    if preparation.teacher_copies and not preparation.calibrates and (request.auto or Auto()).calibrate:
        warnings.append(NOT_CALIBRATED)

    if gpus:
        log.info("Proposed for %d GPUs of %g GiB, %d to a node:\n", gpus, gpu_gib, min(gpus_per_node, gpus))
    log.info("%s", describe.details(job, preparation, warnings))
    if not request.is_complete:
        log.info("\n%s", describe_choices(request, recipe))
    if dry_run.estimates:
        pending = list(dry_run.pending)
        if preparation.calibrates:
            pending.append("the calibration, which may change the choices above")
        log.info("These need the weights, and follow at the start: %s.", ", ".join(pending))
    return describe.as_json(job, preparation, warnings)


def preview(request: Request, as_json: bool) -> None:
    """Print the samples to standard output."""
    from linearard_dist.extend.resolve import resolve_without_weights
    from linearard_dist.runs.preview import preview as preview_lines

    run = open_run(request.output)
    dry_run = resolve_without_weights(request, run, read_hub=True)
    if dry_run.pending:
        log.warning("%s are generated at the start, so their samples are empty here", ", ".join(dry_run.pending))
    for line in preview_lines(dry_run.recipe, run, as_json, dry_run.pending):
        if not logs.write(sys.stdout, f"{line}\n"):
            return


def evaluate(target: TargetArguments, overrides: list[str], sources: list[str], column: str | None) -> Any:
    """Run the gates, and return the content of eval.json."""
    from linearard_dist.evaluation import command

    with _open_target(target) as opened:
        return command.evaluate(opened, overrides, sources, column)


def evaluate_official(
    target: TargetArguments, short: list[str] | None, long: list[str] | None, settings: Eval, task_folder: Path | None
) -> Any:
    """Run lm-eval's `short` and `long` tasks, or the default ones, and return the content of official.json."""
    from linearard_dist.evaluation import official

    short_tasks = official.SHORT_TASKS if short is None else short
    long_tasks = official.LONG_TASKS if long is None else long
    with _open_target(target) as opened:
        return official.evaluate_official(
            opened, short_tasks, long_tasks, settings.lengths, settings.samples, task_folder
        )


def export(
    location: str, step: int | None, output: str | None, adapter: bool, base: str | None, dtype: str | None
) -> Path | str:
    """Export a checkpoint of the run at `location`, and return the folder or the URL that was written."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # saving imports DeepSpeed, which warns if it finds no GPU
    from linearard_dist.runs.export import export_run

    if output and is_bucket(output) and Bucket(output).sizes():
        raise InputError(f"--output: {output} exists: remove it, or choose another place")
    with contextlib.ExitStack() as held:
        run = held.enter_context(editing(location))
        if output:
            destination = held.enter_context(editing(output))
            folder = export_run(run, step, destination.path, adapter, base, dtype)
            written = destination.location
        else:
            folder = export_run(run, step, None, adapter, base, dtype)
            written = run.address(folder)
    log.info("Written to %s", written)
    return written if is_bucket(written) else folder


@contextlib.contextmanager
def _open_target(arguments: TargetArguments) -> Iterator["Target"]:
    from linearard_dist.evaluation.command import model_target, run_target
    from linearard_dist.runs.result import check_result

    model, teacher, output, trust_remote_code = arguments
    with contextlib.ExitStack() as held:
        opened = {place: held.enter_context(editing(place)) for place in {model, output or model}}
        run = opened[model]
        folder = opened[output] if output else None
        if folder and folder.manifest.exists() and folder.path.resolve() != run.path.resolve():
            raise InputError(f"--output: {folder.location} holds another run: choose another folder")
        if not run.manifest.exists() and not is_bucket(model):
            yield model_target(model, teacher, folder, trust_remote_code)
        else:
            target = run_target(run, folder or run, teacher)
            check_result(run)
            if folder is None:
                migrate.write_missing_files(run.path)
            yield target
    if is_bucket(output or model):
        log.info("The results are in %s", output or model)
