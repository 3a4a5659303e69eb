"""RoPE scaling: builds the student's config, computes a config's angles, and groups the teacher's far positions."""

import copy
import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from linearard_dist.config.rope import KEEP, ROPE_KEYS, Rope
from linearard_dist.config.stages import LongTeacher
from linearard_dist.errors import InputError
from linearard_dist.ops.elementwise import Angles

COMPOSABLE = ("linear", "yarn", "llama3", "longrope")  # a base with one of these can be scaled further with the same
FULL = "full_attention"
SLIDING = "sliding_attention"
# By a config's model type, declared length and base frequency: the length at which its makers say it was trained.
_OVERSTATED = {
    ("mistral", 32768, 1e4): 8192,  # v0.1
    ("qwen2", 131072, 1e6): 32768,
    ("qwen2_moe", 131072, 1e6): 32768,
    ("qwen3", 40960, 1e6): 32768,
    ("qwen3_moe", 40960, 1e6): 32768,
}

# A layer's RoPE, or None if it has none. "local" is the separate RoPE of some models' sliding-window layers. Those
# never see long distances, so it is not scaled.
RopeKind = Literal["scaled", "local"] | None


def scaled_layer_type(config: Any) -> str | None:
    """Return the type of layer whose RoPE is scaled, or None if all layers share one RoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return FULL if FULL in parameters or SLIDING in parameters else None


def parameters_of(config: Any) -> dict[str, Any]:
    """Return the parameters of the RoPE that is scaled. This is the config's own dict, and not a copy."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if scaled_layer_type(config):
        return parameters.get(FULL) or {}
    return parameters


def head_dim(config: Any) -> int:
    """Return the size of an attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotary_dim(config: Any) -> int:
    """Return how many dimensions of a head RoPE rotates."""
    return int(head_dim(config) * parameters_of(config).get("partial_rotary_factor", 1.0))


def native_length(config: Any) -> int:
    """Return the context length that a config declares."""
    parameters = parameters_of(config)
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        return int(parameters["original_max_position_embeddings"] * parameters["factor"])
    return config.max_position_embeddings


def trained_length(config: Any) -> int:
    """Return the length that a model was trained at, which is less than some published configs declare."""
    parameters = parameters_of(config)
    declared = native_length(config)
    if parameters.get("rope_type") != "default":
        return declared
    return _OVERSTATED.get((config.model_type, declared, parameters["rope_theta"]), declared)


def stated_length(config: Any) -> int:
    """Return the length that a model is meant for. It may be scaled further than that."""
    scaling = parameters_of(config)
    length = native_length(config)
    if scaling.get("rope_type") == "dynamic":
        return round(length * scaling["factor"])
    states_target = config.max_position_embeddings > scaling.get("original_max_position_embeddings", length)
    return min(length, config.max_position_embeddings) if states_target else length


def length_beside(config: Any, original: Any) -> int:
    """Return the length that a model is meant for, given the config of the original that it was made from."""
    own, inherited = (parameters_of(each) | {"type": None} for each in (config, original))  # `rope_type` repeats that
    stated = stated_length(config)
    if own == inherited:  # not scaled, so it overstates what the original does
        return min(stated, trained_length(config))
    if config.max_position_embeddings == original.max_position_embeddings:  # only a scaling was added to the config
        inherited_factor = max_native_length(original) / native_length(original)
        return max(stated, round(max_native_length(config) / inherited_factor))
    return stated


def teaching_length(config: Any) -> int:
    """Return the longest input on which a separate teacher is trusted at its true positions."""
    return min(trained_length(config), stated_length(config))


def max_native_length(config: Any) -> int:
    """Return the longest context that a config may mean: with `linear` scaling, some state the unscaled length."""
    parameters = parameters_of(config)
    factor = parameters["factor"] if parameters.get("rope_type") == "linear" else 1
    return int(native_length(config) * factor)


def is_plain_longrope(config: Any) -> bool:
    """Return whether it has `longrope` with only its lists of factors, as Phi-3 needs in transformers 4."""
    parameters = parameters_of(config)
    return parameters.get("rope_type") == "longrope" and parameters.keys().isdisjoint({"factor", "attention_factor"})


def can_fold_temperature(config: Any) -> bool:
    """Return whether multiplying cos and sin is equivalent to multiplying the weights that produce Q."""
    return parameters_of(config).get("partial_rotary_factor", 1) == 1 and not getattr(config, "clip_qkv", None)


def reach(rope: Rope, native: int) -> int:
    """Return the length that the scaling covers: the native length times `rope.factor`."""
    return round(native * rope.factor)


def target_length(rope: Rope, native: int) -> int:
    """Return `rope.target_length`, which defaults to the scaling's reach. Raise InputError if it is out of range."""
    limit = reach(rope, native)
    if rope.target_length and not native <= rope.target_length <= limit:
        raise InputError(
            f"rope.target_length: {rope.target_length:,} is not between the native length, {native:,}, and the "
            f"{limit:,} that rope.factor reaches: change it, or leave rope.factor out"
        )
    return rope.target_length or limit


