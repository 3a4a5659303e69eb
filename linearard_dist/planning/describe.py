"""Formats a plan for the user: a short summary, the tables that `linearard plan` prints, warnings, and JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from linearard_dist import progress
from linearard_dist.config.schema import Parallel
from linearard_dist.models import rope, runtimes
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.spec import window_of_every_layer
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.planning.job_time import NO_PREPARATION, Preparation, phase_seconds, training_seconds
from linearard_dist.planning.memory import REMEDIES, trainable_parameters
from linearard_dist.planning.plan import BatchPlan, Plan
from linearard_dist.planning.planner import choose_plan

MIN_UTILIZATION = 0.6  # below this, the plan warns that the GPUs idle


def format_bytes(count: float) -> str:
    """Format a size in GiB, or in MiB if it is less than one."""
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def summary(plan: Plan) -> str:
    """Return a few lines on the model, the lengths, the token budget, the layout and the evaluation."""
    return _table([*_summary_rows(plan), ("Eval", _how_evaluated(plan))])


def _summary_rows(plan: Plan) -> list[tuple[str, str]]:
    recipe = plan.recipe
    spec = plan.spec
    layout = plan.layout
    trainable = trainable_parameters(spec, recipe.tune)
    parameters = f"{spec.parameters / 1e6:,.1f}M parameters, {trainable / 1e6:,.1f}M trained ({recipe.tune.method})"
    dtype = str(plan.dtype).removeprefix("torch.")
    scaling = spec.describe_scaling(recipe.rope)
    ranks = (
        f"parallel.teachers={layout.teachers} parallel.students={layout.students} parallel.sequence={layout.sequence}"
    )
    frozen = "whole on each student" if plan.memory.resident else "sharded"
    rows = [
        ("Model", f"{recipe.model}: {parameters}, {dtype}"),
        ("Length", f"{spec.native_length:,} native -> {spec.target_length:,} target ({scaling})"),
        ("Budget", f"{recipe.tokens:,} tokens in {recipe.steps:,} steps"),
        ("Layout", f"{ranks} on {plan.hardware.device_type}, frozen weights {frozen}"),
    ]
    if recipe.is_repair:
        rows.insert(2, ("", "A repair: the config stays as it is, and the gates compare with the teacher"))
    elif spec.native_length < (declared := rope.native_length(spec.base_config)):
        is_overstated = rope.trained_length(spec.base_config) < declared
        cause = "which is more than the model was trained at" if is_overstated else "and rope.native_length lowers that"
        rows.insert(2, ("", f"The config declares {declared:,}, {cause}"))
    if recipe.sliding_window == "remove" and (window := window_of_every_layer(spec.base_config)):
        rows.insert(2, ("", f"The sliding window of {window:,} tokens is removed"))
    if spec.separate_teacher:
        rows.insert(1, ("Teacher", _separate_teacher(plan)))
    if plan.runner_up:
        rows.append(("", f"The teacher runs inside the students: {_why_rejected(plan.runner_up, plan)}"))
    return rows


def details(plan: Plan, preparation: Preparation = NO_PREPARATION, other_warnings: Sequence[str] = ()) -> str:
    """Return what `linearard plan` prints: first all that is needed to book hardware, and then the tables behind it.

    Args:
        plan: the job's.
        preparation: what the job does before it has this recipe.
        other_warnings: those that the plan alone does not show, such as of the request's keys.
    """
    phases = phase_seconds(plan, preparation)
    rows = [*_summary_rows(plan), *_booking_rows(plan, sum(phases.values()))]
    rows += [("Warning", warning) for warning in (*warnings(plan), *other_warnings)]
    tables = [_phase_table(phases), _stage_table(plan), _memory_table(plan), _resource_table(plan), _rank_table(plan)]
    return "\n\n".join([_table(rows), *tables])


def as_json(
    plan: Plan, preparation: Preparation = NO_PREPARATION, other_warnings: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the layout and the estimates, for programs. The arguments are those of `details`."""
    return {
        "fits": plan.fits,
        **dataclasses.asdict(plan.layout),
        "student_gib": plan.student_bytes / GIB,
        "teacher_gib": plan.teacher_bytes / GIB,
        "hours": training_seconds(plan) / 3600,
        "total_hours": sum(phase_seconds(plan, preparation).values()) / 3600,
        "eval_replicas": plan.evaluation_replicas,
        "host_gib": plan.host_bytes / GIB,
        "disk_gib": plan.disk_bytes / GIB,
        "warnings": [*warnings(plan), *other_warnings],
    }


