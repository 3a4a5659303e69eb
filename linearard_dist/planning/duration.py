"""Estimates times on H100s: of a training step, from its floating-point operations, and of a job's other phases."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from linearard_dist.config.stages import BatchSpec
from linearard_dist.losses import Objective
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.spec import ModelSpec
from linearard_dist.parallel.layout import Layout

# Per second on one H100, by this count. The 7B and 8B steps in benchmarks/results/step.json reach 512e12 to 682e12.
FLOPS = 580e12
ALL_TO_ALL_COST = 0.03  # assumed slow-down for each doubling of the sequence-parallel size
CROSS_NODE_COST = 0.5  # assumed slow-down for a sequence group that spans nodes

# The time of a whole job. These are fitted to SmolLM2-135M and SmolLM2-1.7B at 32K, unless they say "assumed".
NARROW_WIDTH = 4096  # a model of less than this width does not reach FLOPS
NARROW_SLOWDOWN = 1.25
HOST_SECONDS_PER_LAYER = 0.004  # to launch the kernels of one micro-batch. A small model's step waits for that
STARTUP_SECONDS = 15  # importing the libraries, and the rendezvous
TRAINING_STARTUP_SECONDS = 12  # starting DeepSpeed, the self-check, and compiling the kernels
READ_TOKENS_PER_SECOND = 600e3  # of the token budget: reading and tokenising the data
GENERATION_HOST_SECONDS = 2.5e-6  # for each token of the budget, since the amount of synthetic text follows that
GENERATION_FLOPS = 340e12  # assumed, as if generating were one forward pass of the teacher over the whole budget
CALIBRATION_SEQUENCES = 200  # calibration's arithmetic is that of training on so many short sequences
CALIBRATION_MICRO_BATCHES = 90  # and the host's work that of so many micro-batches
EVALUATION_STARTUP_SECONDS = 3  # for each model
EVALUATION_PASSES = 80  # at their default sizes, the gates cost as much as so many passes over the longest input
EVALUATION_HOST_SECONDS = 3e-6  # for each token of those passes
LOAD_BYTES_PER_SECOND = 2e9  # assumed, for weights that are on a local disk already
WRITE_BYTES_PER_SECOND = 1e9  # assumed, for checkpoints and the export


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
    communication = 1 + ALL_TO_ALL_COST * math.log2(layout.sequence) + CROSS_NODE_COST * crosses_nodes
    return max(per_teacher, per_replica * largest_share * communication) / FLOPS


def busy_seconds(batches: Sequence[BatchFlops]) -> float:
    """Return the time that all GPUs together spend computing in one step."""
    return sum(flops.batch * (flops.teacher + flops.student) for flops in batches) / FLOPS


def slowdown(spec: ModelSpec) -> float:
    """Return how much longer this model's operations take than they would at `FLOPS`."""
    return NARROW_SLOWDOWN if spec.width < NARROW_WIDTH else 1


def host_seconds(spec: ModelSpec, micro_batches: int) -> float:
    """Return the least time that a rank takes for so many micro-batches, however small they are."""
    return micro_batches * spec.layers * HOST_SECONDS_PER_LAYER


def load_seconds(spec: ModelSpec, itemsize: int) -> float:
    """Return the time to load a model's weights once."""
    return spec.parameters * itemsize / LOAD_BYTES_PER_SECOND


def generation_seconds(teacher: ModelSpec, budget_tokens: int, copies: int) -> float:
    """Return the time in which so many copies of the teacher generate the corpora for a budget of training tokens.

    They share the operations, but not the host's time: a smaller batch takes as many decoding steps.
    """
    return budget_tokens * (GENERATION_HOST_SECONDS + 2 * teacher.active_parameters / GENERATION_FLOPS / copies)


def calibration_seconds(spec: ModelSpec, short: BatchFlops) -> float:
    """Return the time of calibration, given the operations of a short batch. One GPU works at a time."""
    compute = (short.teacher + short.student) / FLOPS * slowdown(spec)
    return max(CALIBRATION_SEQUENCES * compute, host_seconds(spec, CALIBRATION_MICRO_BATCHES))


def evaluation_seconds(spec: ModelSpec, length: int, copies: int) -> float:
    """Return the time to evaluate one model that reads up to `length` tokens, where so many copies of it share that."""
    one_pass = length * EVALUATION_HOST_SECONDS + sum(forward_flops(spec, length)) / FLOPS * slowdown(spec)
    return EVALUATION_STARTUP_SECONDS + EVALUATION_PASSES * one_pass / copies
