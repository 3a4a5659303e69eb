"""Loads and patches the teacher, which is the recipe's `teacher`, or else its base model."""

from typing import Any

import torch
from torch import Tensor

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import errors_under
from linearard_dist.models import hub
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.models.patch import patch_model
from linearard_dist.models.self_check import patch_and_verify
from linearard_dist.models.spec import ModelSpec
from linearard_dist.models.tuning import Gather


def load_teacher(recipe: Recipe, spec: ModelSpec, dtype: torch.dtype, **placement: Any) -> Any:
    """Return the teacher as a plain transformers model. `placement` is passed to `hub.load_model`."""
    config = spec.teacher.teacher_config
    with errors_under("teacher" if recipe.teacher else "model"):
        return hub.load_model(recipe.teacher_source, config, dtype, recipe.trust_remote_code, **placement)


def load_teacher_head(recipe: Recipe, spec: ModelSpec) -> Tensor:
    """Return only the output embedding of a separate teacher, as it is stored."""
    with errors_under("teacher"):
        return hub.load_head(recipe.teacher_source, spec.teacher.teacher_config, recipe.trust_remote_code)


def patch_teacher(model: Any, spec: ModelSpec, device: torch.device, gather: Gather) -> None:
    """Patch the teacher in place. A separate one is also verified, since the student's self-check does not cover it."""
    if spec.separate_teacher is None:
        patch_model(model, spec.architecture)
        return
    with errors_under("teacher"):
        patch_and_verify(model, spec.separate_teacher, device, gather)


def fingerprint_of_teacher(recipe: Recipe) -> str | None:
    """Return the `fingerprint` of a separate teacher, or None if the recipe has none."""
    if recipe.teacher is None:
        return None
    with errors_under("teacher"):
        return fingerprint(recipe.teacher)
