"""Chooses the batches of a step that run as one forward and backward pass, each on rows of its own.

The host launches as many kernels for a small pass as for a large one, and with a small model the GPU waits for that.
"""

from collections.abc import Sequence
from dataclasses import replace

from linearard_dist.losses import Objective
from linearard_dist.planning import duration
from linearard_dist.planning.memory import MemoryModel
from linearard_dist.planning.plan import BatchPlan


class JointObjective(Objective):
    """The taps that a pass must return to serve all `objectives`. It has no loss: each computes its own."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self.terms = []
        self.student_taps = sorted({tap for objective in objectives for tap in objective.student_taps})
        self.teacher_taps = sorted({tap for objective in objectives for tap in objective.teacher_taps})


def share_passes(stage: list[BatchPlan], memory: MemoryModel, budget: float, max_tokens: int) -> list[BatchPlan]:
    """Let each batch of a stage join the pass of the batch before it, where that is possible and saves time.

    Args:
        stage: its batches, each planned for passes of its own.
        memory: the estimate for the job's layout.
        budget: the bytes that a rank may plan for.
        max_tokens: the most that a rank holds in a shared pass.

    Returns:
        The same batches. Those that share a pass have its peak as their `student_bytes`.
    """
    # Teacher ranks send each batch's own taps, and sharded weights are prefetched in each batch's own order.
    if memory.layout.teachers or not memory.resident:
        return stage
    planned: list[BatchPlan] = []
    current: list[BatchPlan] = []
    for batch in stage:
        joined = [*current, replace(batch, joins_previous=True)]
        if current and _can_share(joined, memory, max_tokens) and (peak := _student_bytes(joined, memory)) <= budget:
            current = [replace(member, student_bytes=peak) for member in joined]
        else:
            planned += current
            current = [batch]
    return planned + current


def _can_share(batches: list[BatchPlan], memory: MemoryModel, max_tokens: int) -> bool:
    shapes = {(batch.batch_spec.seq_len, batch.grouping) for batch in batches}
    tokens = sum(batch.micro_batch * batch.batch_spec.seq_len for batch in batches) / memory.layout.sequence
    return len(shapes) == 1 and tokens <= max_tokens and all(_is_one_small_pass(batch, memory) for batch in batches)


def _is_one_small_pass(batch: BatchPlan, memory: MemoryModel) -> bool:
    """Whether a batch is one micro-batch of the planner's choice, with no recomputation, that waits for the host."""
    spec = memory.spec
    is_whole = batch.micro_batch * memory.layout.replicas >= batch.batch_spec.batch
    if batch.batch_spec.micro_batch or not is_whole or batch.recompute.layers:
        return False
    compute = duration.step_seconds([batch.flops], memory.layout, spec.heads, crosses_nodes=False)
    return compute * duration.slowdown(spec) < duration.host_seconds(spec, 1)


def _student_bytes(batches: list[BatchPlan], memory: MemoryModel) -> float:
    objective = JointObjective([objective for batch in batches for objective in batch.objectives.values()])
    rows = sum(batch.micro_batch for batch in batches)
    return max(memory.student_bytes(batch.batch_spec, objective, rows, batch.recompute) for batch in batches)
