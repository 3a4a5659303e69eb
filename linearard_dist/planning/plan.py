"""`Plan`, the result of planning: a layout of ranks, how each batch runs on it, and the memory and time it takes."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import BatchSpec
from linearard_dist.losses import Objective
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.rope import Grouping
from linearard_dist.models.spec import ModelSpec
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.parallel.layout import Layout
from linearard_dist.parallel.shard import Shard
from linearard_dist.planning import duration, resources
from linearard_dist.planning.evaluation_memory import evaluation_bytes
from linearard_dist.planning.memory import MemoryModel


@dataclass(frozen=True)
class BatchPlan:
    """How one batch spec of a stage runs, and what it costs."""

    batch_spec: BatchSpec
    objectives: dict[bool, Objective]  # by whether the batch skips positions
    grouping: Grouping | None  # of the teacher's far positions
    micro_batch: int
    recompute: Recompute
    student_bytes: float  # the estimated peak on a student rank
    teacher_bytes: float  # the same on a teacher rank; 0 if none works on this batch
    message_bytes: int  # the teacher's targets for one sequence
    flops: duration.BatchFlops
    joins_previous: bool = False  # whether it runs in one pass with the batch before it


@dataclass(frozen=True)
class Plan:
    """A recipe made concrete for a model and its hardware. `planner.make_plan` builds it."""

    recipe: Recipe
    spec: ModelSpec
    layout: Layout
    hardware: Hardware
    dtype: torch.dtype
    memory: MemoryModel
    budget: float  # bytes that a rank may plan for
    stages: list[list[BatchPlan]]  # for each stage, its own batch and then those of its `mix`
    runner_up: "Plan | None" = None  # the best plan with teacher ranks, if this one has none and could have had them

    @property
    def batch_plans(self) -> list[BatchPlan]:
        """Those of all stages, in order."""
        return [batch_plan for stage in self.stages for batch_plan in stage]

    @cached_property
    def student_bytes(self) -> float:
        """The estimated peak on a student rank, in loading or in any step."""
        in_steps = max(batch_plan.student_bytes for batch_plan in self.batch_plans)
        return max(resources.loading_bytes(self.memory), in_steps)

    @cached_property
    def teacher_bytes(self) -> float:
        """The estimated peak on a teacher rank with a full `queue`. It is 0 if no teacher rank has work."""
        peak = max(batch_plan.teacher_bytes for batch_plan in self.batch_plans)
        largest_message = max(batch_plan.message_bytes for batch_plan in self.batch_plans)
        return peak + (self.queue - self.recipe.parallel.queue) * largest_message

    @cached_property
    def queue(self) -> int:
        """How many sequences a teacher runs ahead, at least `parallel.queue`.

        Students ask for whole micro-batches. So if memory allows, a teacher holds its share of one for every replica.
        """
        minimum = self.recipe.parallel.queue
        served = [batch_plan for batch_plan in self.batch_plans if batch_plan.teacher_bytes]
        if not served:
            return minimum
        micro_batch = max(batch_plan.micro_batch for batch_plan in served)
        ideal = math.ceil(micro_batch * self.layout.replicas / self.layout.teachers)
        spare_bytes = self.budget - max(batch_plan.teacher_bytes for batch_plan in served)
        spare_messages = spare_bytes / max(batch_plan.message_bytes for batch_plan in served)
        return max(minimum, int(min(ideal, minimum + spare_messages)))

    @property
    def node_ranks(self) -> int:
        """The number of ranks on the largest node."""
        return max(self.hardware.nodes, default=self.layout.size)

    @property
    def offloads(self) -> bool:
        """Whether any batch keeps its layer inputs in host memory."""
        return any(batch_plan.recompute.offload for batch_plan in self.batch_plans)

    @property
    def host_bytes(self) -> float:
        """The estimated peak of one node's host memory."""
        distinct_sizes = {  # batches of one size reuse each other's pinned memory
            self.memory.offloaded_bytes(batch_plan.batch_spec, batch_plan.micro_batch, batch_plan.recompute)
            for batch_plan in self.batch_plans
        }
        return resources.host_bytes(
            self.memory,
            ranks=self.node_ranks,
            layer_inputs=sum(distinct_sizes),
            tokens=self.recipe.tokens,
            evaluates_during_training=bool(self.recipe.eval.every),
        )

    @property
    def disk_bytes(self) -> float:
        """The estimated peak size of the output folder."""
        return resources.disk_bytes(self.recipe, self.memory)

    @property
    def evaluation_bytes(self) -> int:
        """The least that evaluation needs if one rank holds the whole model, or 0 if it is switched off."""
        if not self.recipe.eval.enabled:
            return 0
        return evaluation_bytes(self.recipe, self.spec, self.hardware.device_type, self.dtype.itemsize)

    def evaluation_bytes_per_rank(self, ranks: int) -> float:
        """Return the least that each of so many ranks needs, if they hold one copy of the model together."""
        if self.hardware.device_type == "cpu":  # they have one memory
            return self.evaluation_bytes / ranks
        return evaluation_bytes(self.recipe, self.spec, self.hardware.device_type, self.dtype.itemsize, ranks)

    @cached_property
    def evaluation_ranks(self) -> int | None:
        """The fewest ranks that hold one copy of the model for evaluation. None if a node has too few."""
        counts = range(1, self.node_ranks + 1)
        return next((ranks for ranks in counts if self.evaluation_bytes_per_rank(ranks) <= self.budget), None)

    @property
    def evaluation_replicas(self) -> int:
        """How many copies of the model share the job's evaluation. It is 0 if the job does not evaluate."""
        ranks = self.evaluation_ranks
        if not self.recipe.eval.enabled or ranks is None:
            return 0
        if ranks > 1 and not self.hardware.sees_node_devices:
            return 0
        return sum(on_node // ranks for on_node in self.hardware.nodes or [self.layout.size])

    @property
    def training_fits(self) -> bool:
        """Whether both roles stay within the budget."""
        return max(self.student_bytes, self.teacher_bytes) <= self.budget

    @property
    def evaluation_fits(self) -> bool:
        """Whether evaluation fits inside the job, or else after it on all GPUs of a node."""
        return not self.recipe.eval.enabled or self.evaluation_ranks is not None

    @property
    def fits(self) -> bool:
        """Whether training, evaluation and the host's share all fit."""
        return self.training_fits and self.evaluation_fits and self.host_bytes <= self.hardware.host_gib * GIB

    @property
    def crosses_nodes(self) -> bool:
        """Whether a sequence-parallel group spans nodes."""
        return self.layout.crosses(self.hardware.nodes)

    @cached_property
    def seconds(self) -> float:
        """The estimated time of all training steps, on H100s."""
        return sum(
            steps * duration.step_seconds(flops, self.layout, self.spec.heads, self.crosses_nodes)
            for steps, flops in self._stage_flops()
        )

    @property
    def utilization(self) -> float:
        """The estimated share of the time that the GPUs spend computing."""
        busy = sum(steps * duration.busy_seconds(flops) for steps, flops in self._stage_flops())
        return busy / (self.seconds * self.layout.size)

    def shard(self, batch_spec: BatchSpec, student: int) -> Shard:
        """Return the share of a sequence's tokens and heads that the student of this rank holds."""
        sequence = self.layout.sequence
        return Shard(batch_spec.seq_len, self.spec.heads, self.spec.kv_heads, student % sequence, sequence)

    def _stage_flops(self) -> list[tuple[int, list[duration.BatchFlops]]]:
        """Return each stage's number of steps, and the operations of the batches in one of them."""
        return [
            (stage.steps, [batch_plan.flops for batch_plan in batch_plans])
            for stage, batch_plans in zip(self.recipe.stages, self.stages, strict=True)
        ]