def warnings(plan: Plan) -> list[str]:
    """Return a message for each way in which the plan wastes hardware, does not fit, or may surprise the user."""
    spec = plan.spec
    layout = plan.layout
    found = runtimes.caveats(spec.student_config)
    if spec.native_length > (trained := rope.trained_length(spec.base_config)) and not plan.recipe.rope.native_length:
        found.append(f"The model was trained at {trained:,} tokens, less than it declares: set rope.native_length.")
    widest_window = max(window or spec.target_length for window in spec.windows)
    if widest_window < spec.target_length:
        found.append(
            f"The model's sliding window of {widest_window:,} tokens is kept, so attention reaches no further. "
            "To extend it, set sliding_window=remove and rope.native_length."
        )
    if layout.teachers and not plan.teacher_bytes:
        found.append("No stage needs a teacher, so the teacher ranks will idle: set parallel.teachers=0.")
    batch_sizes = [batch_plan.batch_spec.batch for batch_plan in plan.batch_plans]
    if uneven := [size for size in batch_sizes if size % layout.replicas]:
        found.append(f"A batch of {min(uneven)} does not divide among {layout.replicas} replicas, so some will idle.")
    if plan.hardware.device_type == "cuda" and plan.utilization < MIN_UTILIZATION:
        found.append(f"This recipe keeps {layout.size} GPUs only {plan.utilization:.0%} busy: {_idle_advice(plan)}.")
    if plan.crosses_nodes:
        found.append(f"A sequence group of {layout.sequence} spans nodes, so every layer waits for the network.")
    if warning := _evaluation_warning(plan):
        found.append(warning)
    if plan.host_bytes > plan.hardware.host_gib * GIB:
        found.append(
            f"Offloading or the export needs {format_bytes(plan.host_bytes)} of a node's memory, and it has less."
        )
    if not plan.training_fits:
        found.append(
            f"The estimated peak is above the {format_bytes(plan.budget)} budget: use more GPUs, or {REMEDIES}."
        )
    return found


def _evaluation_warning(plan: Plan) -> str | None:
    if not plan.recipe.eval.enabled or plan.evaluation_ranks == 1:
        return None
    needs = f"Evaluation needs {format_bytes(plan.evaluation_bytes)}"
    if not plan.evaluation_fits:
        return (
            f"{needs}, which a node's ranks cannot hold, so the job leaves it out. "
            "Use larger nodes, or set eval.enabled=false."
        )
    if not plan.evaluation_replicas:
        return (
            f"{needs}, more than one rank has, and a rank does not see its node's other GPUs, so the job leaves it "
            "out. Let every rank see them, or run `linearard eval`, which spreads the model over a machine's GPUs."
        )
    if plan.recipe.eval.every:
        return f"{needs}, more than one rank has, so eval.every measures nothing during training."
    return None


def _how_evaluated(plan: Plan) -> str:
    if not plan.recipe.eval.enabled:
        return "switched off"
    ranks = plan.evaluation_ranks
    if not ranks or not plan.evaluation_replicas:
        return "left out of the job"
    needed = format_bytes(plan.evaluation_bytes_per_rank(ranks))
    if ranks == 1:
        return f"in the job, with the whole model on each rank, in at least {needed}"
    copies = "1 copy" if plan.evaluation_replicas == 1 else f"{plan.evaluation_replicas} copies"
    return f"in the job, by {copies} of the model. A copy needs {ranks} ranks of a node, and at least {needed} on each"


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str] = ()) -> str:
    return tabulate(rows, headers, tablefmt="simple" if headers else "plain", disable_numparse=True)


def _idle_advice(plan: Plan) -> str:
    """Halve the job until its GPUs are busy, for as long as training fits."""
    advice = "raise each stage's batch"
    recipe = plan.recipe.model_copy(update={"parallel": Parallel()})
    size = plan.layout.size // 2
    while size:
        nodes = Hardware.planned(size, size, plan.node_ranks, plan.hardware.gib).nodes
        smaller = choose_plan(recipe, size, plan.hardware._replace(nodes=nodes), plan.spec)
        if not smaller.training_fits:
            break
        if smaller.utilization >= MIN_UTILIZATION:
            return f"{advice}, or use {size}, which it keeps {smaller.utilization:.0%} busy"
        size //= 2
    return advice


def _separate_teacher(plan: Plan) -> str:
    teacher = plan.spec.teacher
    text = f"{plan.recipe.teacher}: {teacher.parameters / 1e6:,.1f}M parameters, {teacher.native_length:,} native"
    return text if plan.spec.teacher_has_same_shape else f"{text}, of another shape, so only `logit` applies"


def _why_rejected(with_teachers: Plan, chosen: Plan) -> str:
    if with_teachers.teacher_bytes > with_teachers.budget:
        return f"on a rank of its own it would need {format_bytes(with_teachers.teacher_bytes)}"
    if not with_teachers.training_fits:
        return f"fewer students would need {format_bytes(with_teachers.student_bytes)} each"
    if with_teachers.crosses_nodes and not chosen.crosses_nodes:
        return "with ranks of its own, a sequence group would span nodes"
    if with_teachers.offloads and not chosen.offloads:
        return "fewer students would have to keep their layers' inputs in host memory"
    return f"with ranks of its own, training would take {with_teachers.seconds / chosen.seconds - 1:.0%} longer"