def supports_scaling(base: Any, rope_type: str) -> bool:
    """Return whether transformers accepts the config `base` with a scaling of this type."""
    config = copy.deepcopy(base)
    parameters = parameters_of(config)
    for key in parameters.keys() - {"rope_theta", "partial_rotary_factor"}:
        del parameters[key]
    parameters["rope_type"] = "default"
    required_keys: dict[str, Any] = {}
    if rope_type == "longrope":
        required_keys["long_factor"] = [2.0] * (rotary_dim(base) // 2)
    try:
        _apply_scaling(config, Rope(type=rope_type, factor=2, **required_keys), base.max_position_embeddings)
        config.validate_rope()
    except (ValueError, TypeError):
        return False
    return True


def scaled_config(base: Any, rope: Rope, native: int) -> Any:
    """Return a copy of the config `base` with the scaling merged into its `rope_parameters`.

    Raises:
        InputError: if the config cannot express this scaling, or already has an incompatible one.
    """
    if rope.type == KEEP:
        return copy.deepcopy(base)
    if not supports_scaling(base, rope.type):
        others = " or ".join(rope_type for rope_type in ROPE_KEYS if supports_scaling(base, rope_type))
        raise InputError(
            f"rope.type: a '{base.model_type}' config cannot state {rope.type}: use {others}, "
            "or give only rope.target_length"
        )
    config = copy.deepcopy(base)
    _apply_scaling(config, rope, native)
    return config


def _apply_scaling(config: Any, rope: Rope, native: int) -> None:
    parameters = parameters_of(config)
    dim = rotary_dim(config)
    parameters.pop("type", None)
    if parameters["rope_type"] != "default":
        _check_composable(parameters["rope_type"], rope.type)
        if "factor" in parameters:  # `longrope` may leave it to follow from the lengths
            parameters["factor"] *= rope.factor
    elif rope.type == "base":
        parameters["rope_theta"] *= rope.factor ** (dim / (dim - 2))  # divides the lowest frequency by `factor`
    else:
        parameters.update(rope_type=rope.type, factor=rope.factor)
        if rope.type in ("yarn", "llama3", "longrope"):
            parameters["original_max_position_embeddings"] = native
            if hasattr(config, "original_max_position_embeddings"):  # which would override it
                config.original_max_position_embeddings = native
        if rope.type == "llama3":
            parameters.update(low_freq_factor=1.0, high_freq_factor=4.0)
        if rope.type == "longrope":
            parameters["short_factor"] = [1.0] * (dim // 2)

    overrides = rope.own_keys
    parameters.update(overrides)
    for key in ("short_factor", "long_factor"):
        if key in overrides and len(overrides[key]) != dim // 2:
            raise InputError(f"rope.{key}: this model needs {dim // 2} numbers, got {len(overrides[key])}")
    if rope.type == "llama3" and parameters["low_freq_factor"] >= parameters["high_freq_factor"]:
        raise InputError("rope.high_freq_factor must be greater than rope.low_freq_factor")
    # `dynamic` starts to scale at max_position_embeddings, so there it must stay native.
    config.max_position_embeddings = native if rope.type == "dynamic" else target_length(rope, native)


def _check_composable(existing: str, requested: str) -> None:
    if existing not in COMPOSABLE:
        remedy = "Use its base model"
    elif existing != requested:
        remedy = f"Set rope.type={existing} to multiply its factor"
    else:
        return
    raise InputError(
        f"rope.type: the model is already scaled with {existing}, and {requested} cannot be put on top of that. "
        f"{remedy}"
    )


def model_cos_sin(
    rotary_class: type, config: Any, layer_type: str | None, position_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Return fp32 cos and sin in the model's own layout, [batch, T, rotary_dim], for `position_ids`, [batch, T]."""
    # A new module each time: `dynamic` and `longrope` depend on the largest position, and remember earlier calls.
    module = rotary_class(config).to(position_ids.device)
    like = torch.empty(0, device=position_ids.device)  # the result takes its dtype and device
    if layer_type:
        return module(like, position_ids, layer_type)
    return module(like, position_ids)


class Rotary:
    """Computes `Angles` with transformers' own rotary module, outside any model, so that they stay in fp32.

    Args:
        rotary_class: the class of that module.
        config: the config to build it from.
        layer_type: the type of layer to compute angles for, or None if all layers share one RoPE.
        device: where the angles are computed.
        temperature: a factor on both cos and sin.
    """

    def __init__(
        self, rotary_class: type, config: Any, layer_type: str | None, device: torch.device, temperature: float = 1.0
    ) -> None:
        self._cos_sin = functools.partial(model_cos_sin, rotary_class, config, layer_type)
        self._device = device
        self._temperature = temperature
        # The module returns each frequency twice: side by side, or once in each half.
        sin = self._cos_sin(torch.ones(1, 1, dtype=torch.long))[1].flatten()
        self._distinct = slice(None, None, 2) if sin[0] == sin[1] else slice(len(sin) // 2)

    def __call__(self, position_ids: Tensor) -> Angles:
        """Return the angles at `position_ids`, [batch or 1, T], which must cover whole sequences."""
        rows = [self._cos_sin(row[None].to(self._device)) for row in position_ids]
        cos, sin = (torch.stack(parts)[..., self._distinct].contiguous() for parts in zip(*rows, strict=True))
        return Angles(cos * self._temperature, sin * self._temperature)


class Grouping(NamedTuple):
    """SelfExtend's grouped positions, which keep the teacher within its native length.

    Keys that are `near` or more tokens away from the query share positions, in groups of `group`.
    """

    near: int
    group: int

    def far_positions(self, positions: Any) -> tuple[Any, Any]:
        """Map true positions, an int or a tensor, to those of a query and of a key that are far apart."""
        key_positions = positions // self.group
        return key_positions + self.near - self.near // self.group, key_positions

    def max_distance(self, length: int) -> int:
        """Return the largest query-key distance that the teacher sees in a sequence of this length."""
        if length <= self.near:
            return length - 1
        last_query, _ = self.far_positions(length - 1)
        return max(last_query, self.near - 1)


def choose_grouping(settings: LongTeacher, length: int, native: int, where: str) -> Grouping | None:
    """Fill in what `long_teacher` leaves unset, so that all distances stay below the `native` length.

    Args:
        settings: the batch's `long_teacher`.
        length: its `seq_len`.
        native: the teacher's context length.
        where: the batch's key in the recipe, for the error message.

    Returns:
        None if the teacher uses true positions throughout.
    """
    if length <= native:
        return None
    grouping = Grouping(near=settings.near or max(native // 4, 1), group=settings.group or 2)
    if settings.group is None:
        while grouping.max_distance(length) >= native and grouping.group < length:
            grouping = Grouping(grouping.near, grouping.group * 2)
    if grouping.max_distance(length) >= native and not settings.allow_out_of_range:
        raise InputError(
            f"{where}.long_teacher: near {grouping.near} and group {grouping.group} give distances up to "
            f"{grouping.max_distance(length):,}, and the teacher is valid only below {native:,}. "
            "Raise group, lower near, or leave both out to have them derived"
        )
    return grouping if grouping.group > 1 else None
