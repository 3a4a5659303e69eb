"""Everything that follows from a model's config and the recipe, with no weights loaded."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError
from linearard_dist.models import hub, rope
from linearard_dist.models.families import FAMILIES, Family


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    base_config: Any  # as published
    teacher_config: Any
    student_config: Any
    native_length: int
    target_length: int
    reach: int  # of the scaling, which may leave room beyond the target
    temperature: float  # of the student's Q and K. No config states it: an export has it folded into Q
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    parameters: int

    def fold_temperature(self, model: Any) -> None:
        """Make a plain transformers model attend as the student does, whose Q and K are each multiplied by it."""
        for layer in model.base_model.layers if self.temperature != 1 else ():
            self.family.scale_queries(layer, self.temperature**2, self.head_dim)


def read_spec(recipe: Recipe) -> ModelSpec:
    base = hub.read_config(recipe.model, recipe.trust_remote_code)
    kind = base.model_type
    if kind not in FAMILIES:
        has_rope = any(getattr(base.get_text_config(), key, None) for key in ("rope_parameters", "rotary_dim"))
        problem = "is not a supported family" if has_rope else "has no RoPE to scale"
        raise InputError(
            f"model: {recipe.model} is a '{kind}' model, which {problem}. Use one of {', '.join(FAMILIES)}"
        )
    if getattr(base, "quantization_config", None):
        raise InputError(f"model: {recipe.model} is quantised: train the unquantised model and quantise the result")

    teacher = copy.deepcopy(base)
    if recipe.sliding_window == "remove":
        _remove_window(teacher)
    head_dim = getattr(base, "head_dim", None) or base.hidden_size // base.num_attention_heads
    declared = rope.native_length(base)
    native = recipe.rope.native_length or declared
    if native > declared:
        raise InputError(f"rope.native_length: {native:,} is more than the {declared:,} that the model declares")
    return ModelSpec(
        family=FAMILIES[kind],
        base_config=base,
        teacher_config=teacher,
        student_config=rope.scaled_config(teacher, recipe.rope, native, head_dim),
        native_length=native,
        target_length=rope.target_length(recipe.rope, native),
        reach=rope.reach(recipe.rope, native),
        temperature=recipe.rope.temperature,
        layers=base.num_hidden_layers,
        width=base.hidden_size,
        heads=base.num_attention_heads,
        kv_heads=getattr(base, "num_key_value_heads", None) or base.num_attention_heads,
        head_dim=head_dim,
        vocab_size=base.vocab_size,
        windows=_windows(teacher),
        parameters=count_parameters(base),
    )


def count_parameters(config: Any, trust_remote_code: bool = False) -> int:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=trust_remote_code
        )
    return model.num_parameters()


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None) if config.model_type != "llama" else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _remove_window(config: Any) -> None:
    plain = {"sliding_window": None, "use_sliding_window": False}
    for key, value in (plain | {"layer_types": ["full_attention"] * config.num_hidden_layers}).items():
        if getattr(config, key, None):
            setattr(config, key, value)
