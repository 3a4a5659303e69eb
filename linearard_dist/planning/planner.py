"""Chooses the layout of ranks, the micro-batch sizes and the activation checkpointing for a recipe.

Every launcher builds its plan here, so all of them run the same checks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import BatchSpec
from linearard_dist.data.source_checks import check_sources
from linearard_dist.errors import InputError
from linearard_dist.losses import Objective
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.rope import Grouping, choose_grouping
from linearard_dist.models.spec import ModelSpec, read_spec
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.parallel.layout import candidate_layouts
from linearard_dist.planning import duration
from linearard_dist.planning.memory import MemoryModel, trainable_parameters
from linearard_dist.planning.plan import BatchPlan, Plan
from linearard_dist.planning.shared_passes import share_passes
from linearard_dist.planning.zero_config import for_layout, offload_device, read_zero_config

USABLE_SHARE = 0.85  # of a device; the rest is for the CUDA context, NCCL and fragmentation
RESIDENT_SHARE = 0.3  # of the budget, that unsharded weights may take
FULL_TUNING_BYTES = 24  # what a resident parameter takes if it is trained: its copies, its gradient and Adam's state
MICRO_BATCH_TOKENS = 32768  # per rank; more gains no speed
TEACHER_PREMIUM = 0.1  # how much slower dedicated teacher ranks may be, and still be preferred


def make_plan(recipe: Recipe, size: int, hardware: Hardware, spec: ModelSpec | None = None) -> Plan:
    """Check a recipe and its data sources, and return the best plan for it.

    Args:
        recipe: a resolved recipe.
        size: the number of ranks in the job.
        hardware: what those ranks run on.
        spec: the recipe's model spec, if the caller has already read it.

    Raises:
        InputError: for anything that can be known to be wrong without reading weights or data.
    """
    spec = spec or read_spec(recipe)
    check_sources(recipe.data)
    return choose_plan(recipe, size, hardware, spec)


def choose_plan(recipe: Recipe, size: int, hardware: Hardware, spec: ModelSpec) -> Plan:
    """Like `make_plan`, but without checking the data sources, which only rank 0 needs to have."""
    plans = sorted(_candidate_plans(recipe, size, hardware, spec), key=_cost)
    best = plans[0]
    if best.layout.teachers:
        return best
    with_teachers = (plan for plan in plans if plan.teacher_bytes)
    return replace(best, runner_up=next(with_teachers, None))


def _cost(plan: Plan) -> tuple[float, bool, bool, float]:
    """Rank plans by the memory that is lacking, then a sequence group across nodes, then offloading, then time."""
    host_excess = plan.host_bytes - plan.hardware.host_gib * GIB if plan.offloads else 0
    excess = max(plan.student_bytes - plan.budget, plan.teacher_bytes - plan.budget, host_excess, 0)
    seconds = plan.seconds / (1 + TEACHER_PREMIUM) if plan.teacher_bytes else plan.seconds
    return excess, plan.crosses_nodes, plan.offloads, seconds


class _CheckedBatch(NamedTuple):
    """The part of a `BatchPlan` that is the same on every layout."""

    batch_spec: BatchSpec
    objectives: dict[bool, Objective]
    grouping: Grouping | None

    @property
    def needs_teacher(self) -> bool:
        return any(objective.teacher_taps for objective in self.objectives.values())


def _candidate_plans(recipe: Recipe, size: int, hardware: Hardware, spec: ModelSpec) -> Iterator[Plan]:
    """Yield a plan for each layout that the recipe's `parallel` allows."""
    dtype = hardware.dtype(recipe.precision)
    bf16 = dtype == torch.bfloat16
    on_gpu = hardware.device_type == "cuda"
    zero_config = read_zero_config(recipe.deepspeed, clip=recipe.optimizer.clip, bf16=bf16)
    stages = [_check_stage(stage.batch_specs, spec, f"stages.{index}") for index, stage in enumerate(recipe.stages)]
    batches = [batch for stage in stages for batch in stage]
    needs_teacher = any(batch.needs_teacher for batch in batches)
    max_sequence = min(spec.heads, spec.teacher.heads, *(batch.batch_spec.seq_len for batch in batches))
    budget = (recipe.memory.gib or hardware.gib * USABLE_SHARE) * GIB

    for layout in candidate_layouts(recipe.parallel, size, max_sequence):
        local_teacher = needs_teacher and not layout.teachers
        parameters = spec.parameters
        if local_teacher and spec.separate_teacher:
            parameters += spec.separate_teacher.parameters
        if recipe.memory.frozen != "auto" or offload_device(zero_config, "param"):
            resident = recipe.memory.frozen == "resident"
        elif recipe.tune.method == "full":
            resident = (layout.students == 1 or on_gpu) and parameters * FULL_TUNING_BYTES <= RESIDENT_SHARE * budget
        else:
            resident = layout.students == 1 or (on_gpu and parameters * dtype.itemsize <= RESIDENT_SHARE * budget)
        memory = MemoryModel(
            spec=spec,
            tune=recipe.tune,
            layout=layout,
            zero=for_layout(zero_config, layout.students, resident),
            itemsize=dtype.itemsize,
            resident=resident,
            local_teacher=local_teacher,
        )
        options = _recompute_options(recipe.memory.recompute, spec.layers, resident, on_gpu)
        batch_plans = [
            [_plan_batch(batch, memory, budget, options, recipe.parallel.queue) for batch in stage] for stage in stages
        ]
        batch_plans = [share_passes(stage, memory, budget, MICRO_BATCH_TOKENS) for stage in batch_plans]
        yield Plan(recipe, spec, layout, hardware, dtype, memory, budget, batch_plans)


