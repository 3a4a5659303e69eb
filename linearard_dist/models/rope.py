"""RoPE scaling: the student's config, and the angles that a config gives."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linearard_dist.config.schema import LongTeacher, Rope
from linearard_dist.errors import InputError
from linearard_dist.ops.elementwise import Angles

COMPOSABLE = ("linear", "yarn", "llama3")


def native_length(config: Any) -> int:
    """The longest text that a config declares."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return int(rope["original_max_position_embeddings"] * rope["factor"])
    return config.max_position_embeddings


def rotates_whole_heads(config: Any) -> bool:
    return (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1) == 1


def reach(rope: Rope, native: int) -> int:
    assert rope.factor is not None, "the scaling has not been chosen"
    return round(native * rope.factor)


def target_length(rope: Rope, native: int) -> int:
    if rope.target_length and not native <= rope.target_length <= reach(rope, native):
        raise InputError(
            f"rope.target_length: {rope.target_length:,} is not between the native length, {native:,}, and the "
            f"{reach(rope, native):,} that rope.factor reaches: change it, or leave rope.factor out"
        )
    return rope.target_length or reach(rope, native)


def scaled_config(base: Any, rope: Rope, native: int, head_dim: int) -> Any:
    """A copy of `base` with the scaling merged into its `rope_parameters`."""
    assert rope.factor is not None, "the scaling has not been chosen"
    config = copy.deepcopy(base)
    parameters = config.rope_parameters
    parameters.pop("type", None)
    current = parameters["rope_type"]
    rotary = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    own = rope.own_keys
    if rope.temperature != 1 and not rotates_whole_heads(base):
        raise InputError("rope.temperature: only a part of each head is rotated, so Q cannot take it: remove it")
    if current != "default":
        if current != rope.type or current not in COMPOSABLE:
            remedy = (
                f"Set rope.type={current} to multiply its factor" if current in COMPOSABLE else "Use its base model"
            )
            raise InputError(f"rope.type: the model is already scaled with {current}, and {rope.type} cannot be "
                             f"put on top of that. {remedy}")  # fmt: skip
        parameters["factor"] *= rope.factor
    elif rope.type == "base":
        parameters["rope_theta"] *= rope.factor ** (rotary / (rotary - 2))  # stretches the slowest wave by `factor`
    else:
        parameters.update(rope_type=rope.type, factor=rope.factor)
        if rope.type in ("yarn", "llama3", "longrope"):
            parameters["original_max_position_embeddings"] = native
        if rope.type == "llama3":
            parameters.update(low_freq_factor=1.0, high_freq_factor=4.0)
        if rope.type == "longrope":
            parameters["short_factor"] = [1.0] * (rotary // 2)
    parameters.update(own)
    for key in ("short_factor", "long_factor"):
        if key in own and len(own[key]) != rotary // 2:
            raise InputError(f"rope.{key}: this model needs {rotary // 2} numbers, got {len(own[key])}")
    if rope.type == "llama3" and parameters["low_freq_factor"] >= parameters["high_freq_factor"]:
        raise InputError("rope.high_freq_factor must be greater than rope.low_freq_factor")
    # `dynamic` starts to stretch at max_position_embeddings, so there it must stay native.
    config.max_position_embeddings = native if rope.type == "dynamic" else target_length(rope, native)
    return config


class Rotary:
    """Angles from transformers' own rotary module, in fp32, and outside any model whose dtype might be cast."""

    def __init__(self, module_class: type, config: Any, device: torch.device, temperature: float = 1.0) -> None:
        self._module_class, self._config, self._device, self._temperature = module_class, config, device, temperature

    def __call__(self, positions: Tensor) -> Angles:
        """`positions` is [batch or 1, T] and covers whole sequences."""
        # A fresh module per row: `dynamic` and `longrope` go by the largest position, and remember earlier calls.
        like = torch.empty(0, device=self._device)
        rows = [
            self._module_class(self._config).to(self._device)(like, row[None].to(self._device)) for row in positions
        ]
        cos, sin = (torch.stack(halves).chunk(2, -1)[0].contiguous() for halves in zip(*rows, strict=True))
        return Angles(cos * self._temperature, sin * self._temperature)


class Grouping(NamedTuple):
    """Keys `near` or more tokens away share positions in groups of `group`, which keeps the teacher in its range."""

    near: int
    group: int

    def far_positions(self, positions: Any) -> tuple[Any, Any]:
        """Where queries and keys stand when they are far apart."""
        return positions // self.group + self.near - self.near // self.group, positions // self.group

    def reach(self, length: int) -> int:
        """The largest distance that the teacher meets."""
        return length - 1 if length <= self.near else max(self.far_positions(length - 1)[0], self.near - 1)


def choose_grouping(wanted: LongTeacher, length: int, native: int, where: str) -> Grouping | None:
    """None means true positions throughout."""
    if length <= native:
        return None
    grouping = Grouping(wanted.near or max(native // 4, 1), wanted.group or 2)
    while wanted.group is None and grouping.reach(length) >= native and grouping.group < length:
        grouping = Grouping(grouping.near, grouping.group * 2)
    if grouping.reach(length) >= native and not wanted.allow_out_of_range:
        raise InputError(
            f"{where}.long_teacher: near {grouping.near} and group {grouping.group} give distances up to "
            f"{grouping.reach(length):,}, and the teacher is valid only below {native:,}. "
            "Raise group, lower near, or leave both out to have them derived"
        )
    return grouping if grouping.group > 1 else None
