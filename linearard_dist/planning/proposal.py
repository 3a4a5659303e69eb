"""Choosing a layout for a number of GPUs, from a count of the arithmetic that each role does."""

import math

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError
from linearard_dist.models.spec import ModelSpec
from linearard_dist.parallel.shard import Shard, size_of
from linearard_dist.planning.plan import Hardware, PartPlan, Plan, make_plan

EXCHANGE_COST = 0.03  # assumed slow-down for each doubling of the sequence-parallel size
FAST_LINK_RANKS = 8  # beyond one node's GPUs the assumed slow-down is a further half


def sequence_flops(spec: ModelSpec, planned: PartPlan) -> tuple[float, float]:
    """(teacher, student) floating-point operations for one sequence."""
    length, objective = planned.part.seq_len, next(iter(planned.objectives.values()))
    linear = 2 * length * spec.active_parameters
    square = length**2 * spec.head_dim  # one triangular product of one head
    attention = 2 * square * spec.heads * spec.layers
    relations = sum(
        8 * square * {"q": spec.heads, "hidden": 0}.get(t.kind, spec.kv_heads) for t in objective.student_taps
    )
    backward = linear + 2.5 * attention
    student = (linear + attention) * (1 + planned.recompute / spec.layers) + backward + relations
    return (linear + attention if objective.teacher_taps else 0), student


def relative_time(plan: Plan) -> float:
    """The run's duration in arbitrary units: each step takes as long as its slower role."""
    spec, layout = plan.spec, plan.layout
    heaviest = size_of(Shard(1, spec.heads, spec.kv_heads, 0, layout.sequence).queries) / spec.heads
    exchange = 1 + EXCHANGE_COST * math.log2(layout.sequence) + 0.5 * (layout.sequence > FAST_LINK_RANKS)
    total = 0.0
    for stage, parts in zip(plan.recipe.stages, plan.stages, strict=True):
        teachers = students = 0.0
        for planned in parts:
            teacher, student = sequence_flops(spec, planned)
            rounds = math.ceil(planned.part.batch / layout.replicas)
            students += rounds * heaviest * exchange * (student + (0 if layout.teachers else teacher))
            teachers += planned.part.batch * teacher / layout.teachers if layout.teachers else 0
        total += stage.steps * max(teachers, students)
    return total


def propose(recipe: Recipe, gpus: int, hardware: Hardware, spec: ModelSpec) -> Plan:
    """The fastest layout that fits, or else the one that needs the least memory."""
    plans, refusal = [], None
    for teachers in range(0, gpus // 2 + 1, max(gpus // 64, 1)):
        students = gpus - teachers
        for sequence in (s for s in range(1, min(students, spec.heads) + 1) if students % s == 0):
            parallel = recipe.parallel.model_copy(
                update={"teachers": teachers, "students": students, "sequence": sequence}
            )
            try:
                plans.append(make_plan(recipe.model_copy(update={"parallel": parallel}), gpus, hardware, spec))
            except InputError as error:
                refusal = refusal or error
    if refusal and not plans:
        raise refusal
    if fitting := [plan for plan in plans if plan.fits]:
        return min(fitting, key=relative_time)
    return min(plans, key=lambda plan: max(max(part.student_bytes, part.teacher_bytes) for part in plan.parts))
