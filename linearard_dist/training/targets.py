"""The sources of a student's distillation targets: a teacher in the same process, or teacher ranks over the bridge."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from linearard_dist.data.samples import Sample
from linearard_dist.models.spec import ModelSpec
from linearard_dist.parallel.bridge import Header, Receiver
from linearard_dist.parallel.layout import Layout
from linearard_dist.parallel.shard import Shard, Tap
from linearard_dist.planning.schedule import Batch
from linearard_dist.training.teacher import Teacher

Taps = dict[Tap, Tensor]


class Targets(Protocol):
    """A source of the teacher's activations."""

    def request(self, batch: Batch, samples: list[Sample], shard: Shard) -> Callable[[], Taps]:
        """Ask for this rank's `shard` of the targets of one micro-batch, before the student's forward pass.

        Returns:
            A function to call after that pass. It returns the teacher's taps once they exist.
        """

    def metrics(self) -> dict[str, float]:
        """Return the metrics that have accumulated since the last call."""
        return {}


@dataclass(frozen=True)
class NoTargets(Targets):
    """Returns zeros: for a batch that needs no teacher, and for a replica with no samples left."""

    spec: ModelSpec  # the teacher's
    dtype: torch.dtype
    device: torch.device

    def request(self, batch: Batch, samples: list[Sample], shard: Shard) -> Callable[[], Taps]:
        targets = {}
        for tap in batch.objective.teacher_taps:
            shape = shard.shape(tap, self.spec.width, self.spec.head_dim)
            targets[tap] = torch.zeros(len(samples), *shape, dtype=self.dtype, device=self.device)
        return lambda: targets


@dataclass(frozen=True)
class LocalTargets(Targets):
    """Runs a teacher in the student's own process."""

    teacher: Teacher

    def request(self, batch: Batch, samples: list[Sample], shard: Shard) -> Callable[[], Taps]:
        targets = self.teacher.targets(batch, samples, shard)
        return lambda: targets


@dataclass(frozen=True)
class BridgedTargets(Targets):
    """Receives the targets from teacher ranks, while the student's forward pass runs."""

    receiver: Receiver
    layout: Layout
    spec: ModelSpec  # the teacher's
    dtype: torch.dtype
    device: torch.device

    def request(self, batch: Batch, samples: list[Sample], shard: Shard) -> Callable[[], Taps]:
        shapes = {tap: shard.shape(tap, self.spec.width, self.spec.head_dim) for tap in batch.objective.teacher_taps}
        sizes = [math.prod(shape) for shape in shapes.values()]
        buffer = torch.empty(len(samples), sum(sizes), dtype=self.dtype, device=self.device)
        messages = []
        for sample in samples:
            teacher_rank = self.layout.teacher_of(batch.sequence_number(sample.index))
            messages.append((teacher_rank, Header(sample.index, sample.checksum)))
        wait = self.receiver.request(messages, buffer)

        def collect() -> Taps:
            wait()
            parts = buffer.split(sizes, 1)
            return {tap: part.view(len(samples), *shapes[tap]) for tap, part in zip(shapes, parts, strict=True)}

        return collect

    def metrics(self) -> dict[str, float]:
        return {"teacher_wait_s": self.receiver.waiting.take_seconds()}
