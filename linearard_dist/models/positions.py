"""Where each role's tokens stand, as angles for whole sequences, however those are sharded."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearard_dist.models.rope import Grouping, Rotary
from linearard_dist.models.spec import ModelSpec
from linearard_dist.ops.documents import Documents
from linearard_dist.ops.elementwise import Angles


@dataclass(frozen=True)
class FarAngles:
    """How a grouped teacher rotates Q and K for keys that are `near` or more tokens away."""

    near: int
    queries: Angles
    keys: Angles


@dataclass(frozen=True)
class Positions:
    angles: Angles
    far: FarAngles | None = None
    tapped: Angles | None = None  # for the Q and K that a loss gets, if not `angles`
    documents: Documents | None = None  # that attention stays within

    def within(self, documents: Documents | None) -> "Positions":
        """Plain positions, begun anew with each document."""
        if documents is None:
            return self
        at, far = documents.positions, self.far
        far = far and FarAngles(far.near, far.queries.at(at), far.keys.at(at))
        return Positions(self.angles.at(at), far, self.tapped and self.tapped.at(at), documents)

    def tapping(self, other: "Positions") -> "Positions":
        """With Q and K tapped as `other` taps them, so that the two compare."""
        return dataclasses.replace(self, tapped=other.tapped or other.angles)


class PositionMaker:
    def __init__(self, spec: ModelSpec, model: Any, device: torch.device) -> None:
        module_class = type(model.base_model.rotary_emb)
        self._teacher = Rotary(module_class, spec.teacher_config, device)
        self._student = Rotary(module_class, spec.student_config, device, spec.temperature)
        self.teacher = functools.cache(self._for_teacher)
        self.student = functools.cache(lambda length: self.skipped(torch.arange(length)[None]))

    def skipped(self, positions: Tensor, documents: Documents | None = None) -> Positions:
        """The student's, at any positions [batch, T]."""
        return Positions(self._student(positions), documents=documents)

    def _for_teacher(self, length: int, grouping: Grouping | None) -> Positions:
        plain = torch.arange(length)[None]
        if grouping is None:
            return Positions(self._teacher(plain))
        far = FarAngles(grouping.near, *map(self._teacher, grouping.far_positions(plain)))
        return Positions(self._teacher(plain), far, self._student(plain))  # a target that the student can reach
