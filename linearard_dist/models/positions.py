"""The RoPE angles of teacher and student for a batch. They cover whole sequences, however those are sharded."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearard_dist.models.rope import SLIDING, Grouping, RopeKind, Rotary, scaled_layer_type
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
    """All that the forward pass needs to know about the positions of a batch's tokens."""

    angles: Angles
    far: FarAngles | None = None  # only for a grouped teacher
    tap_angles: Angles | None = None  # for the Q and K that the loss receives, if they differ from `angles`
    documents: Documents | None = None  # that attention stays within
    local: "Positions | None" = None  # for sliding-window layers, if they have a separate RoPE

    def for_layer(self, kind: RopeKind) -> "Positions | None":
        """Return the positions for a layer with this kind of RoPE, or None if it has no RoPE."""
        if kind is None:
            return None
        return self if kind == "scaled" else self.local

    def with_angles_on(self, device: torch.device) -> "Positions":
        """Return the result of `for_layer` with its angles on that layer's device."""
        if self.angles.cos.device == device:
            return self
        far = None
        if self.far:
            far = FarAngles(self.far.near, _moved(self.far.queries, device), _moved(self.far.keys, device))
        tap_angles = _moved(self.tap_angles, device) if self.tap_angles else None
        return dataclasses.replace(self, angles=_moved(self.angles, device), far=far, tap_angles=tap_angles)

    def within(self, documents: Documents | None) -> "Positions":
        """Restart the positions at each document. `self` must be for positions 0, 1, 2... of one sequence."""
        if documents is None:
            return self
        ids = documents.position_ids
        far = None
        if self.far:
            far = FarAngles(self.far.near, self.far.queries.at(ids), self.far.keys.at(ids))
        return Positions(
            angles=self.angles.at(ids),
            far=far,
            tap_angles=self.tap_angles.at(ids) if self.tap_angles else None,
            documents=documents,
            local=self.local.within(documents) if self.local else None,
        )

    def with_tap_angles_of(self, other: "Positions") -> "Positions":
        """Return a copy whose tapped Q and K are rotated as those of `other` are, so that the two can be compared."""
        return dataclasses.replace(self, tap_angles=other.tap_angles or other.angles)


class PositionMaker:
    """Builds `Positions` on a device.

    Attributes:
        student: `student(length)` returns the student's, at positions 0 to `length - 1`. Results are cached.
        teacher: `teacher(length, grouping)` returns the teacher's, likewise. `grouping` may be None.
    """

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._teacher_rotary = _scaled_rotary(spec.teacher, spec.teacher.teacher_config, device)
        self._student_rotary = _scaled_rotary(spec, spec.student_config, device, spec.temperature)
        self._teacher_local_rotary = _local_rotary(spec.teacher, device)
        self._local_rotary = _local_rotary(spec, device)
        self.student = functools.cache(self._for_student)
        self.teacher = functools.cache(self._for_teacher)

    def at(self, position_ids: Tensor) -> Positions:
        """Return the student's positions at any `position_ids`, [batch, T]."""
        return Positions(self._student_rotary(position_ids), local=_local_at(self._local_rotary, position_ids))

    def skipped(self, position_ids: Tensor, documents: Documents | None = None) -> Positions:
        """Like `at`, but the local RoPE sees no gaps: in real text, its layers never meet such distances."""
        local = None
        if self._local_rotary:
            local = self.student(position_ids.shape[1]).within(documents).local
        return Positions(self._student_rotary(position_ids), documents=documents, local=local)

    def _for_student(self, length: int) -> Positions:
        return self.at(torch.arange(length)[None])

    def _for_teacher(self, length: int, grouping: Grouping | None) -> Positions:
        ids = torch.arange(length)[None]
        positions = Positions(self._teacher_rotary(ids), local=_local_at(self._teacher_local_rotary, ids))
        if grouping is None:
            return positions
        query_ids, key_ids = grouping.far_positions(ids)
        far = FarAngles(grouping.near, self._teacher_rotary(query_ids), self._teacher_rotary(key_ids))
        # The student's rotation makes the tapped Q and K a target that the student can reach.
        return dataclasses.replace(positions, far=far, tap_angles=self._student_rotary(ids))


def _moved(angles: Angles, device: torch.device) -> Angles:
    return Angles(angles.cos.to(device), angles.sin.to(device))


def _scaled_rotary(spec: ModelSpec, config: Any, device: torch.device, temperature: float = 1.0) -> Rotary:
    return Rotary(spec.architecture.rotary_class, config, scaled_layer_type(spec.base_config), device, temperature)


def _local_rotary(spec: ModelSpec, device: torch.device) -> Rotary | None:
    if "local" not in spec.rope_kinds:
        return None
    return Rotary(spec.architecture.rotary_class, spec.teacher_config, SLIDING, device)


def _local_at(rotary: Rotary | None, position_ids: Tensor) -> Positions | None:
    return Positions(rotary(position_ids)) if rotary else None
