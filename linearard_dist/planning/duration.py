"""Estimates the time of a training step from the floating-point operations of teacher and student."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from linearard_dist.config.stages import BatchSpec
from linearard_dist.losses import Objective
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.spec import ModelSpec
from linearard_dist.parallel.layout import Layout

# Per second on one H100, by this count. The 7B and 8B steps in benchmarks/results/step.json reach 534e12 to 632e12.
FLOPS = 580e12
ALL_TO_ALL_COST = 0.03  # assumed slow-down for each doubling of the sequence-parallel size
CROSS_NODE_COST = 0.5  # assumed slow-down for a sequence group that spans nodes


class BatchFlops(NamedTuple):
    """The floating-point operations of one batch of a step."""

    batch: int  # the number of sequences
    teacher: float  # for each sequence
    student: float  # for each sequence


def forward_flops(spec: ModelSpec, length: int) -> tuple[int, int]:
    """Return the operations of a forward pass over one sequence: in the linear layers, and in causal attention."""
    return 2 * length * spec.active_parameters, 2 * length**2 * spec.head_dim * spec.heads * spec.layers


def count_flops(
    spec: ModelSpec, batch_spec: BatchSpec, objective: Objective, recompute: Recompute, trainable: int
) -> BatchFlops:
    """Count the operations of one batch, for a student that has `trainable` trainable parameters."""
    linear, attention = forward_flops(spec, batch_spec.seq_len)
    forward = linear + attention

    head_product = batch_spec.seq_len**2 * spec.head_dim  # one causal T × T product of one head
    heads_of = {"q": spec.heads, "k": spec.kv_heads, "v": spec.kv_heads, "hidden": 0}
    relations = sum(8 * head_product * heads_of[tap.kind] for tap in objective.student_taps)
    weight_gradients = min(2 * batch_spec.seq_len * trainable, linear)
    backward = linear + weight_gradients + 2.5 * attention
    recomputed = (linear if recompute.keep_attention else forward) * recompute.layers / spec.layers
    return BatchFlops(
        batch=batch_spec.batch,
        teacher=sum(forward_flops(spec.teacher, batch_spec.seq_len)) if objective.teacher_taps else 0,
        student=forward + recomputed + backward + relations,
    )


def step_seconds(batches: Sequence[BatchFlops], layout: Layout, heads: int, crosses_nodes: bool) -> float:
    """Return the time of one step on H100s, which is that of the slower role.

    Args:
        batches: the step's.
        layout: the ranks of each role.
        heads: the model's query heads, which a sequence-parallel group may share unevenly.
        crosses_nodes: whether such a group spans nodes.
    """
    if layout.teachers:
        per_teacher = sum(flops.batch * flops.teacher for flops in batches) / layout.teachers
        per_replica = sum(math.ceil(flops.batch / layout.replicas) * flops.student for flops in batches)
    else:
        per_teacher = 0
        per_replica = sum(
            math.ceil(flops.batch / layout.replicas) * (flops.student + flops.teacher) for flops in batches
        )
    largest_share = math.ceil(heads / layout.sequence) / heads
    slowdown = 1 + ALL_TO_ALL_COST * math.log2(layout.sequence) + CROSS_NODE_COST * crosses_nodes
    return max(per_teacher, per_replica * largest_share * slowdown) / FLOPS


def busy_seconds(batches: Sequence[BatchFlops]) -> float:
    """Return the time that all GPUs together spend computing in one step."""
    return sum(flops.batch * (flops.teacher + flops.student) for flops in batches) / FLOPS
