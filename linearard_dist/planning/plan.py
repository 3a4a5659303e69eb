"""A recipe made concrete for a model and a set of devices. Every launcher builds one, so all run the same checks."""

import math
from dataclasses import dataclass

import torch

from linearard_dist.config.schema import Part, Recipe
from linearard_dist.data.tokens import check_sources
from linearard_dist.errors import InputError
from linearard_dist.losses import Objective
from linearard_dist.models.rope import Grouping, choose_grouping
from linearard_dist.models.spec import ModelSpec, read_spec
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.parallel.layout import Layout, choose_layout
from linearard_dist.parallel.shard import Shard
from linearard_dist.planning.evaluation_memory import evaluation_bytes
from linearard_dist.planning.memory import MemoryModel
from linearard_dist.planning.zero_config import offload_device, read_zero_config

USABLE_SHARE = 0.85  # of a device; the rest is for the CUDA context, NCCL and fragmentation
RESIDENT_SHARE = 0.3  # of the budget, that whole frozen weights may take
MICRO_BATCH_TOKENS = 32768  # per rank; more gains no speed


@dataclass(frozen=True)
class PartPlan:
    part: Part
    objectives: dict[bool, Objective]  # by whether the batch skips positions
    grouping: Grouping | None
    micro_batch: int
    recompute: int
    student_bytes: float
    teacher_bytes: float


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    spec: ModelSpec
    layout: Layout
    hardware: Hardware
    dtype: torch.dtype
    memory: MemoryModel
    budget: float  # bytes that a rank may plan for
    stages: list[list[PartPlan]]

    @property
    def parts(self) -> list[PartPlan]:
        return [part for stage in self.stages for part in stage]

    @property
    def fits(self) -> bool:
        return all(max(part.student_bytes, part.teacher_bytes) <= self.budget for part in self.parts)

    @property
    def evaluation_bytes(self) -> int:
        wanted = self.recipe.eval
        return wanted.enabled and evaluation_bytes(self.spec, wanted, self.hardware.device_type, self.dtype.itemsize)

    def shard(self, part: Part, student: int) -> Shard:
        sequence = self.layout.sequence
        return Shard(part.seq_len, self.spec.heads, self.spec.kv_heads, student % sequence, sequence)


def make_plan(recipe: Recipe, size: int, hardware: Hardware, spec: ModelSpec | None = None) -> Plan:
    """Raises InputError for anything that can be known to be wrong without reading weights or data."""
    spec = spec or read_spec(recipe)
    check_sources(recipe.data)
    bf16 = recipe.precision == "bf16" or (recipe.precision == "auto" and hardware.bf16)
    dtype = torch.bfloat16 if bf16 else torch.float32
    zero = read_zero_config(recipe, bf16)
    checked = [
        [
            (part, *_check_part(part, spec, f"stages.{s}" + (f".mix.{p - 1}" if p else "")))
            for p, part in enumerate(stage.parts)
        ]
        for s, stage in enumerate(recipe.stages)
    ]
    parts = [part for stage in recipe.stages for part in stage.parts]
    needs_teacher = any(o.teacher_taps for stage in checked for _, objectives, _ in stage for o in objectives.values())
    max_sequence = min(spec.heads, *(part.seq_len for part in parts))
    layout = choose_layout(recipe.parallel, size, [part.batch for part in parts], max_sequence, needs_teacher)

    budget = (recipe.memory.gib or hardware.gib * USABLE_SHARE) * GIB
    resident = recipe.memory.frozen == "resident"
    if recipe.memory.frozen == "auto" and not offload_device(zero, "param"):
        small = hardware.device_type == "cuda" and spec.parameters * dtype.itemsize <= RESIDENT_SHARE * budget
        resident = layout.students == 1 or small
    resident = resident and recipe.tune.method != "full"
    if resident:  # DeepSpeed's replacement for every linear layer keeps its input, which a frozen one has no use for
        zero["zero_optimization"]["memory_efficient_linear"] = False
    memory = MemoryModel(
        spec, recipe.tune, layout, zero, dtype.itemsize, resident, needs_teacher and not layout.teachers
    )
    stages = [[_fit_part(recipe, memory, budget, *entry) for entry in stage] for stage in checked]
    return Plan(recipe, spec, layout, hardware, dtype, memory, budget, stages)


def _check_part(part: Part, spec: ModelSpec, where: str) -> tuple[dict[bool, Objective], Grouping | None]:
    if part.seq_len > spec.target_length:
        raise InputError(
            f"{where}.seq_len: {part.seq_len:,} is beyond the target length of {spec.target_length:,} "
            f"(rope.target_length, or {spec.native_length:,} × rope.factor): lower it, or raise that"
        )
    share = part.skip.share if part.skip else 0
    if share and part.seq_len == spec.target_length:
        raise InputError(f"{where}.skip: seq_len is already the target length, so there is no room for gaps: remove it")
    if part.skip and part.skip.reach and not part.seq_len < part.skip.reach <= spec.reach:
        raise InputError(f"{where}.skip.reach: choose more than seq_len, and at most the scaling's {spec.reach:,}")
    kinds = [skipped for skipped, occurs in ((False, share < 1), (True, share > 0)) if occurs]
    try:
        objectives = {skipped: Objective(part, spec, skipped) for skipped in kinds}
    except InputError as error:
        raise InputError(f"{where}.{error}") from None
    if not any(objective.teacher_taps for objective in objectives.values()):
        return objectives, None
    grouping = choose_grouping(part.long_teacher, part.seq_len, spec.native_length, where)
    if grouping and any(spec.native_length < window < part.seq_len for window in spec.windows if window):
        raise InputError(
            f"sliding_window: the model's window is longer than rope.native_length and shorter than {where}.seq_len, "
            "which the grouped teacher cannot honour: set sliding_window=remove"
        )
    return objectives, grouping


def _fit_part(
    recipe: Recipe,
    memory: MemoryModel,
    budget: float,
    part: Part,
    objectives: dict[bool, Objective],
    grouping: Grouping | None,
) -> PartPlan:
    """The least recomputation that fits the budget, and then the largest micro-batch that still does."""
    layout, layers = memory.layout, memory.spec.layers
    objective = next(iter(objectives.values()))  # the one with the most taps
    per_replica = math.ceil(part.batch / layout.replicas)
    micro_batch = min(part.micro_batch or 1, per_replica)

    def fits(micro_batch: int, recompute: int) -> bool:
        return memory.student(part, objective, micro_batch, recompute) <= budget

    recompute = recipe.memory.recompute
    if isinstance(recompute, str):
        recompute = next((n for n in range(layers) if recompute == "auto" and fits(micro_batch, n)), layers)
    if part.micro_batch is None:
        most = min(per_replica, MICRO_BATCH_TOKENS * layout.sequence // part.seq_len)
        micro_batch = next((n for n in range(most, 1, -1) if fits(n, recompute)), 1)
    served = layout.teachers and objective.teacher_taps
    return PartPlan(
        part,
        objectives,
        grouping,
        micro_batch,
        min(recompute, layers),
        student_bytes=memory.student(part, objective, micro_batch, recompute),
        teacher_bytes=memory.teacher(part, objective, recipe.parallel.queue) if served else 0,
    )