def _check_stage(batch_specs: Sequence[BatchSpec], spec: ModelSpec, where: str) -> list[_CheckedBatch]:
    main, *mix = batch_specs
    checked = [_check_batch(main, spec, where)]
    checked += [_check_batch(batch_spec, spec, f"{where}.mix.{index}") for index, batch_spec in enumerate(mix)]
    return checked


def _check_batch(batch_spec: BatchSpec, spec: ModelSpec, where: str) -> _CheckedBatch:
    """Check a batch spec against the model. `where` is its key in the recipe, for error messages."""
    seq_len = batch_spec.seq_len
    skip = batch_spec.skip
    if seq_len > spec.target_length:
        raise InputError(
            f"{where}.seq_len: {seq_len:,} is beyond the target length of {spec.target_length:,} "
            f"(rope.target_length, or {spec.native_length:,} × rope.factor): lower it, or raise that"
        )
    skip_share = skip.share if skip else 0
    if skip_share and seq_len == spec.target_length:
        raise InputError(f"{where}.skip: seq_len is already the target length, so there is no room for gaps: remove it")
    if skip and skip.reach and not seq_len < skip.reach <= spec.reach:
        raise InputError(f"{where}.skip.reach: choose more than seq_len, and at most the scaling's {spec.reach:,}")

    objectives = {}
    try:
        if skip_share < 1:
            objectives[False] = Objective(batch_spec, spec, skipped=False)
        if skip_share > 0:
            objectives[True] = Objective(batch_spec, spec, skipped=True)
    except InputError as error:
        raise InputError(f"{where}.{error}") from None
    checked = _CheckedBatch(batch_spec, objectives, grouping=None)
    if not checked.needs_teacher:
        return checked

    teacher = spec.teacher
    grouping = choose_grouping(batch_spec.long_teacher, seq_len, teacher.native_length, where)
    if grouping and any(teacher.native_length < window < seq_len for window in teacher.windows if window):
        if spec.separate_teacher:
            raise InputError(
                f"teacher: its sliding window is longer than its native length and shorter than {where}.seq_len, "
                "which the grouped teacher does not support: remove the window from its config"
            )
        raise InputError(
            f"sliding_window: the model's window is longer than rope.native_length and shorter than {where}.seq_len, "
            "which the grouped teacher does not support: set sliding_window=remove"
        )
    return checked._replace(grouping=grouping)


def _recompute_options(setting: str | int, layers: int, resident: bool, on_gpu: bool) -> list[Recompute]:
    """Return the kinds of activation checkpointing that `memory.recompute` allows, the fastest first."""
    option = partial(Recompute, resident=resident)
    if isinstance(setting, int):
        return [option(min(setting, layers))]
    options = []
    if setting != "all":
        options.append(option(0))
        options += [option(count, keep_attention=True) for count in range(1, layers + 1)]
    options.append(option(layers))
    if on_gpu:
        options.append(option(layers, offload=True))
    return options


def _plan_batch(
    batch: _CheckedBatch, memory: MemoryModel, budget: float, options: list[Recompute], queue: int
) -> BatchPlan:
    """Choose the first of the `options` that fits the budget, and then the largest micro-batch that still does."""
    batch_spec = batch.batch_spec
    layout = memory.layout
    objective = next(iter(batch.objectives.values()))  # the one with the most taps
    per_replica = math.ceil(batch_spec.batch / layout.replicas)
    micro_batch = min(batch_spec.micro_batch or 1, per_replica)

    def fits(micro_batch: int, recompute: Recompute) -> bool:
        return memory.student_bytes(batch_spec, objective, micro_batch, recompute) <= budget

    recompute = next((option for option in options if fits(micro_batch, option)), options[-1])
    if batch_spec.micro_batch is None:
        largest = min(per_replica, MICRO_BATCH_TOKENS * layout.sequence // batch_spec.seq_len)
        micro_batch = next((size for size in range(largest, 1, -1) if fits(size, recompute)), 1)

    uses_teacher_ranks = layout.teachers and objective.teacher_taps
    trainable = trainable_parameters(memory.spec, memory.tune)
    return BatchPlan(
        batch_spec=batch_spec,
        objectives=batch.objectives,
        grouping=batch.grouping,
        micro_batch=micro_batch,
        recompute=recompute,
        student_bytes=memory.student_bytes(batch_spec, objective, micro_batch, recompute),
        teacher_bytes=memory.teacher_bytes(batch_spec, objective, queue) if uses_teacher_ranks else 0,
        message_bytes=memory.message_bytes(batch_spec, objective),
        flops=duration.count_flops(memory.spec, batch_spec, objective, recompute, trainable),
    )
