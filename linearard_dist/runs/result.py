"""A run's final model, `model/`: writes it, and checks that it is whole, of this run, and of the last step."""

import logging

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError
from linearard_dist.runs import atomic, checkpoints
from linearard_dist.runs.base_model import check_base
from linearard_dist.runs.export import default_dtype, export_model
from linearard_dist.runs.folder import RunFolder

log = logging.getLogger(__name__)


def write_result(run: RunFolder, recipe: Recipe) -> None:
    """Export the last checkpoint to `model/`. Whatever was there is kept under another name."""
    if run.model.exists():
        with run.syncing():
            _set_aside(run, recipe)
    with run.syncing():
        export_model(recipe, checkpoints.load(run, recipe.steps), run.model, default_dtype(run, recipe.model))


def check_result(run: RunFolder) -> None:
    """Raise InputError if the run's base or the weights in `model/` are no longer what the run made."""
    recipe = run.read_recipe()
    check_base(run, recipe.model)
    if problem := result_problem(run, recipe, only_weights=True):
        raise InputError(
            f"{run.address(run.model)} is not the run's result: {problem}. "
            "Run the training command again to fix it, or evaluate that folder by itself"
        )


def result_problem(run: RunFolder, recipe: Recipe, *, only_weights: bool = False) -> str | None:
    """Return why `model/` is not the result of `recipe`, or None if it is."""
    folder = run.local(run.model)
    manifest = run.result_manifest(recipe.steps)
    if isinstance(manifest, str):
        return manifest
    return manifest.verify(folder, only_weights=only_weights)


def _set_aside(run: RunFolder, recipe: Recipe) -> None:
    problem = result_problem(run, recipe) or "it is not known to come from the last checkpoint"
    manifest = run.read_export_manifest()
    name = "model-replaced"
    level = logging.WARNING
    if manifest and manifest.step != recipe.steps and run.owns(manifest.run) and not manifest.verify(run.model):
        name = f"model-step-{manifest.step}"
        level = logging.INFO
    moved = atomic.set_aside(run.model, name)
    log.log(level, "%s is now %s, since %s", run.address(run.model), moved.name, problem)