def _booking_rows(plan: Plan, seconds: float) -> list[tuple[str, str]]:
    peak = format_bytes(max(plan.student_bytes, plan.teacher_bytes))
    verdict = "yes" if plan.fits else "no"
    gpu_hours = seconds / 3600 * plan.layout.size
    return [
        ("Fits", f"{verdict}: training peaks at about {peak} a GPU, of a budget of {format_bytes(plan.budget)}"),
        ("Time", f"about {progress.duration(seconds)} from the command to the report, {gpu_hours:,.2f} H100-hours"),
    ]


def _phase_table(phases: dict[str, float]) -> str:
    return _table([(name, progress.duration(seconds)) for name, seconds in phases.items()], ["Phase", "Time on H100s"])


def _stage_table(plan: Plan) -> str:
    rows = []
    for index, (stage, batch_plans) in enumerate(zip(plan.recipe.stages, plan.stages, strict=True)):
        tokens = stage.steps * sum(batch_spec.batch * batch_spec.seq_len for batch_spec in stage.batch_specs)
        stage_cells = [str(index), f"{stage.steps:,}", f"{stage.lr:g}", f"{tokens:,}"]
        for batch_plan in batch_plans:
            rows.append([*stage_cells, _batch_shape(batch_plan), _loss(batch_plan), _grouping(batch_plan)])
            stage_cells = [""] * len(stage_cells)  # the batches of its `mix` follow
    return _table(rows, ["Stage", "Steps", "LR", "Tokens", "Batch × length", "Loss", "Grouped teacher"])


def _batch_shape(batch_plan: BatchPlan) -> str:
    return f"{batch_plan.batch_spec.batch} × {batch_plan.batch_spec.seq_len:,}"


def _loss(batch_plan: BatchPlan) -> str:
    batch_spec = batch_plan.batch_spec
    terms = " + ".join(f"{weight:g} {name}" for name, weight in batch_spec.loss.model_dump().items() if weight)
    notes = [aid for aid in ("skip", "drills") if getattr(batch_spec, aid)]
    return ", ".join([terms, *notes])


def _grouping(batch_plan: BatchPlan) -> str:
    grouping = batch_plan.grouping
    return f"near {grouping.near:,}, group {grouping.group}" if grouping else "-"


def _memory_table(plan: Plan) -> str:
    rows = []
    for index, batch_plans in enumerate(plan.stages):
        for batch_plan in batch_plans:
            sent = batch_plan.batch_spec.batch * batch_plan.message_bytes if plan.layout.teachers else 0
            rows.append(
                [
                    index,
                    _batch_shape(batch_plan),
                    batch_plan.micro_batch,
                    _recomputed_layers(batch_plan.recompute, plan.spec.layers),
                    format_bytes(sent) if sent else "-",
                    format_bytes(batch_plan.student_bytes),
                    format_bytes(batch_plan.teacher_bytes) if batch_plan.teacher_bytes else "-",
                ]
            )
    headers = ["Stage", "Batch × length", "Micro-batch", "Recomputed layers", "Bridge a step"]
    return _table(rows, [*headers, "Student peak", "Teacher peak"])


def _recomputed_layers(recompute: Recompute, layers: int) -> str:
    text = f"{recompute.layers} of {layers}"
    if recompute.keep_attention:
        text += ", except attention"
    if recompute.offload:
        text += ", inputs offloaded"
    return text


def _resource_table(plan: Plan) -> str:
    peaks = f"{format_bytes(plan.student_bytes)} a student"
    if plan.teacher_bytes:
        peaks += f", {format_bytes(plan.teacher_bytes)} a teacher"
    rows = [("GPU", f"estimated peak of {peaks}, of a budget of {format_bytes(plan.budget)}")]
    rows.append(("Eval", _how_evaluated(plan)))
    model = format_bytes(plan.spec.parameters * plan.memory.itemsize)
    rows.append(("Host", f"{format_bytes(plan.host_bytes)} a node"))
    rows.append(
        ("Disk", f"{format_bytes(plan.disk_bytes)} for the output, and {model} for each copy of the base model")
    )
    return _table(rows)


def _rank_table(plan: Plan) -> str:
    layout = plan.layout
    rows = []
    for rank in range(layout.students):
        shard = plan.shard(plan.batch_plans[0].batch_spec, rank)
        heads = [_head_range(span) for span in (shard.queries, shard.keys, shard.owned_keys)]
        rows.append([layout.name(rank), rank // layout.sequence, *heads])
    for rank in range(layout.students, layout.size):
        rows.append([layout.name(rank), "-", "all", "all", "-"])
    return _table(rows, ["Rank", "Replica", "Query heads", "KV heads", "KV heads in its loss"])


def _head_range(heads: slice) -> str:
    return "none" if heads.start >= heads.stop else f"{heads.start}-{heads.stop - 1}"
