"""Merge a checkpoint's trained weights into the base model."""

from typing import Any

import torch

from linearard_dist.config.schema import Recipe
from linearard_dist.models import hub, tuning
from linearard_dist.models.spec import read_student_spec
from linearard_dist.runs.checkpoints import Checkpoint

_LORA_A = ".lora_A.default.weight"
_LORA_B = ".lora_B.default.weight"


@torch.no_grad()
def merged_model(recipe: Recipe, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Return a plain transformers model on the CPU, with the trained weights and the attention temperature in it."""
    spec = read_student_spec(recipe)
    model = hub.load_model(recipe.model, spec.student_config, dtype, recipe.trust_remote_code)
    weights = tuning.trainable(model.requires_grad_(True))  # every parameter, by the name that checkpoints use
    for name in checkpoint.weight_names():
        if name.endswith(_LORA_A):
            module = name.removesuffix(_LORA_A)
            lora = tuning.lora_config(spec.projections, recipe.tune)
            lora_a = checkpoint.tensor("weight", name)
            lora_b = checkpoint.tensor("weight", module + _LORA_B)
            weight = weights[f"{module}.weight"]
            weight.copy_(weight.float() + lora.lora_alpha / lora.r * lora_b @ lora_a)
        elif not name.endswith(_LORA_B):
            weights[name].copy_(checkpoint.tensor("weight", name))
    spec.fold_temperature(model)
    return model.requires_grad_(False)
