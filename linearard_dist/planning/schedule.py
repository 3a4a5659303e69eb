"""The optimizer steps of a run, with their batches and learning rates.

Teachers and students iterate over the same steps, and a resumed run skips the first ones.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from linearard_dist.config.stages import BatchSpec, Stage
from linearard_dist.losses import Objective
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.rope import Grouping
from linearard_dist.planning.plan import Plan


@dataclass(frozen=True)
class Batch:
    """The sequences of one batch spec within a step. The n-th of them goes to replica n mod replicas."""

    batch_spec: BatchSpec
    objective: Objective
    grouping: Grouping | None
    micro_batch: int
    recompute: Recompute
    samples: range  # their indices in the whole run
    first_sequence_number: int  # how many earlier sequences needed a teacher
    skipped: bool  # whether the student's positions have gaps
    joins_previous: bool  # whether it runs in one pass with the batch before it. Then each is one micro-batch

    def sequence_number(self, sample: int) -> int:
        """Return a sample's number among the sequences that need a teacher, which decides its teacher rank."""
        return self.first_sequence_number + sample - self.samples.start

    def micro_batches(self, replica: int, replicas: int) -> list[range]:
        """Return a replica's sample indices, by micro-batch. All replicas get as many, so the last may be empty."""
        own = self.samples[replica::replicas]
        per_replica = math.ceil(len(self.samples) / replicas)
        return [own[start : start + self.micro_batch] for start in range(0, per_replica, self.micro_batch)]


@dataclass(frozen=True)
class MicroBatch:
    """The sequences of a batch that one replica runs at once."""

    batch: Batch
    place: int  # of the batch in its step: 0 for the stage's own, and from 1 for its `mix`
    samples: range  # empty if the replica has none left


@dataclass(frozen=True)
class Step:
    """One optimizer step."""

    number: int  # from 1, across stages
    stage: int
    within_stage: int  # from 0
    lr: float
    batches: list[Batch]
    tokens: int  # in this step
    tokens_so_far: int  # including this step

    def passes(self, replica: int, replicas: int) -> list[list[MicroBatch]]:
        """Return a replica's micro-batches, by forward and backward pass. All replicas get the same grouping."""
        passes: list[list[MicroBatch]] = []
        for place, batch in enumerate(self.batches):
            for samples in batch.micro_batches(replica, replicas):
                if not batch.joins_previous:
                    passes.append([])
                passes[-1].append(MicroBatch(batch, place, samples))
        return passes


def learning_rate(stage: Stage, index: int) -> float:
    """Return the rate at a stage's step `index`: a linear warm-up, then a cosine decay to `final_lr_ratio` of `lr`."""
    if index < stage.warmup:
        return stage.lr * (index + 1) / stage.warmup
    progress = (index - stage.warmup) / max(stage.steps - stage.warmup - 1, 1)
    return stage.lr * (stage.final_lr_ratio + (1 - stage.final_lr_ratio) * (1 + math.cos(math.pi * progress)) / 2)


def _skips_positions(batch_spec: BatchSpec, index: int) -> bool:
    """Spread the steps that skip positions evenly over a stage, so that they make up `skip.share` of it."""
    share = batch_spec.skip.share if batch_spec.skip else 0
    return int((index + 1) * share) > int(index * share)


def steps(plan: Plan, after: int = 0) -> Iterator[Step]:
    """Yield the run's steps in order, without the first `after`."""
    number = 0
    next_sample = 0
    next_sequence_number = 0
    tokens_so_far = 0
    for stage_index, (stage, batch_plans) in enumerate(zip(plan.recipe.stages, plan.stages, strict=True)):
        tokens = stage.step_tokens
        for index in range(stage.steps):
            batches = []
            for batch_plan in batch_plans:
                size = batch_plan.batch_spec.batch
                skipped = _skips_positions(batch_plan.batch_spec, index)
                batch = Batch(
                    batch_spec=batch_plan.batch_spec,
                    objective=batch_plan.objectives[skipped],
                    grouping=batch_plan.grouping,
                    micro_batch=batch_plan.micro_batch,
                    recompute=batch_plan.recompute,
                    samples=range(next_sample, next_sample + size),
                    first_sequence_number=next_sequence_number,
                    skipped=skipped,
                    joins_previous=batch_plan.joins_previous,
                )
                batches.append(batch)
                next_sample += size
                if batch.objective.teacher_taps:
                    next_sequence_number += size
            number += 1
            tokens_so_far += tokens
            if number > after:
                yield Step(number, stage_index, index, learning_rate(stage, index), batches, tokens, tokens_so_far)
