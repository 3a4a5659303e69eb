"""The teacher: a frozen model with its own RoPE, on a dedicated rank or inside a student's process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from linearard_dist.data.samples import Sample, Sampler
from linearard_dist.models.decoder import Decoder
from linearard_dist.models.positions import PositionMaker
from linearard_dist.models.teacher import load_teacher, patch_teacher
from linearard_dist.ops.attention import choose_backend
from linearard_dist.parallel.bridge import Header, Sender
from linearard_dist.parallel.shard import Shard, Tap
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.schedule import Batch, Step
from linearard_dist.training.inputs import documents_of, stack_on_device


@dataclass(frozen=True)
class Teacher:
    """Computes distillation targets."""

    decoder: Decoder
    positions: PositionMaker
    device: torch.device

    @torch.no_grad()
    def targets(self, batch: Batch, samples: list[Sample], shard: Shard) -> dict[Tap, Tensor]:
        """Return the `shard` of each teacher tap that the batch's objective needs, for one micro-batch."""
        tokens = stack_on_device([sample.tokens for sample in samples], self.device)
        positions = self.positions.teacher(shard.length, batch.grouping).within(documents_of(samples, self.device))
        spec = self.decoder.spec
        own_shard = replace(shard, heads=spec.heads, kv_heads=spec.kv_heads)  # the same tokens, and its own heads
        return self.decoder(tokens, positions, batch.objective.teacher_taps, own_shard)


def serve(plan: Plan, rank: int, device: torch.device, sampler: Sampler, sender: Sender, steps: Iterable[Step]) -> None:
    """Run a teacher rank: compute the targets of its share of the sequences, and send them to the students.

    Args:
        plan: the job's.
        rank: this teacher's rank in the job.
        device: where the model is loaded.
        sampler: produces the same samples as the students' samplers.
        sender: this rank's end of the bridge. It is closed at the end.
        steps: those that the students take.
    """
    layout = plan.layout
    teacher = None  # loaded on first use, since a rank may get no sequence at all
    for batch, index in _assigned_samples(plan, rank, steps):
        teacher = teacher or _load(plan, device)
        sample = sampler.sample(index, batch.batch_spec, batch.skipped)
        unsharded = Shard(batch.batch_spec.seq_len, plan.spec.heads, plan.spec.kv_heads)
        replica = (index - batch.samples.start) % layout.replicas
        with torch.inference_mode():
            targets = teacher.targets(batch, [sample], unsharded)
            payloads = {}
            for student in layout.group(replica):
                shard = plan.shard(batch.batch_spec, student)
                payloads[student] = torch.cat(
                    [shard.select(tap, targets[tap]).flatten() for tap in batch.objective.teacher_taps]
                )
            sender.send(Header(index, sample.checksum), payloads)
    sender.close()


def _assigned_samples(plan: Plan, rank: int, steps: Iterable[Step]) -> Iterator[tuple[Batch, int]]:
    """Yield the batch and the index of each sample that this teacher rank computes, in training order."""
    for step in steps:
        for batch in step.batches:
            if not batch.objective.teacher_taps:
                continue
            for index in batch.samples:
                if plan.layout.teacher_of(batch.sequence_number(index)) == rank:
                    yield batch, index


def _load(plan: Plan, device: torch.device) -> Teacher:
    recipe = plan.recipe
    spec = plan.spec
    model = load_teacher(recipe, spec, plan.dtype, device_map=device)
    patch_teacher(model, spec, device, Tensor.detach)
    backend = choose_backend(recipe.attention, device, plan.dtype)
    return Teacher(Decoder(model, spec.teacher, backend), PositionMaker(spec, device), device)
