"""A plan in words."""

import dataclasses
from typing import Any

import yaml

from linearard_dist.config.schema import Recipe
from linearard_dist.parallel.hardware import GIB
from linearard_dist.parallel.shard import Shard
from linearard_dist.planning.automatic import CODE, user_corpora
from linearard_dist.planning.memory import REMEDIES, trainable_parameters
from linearard_dist.planning.plan import PartPlan, Plan


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def message_bytes(plan: Plan, planned: PartPlan) -> int:
    """The size of the teacher's tensors for one sequence of this part."""
    whole = Shard(planned.part.seq_len, plan.spec.heads, plan.spec.kv_heads)
    taps = next(iter(planned.objectives.values())).teacher_taps
    return plan.memory.tap_bytes(taps, whole)


def summary(plan: Plan) -> str:
    recipe, spec, layout = plan.recipe, plan.spec, plan.layout
    trained = trainable_parameters(spec, recipe.tune)
    return (
        f"Model   {recipe.model}: {spec.parameters / 1e6:,.1f}M parameters, {trained / 1e6:,.1f}M trained "
        f"({recipe.tune.method}), {str(plan.dtype).removeprefix('torch.')}\n"
        f"Length  {spec.native_length:,} native -> {spec.target_length:,} target "
        f"({recipe.rope.type} ×{recipe.rope.factor:g})\n"
        f"Budget  {recipe.tokens:,} tokens in {recipe.steps:,} steps\n"
        f"Layout  parallel.teachers={layout.teachers} parallel.students={layout.students} "
        f"parallel.sequence={layout.sequence} on {plan.hardware.device_type}, "
        f"frozen weights {'whole on each student' if plan.memory.resident else 'sharded'}"
    )


def choices(plan: Plan, asked: Recipe) -> str:
    """What was settled for an open recipe, in a recipe's own keys."""
    chosen = plan.recipe.model_dump(mode="json", exclude_defaults=True)
    keys = {key: chosen[key] for key in ("rope", *(() if asked.stages else ("tune", "stages"))) if key in chosen}
    lines = [
        "Chosen, and kept in the run's recipe.yaml:",
        yaml.safe_dump(keys, sort_keys=False, default_flow_style=None),
    ]
    if not asked.stages:
        lines.append(f"{CODE} is the source of Python packages. The teacher writes the other auto- corpora.")
        if not user_corpora(asked):
            lines.append("There is no data of yours, so it trains on those alone. Text of your own is better.")
    return "\n".join(lines)


def figures(plan: Plan) -> dict[str, Any]:
    """For programs."""
    return {
        "fits": plan.fits,
        **dataclasses.asdict(plan.layout),
        "student_gib": max(part.student_bytes for part in plan.parts) / GIB,
        "teacher_gib": max(part.teacher_bytes for part in plan.parts) / GIB,
    }


def warnings(plan: Plan) -> list[str]:
    spec, layout, found = plan.spec, plan.layout, []
    if (window := max(w or spec.target_length for w in spec.windows)) < spec.target_length:
        found.append(
            f"The model's sliding window of {window:,} tokens is kept, so attention reaches no further. "
            "To extend it, set sliding_window=remove and rope.native_length."
        )
    if layout.teachers and not any(part.teacher_bytes for part in plan.parts):
        found.append("No stage needs a teacher, so the teacher ranks will idle: set parallel.teachers=0.")
    if uneven := sorted({part.part.batch for part in plan.parts if part.part.batch % layout.replicas}):
        found.append(f"A batch of {uneven[0]} does not divide among {layout.replicas} replicas, so some will idle.")
    if plan.evaluation_bytes > plan.budget:
        found.append(
            f"Evaluation needs {size(plan.evaluation_bytes)} on one rank, so the job leaves it out. "
            "`linearard eval` spreads the model over a machine's GPUs."
        )
    if not plan.fits:
        found.append(f"The estimated peak is above the {size(plan.budget)} budget: use more GPUs, or {REMEDIES}.")
    return found


def _span(heads: slice) -> str:
    return "none" if heads.start >= heads.stop else f"{heads.start}-{heads.stop - 1}"


def _part(plan: Plan, planned: PartPlan) -> list[str]:
    part = planned.part
    terms = " + ".join(f"{weight:g} {name}" for name, weight in part.loss.model_dump().items() if weight)
    notes = [aid for aid in ("skip", "echo", "drills") if getattr(part, aid)]
    if planned.grouping:
        notes.append(f"grouped teacher (near {planned.grouping.near:,}, group {planned.grouping.group})")
    bridge = part.batch * message_bytes(plan, planned) if plan.layout.teachers else 0
    peaks = f"student {size(planned.student_bytes)}"
    peaks += f", teacher {size(planned.teacher_bytes)}" if planned.teacher_bytes else ""
    return [
        f"  {part.batch} × {part.seq_len:,} tokens: {', '.join([terms, *notes])}",
        f"    micro-batch {planned.micro_batch}, {planned.recompute} of {plan.spec.layers} layers recomputed, "
        f"bridge {size(bridge)} a step",
        f"    estimated peak memory: {peaks}",
    ]


def details(plan: Plan) -> str:
    lines, layout = [summary(plan), ""], plan.layout
    for index, (stage, parts) in enumerate(zip(plan.recipe.stages, plan.stages, strict=True)):
        tokens = stage.steps * sum(part.batch * part.seq_len for part in stage.parts)
        lines.append(f"Stage {index}: {stage.steps:,} steps at lr {stage.lr:g}, {tokens:,} tokens")
        lines += [line for planned in parts for line in _part(plan, planned)]
    if plan.evaluation_bytes:
        lines.append(f"Evaluation: estimated peak memory at least {size(plan.evaluation_bytes)} on each rank")
    lines.append("")
    for rank in range(layout.students):
        shard = plan.shard(plan.parts[0].part, rank)
        lines.append(
            f"{layout.name(rank)}: replica {rank // layout.sequence}, query heads {_span(shard.queries)}, "
            f"KV heads {_span(shard.keys)} (loss on {_span(shard.owned_keys)})"
        )
    lines += [f"{layout.name(rank)}: all heads, whole sequences" for rank in range(layout.students, layout.size)]
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings(plan))])
