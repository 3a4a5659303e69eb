"""The teacher: the frozen model at its native RoPE, on a rank of its own or inside a student."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from linearard_dist.data.samples import Sampler
from linearard_dist.models import hub
from linearard_dist.models.decoder import Decoder, PositionMaker
from linearard_dist.ops.attention import choose_backend
from linearard_dist.parallel.bridge import Sender
from linearard_dist.parallel.shard import Shard, Tap
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.schedule import Batch, steps


def stacked(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    """On the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.stack(arrays))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@dataclass(frozen=True)
class Teacher:
    decoder: Decoder
    positions: PositionMaker

    @torch.no_grad()
    def targets(self, batch: Batch, tokens: Tensor, shard: Shard) -> dict[Tap, Tensor]:
        positions = self.positions.teacher(shard.length, batch.plan.grouping)
        return self.decoder(tokens, positions, batch.objective.teacher_taps, shard)


def serve(plan: Plan, rank: int, device: torch.device, sampler: Sampler, sender: Sender, after: int) -> None:
    """A teacher rank's whole job: compute and send its share of the sequences that follow step `after`."""
    spec, teacher = plan.spec, None
    for step in steps(plan, after):
        for batch in (batch for batch in step.batches if batch.objective.teacher_taps):
            for index in (index for index in batch.samples if plan.layout.teacher_of(batch.ticket(index)) == rank):
                teacher = teacher or _load(plan, device)
                sample = sampler.sample(index, batch.plan.part, batch.skipped)
                whole = Shard(len(sample.tokens), spec.heads, spec.kv_heads)
                with torch.inference_mode():
                    sender.send(step, batch, sample, teacher.targets(batch, stacked([sample.tokens], device), whole))
    sender.close()


def _load(plan: Plan, device: torch.device) -> Teacher:
    recipe, spec = plan.recipe, plan.spec
    model = hub.load_model(recipe.model, spec.teacher_config, plan.dtype, recipe.trust_remote_code, device_map=device)
    spec.family.prepare(model)
    backend = choose_backend(recipe.attention, device, plan.dtype)
    return Teacher(Decoder(model, spec, backend), PositionMaker(spec, model, device))
