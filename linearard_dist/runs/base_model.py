"""Checks that the base model and a separate teacher are still those that a run began with."""

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.models.teacher import fingerprint_of_teacher
from linearard_dist.runs import migrate
from linearard_dist.runs.folder import RunFolder


def check_base(run: RunFolder, model: str) -> None:
    """Raise InputError unless `model` has the weights and the config of the run's base.

    It is cheap after the first time in a process, so it is repeated whenever something is built on the base.
    """
    expected = run.read_manifest()["fingerprints"]["model"]
    if fingerprint(model) != expected and not migrate.is_base_of_format_1(run.path, model):
        raise InputError(
            f"model: this is not the model that the run began with: the weights or the config in {model} differ. "
            f"Restore them, name the right model, or choose another output than {run.location}"
        )


def check_teacher(run: RunFolder, recipe: Recipe) -> None:
    """Raise InputError unless the recipe's `teacher` has the weights and the config of the run's, if it has one."""
    if fingerprint_of_teacher(recipe) != run.read_manifest()["fingerprints"].get("teacher"):
        raise InputError(
            f"teacher: this is not the teacher that the run began with: the weights or the config in {recipe.teacher} "
            f"differ. Restore them, name the right teacher, or choose another output than {run.location}"
        )
