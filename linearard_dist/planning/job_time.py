"""Adds up the time of a whole job on H100s, from the command to the report. `duration.py` has the rates."""

import itertools
import math
from typing import NamedTuple

from linearard_dist.planning import duration, resources
from linearard_dist.planning.plan import BatchPlan, Plan


class Preparation(NamedTuple):
    """What a job does with the weights before it has its recipe. Only a new run with `stages: auto` does any of it."""

    teacher_copies: int = 0  # that share the generating of the synthetic text. 0 if none is generated
    calibrates: bool = False
    reloads: bool = False  # whether rank 0 loads the models again, to calibrate on more devices than it generated on


NO_PREPARATION = Preparation()


def phase_seconds(plan: Plan, preparation: Preparation = NO_PREPARATION) -> dict[str, float]:
    """Return the estimated seconds of each phase that the job has, by its name for the user."""
    recipe = plan.recipe
    spec = plan.spec
    itemsize = plan.dtype.itemsize
    load_model = duration.load_seconds(spec, itemsize)
    load_separate_teacher = duration.load_seconds(spec.teacher, itemsize) if spec.separate_teacher else 0
    load_both = load_model + load_separate_teacher

    phases: dict[str, float] = {"starting": duration.STARTUP_SECONDS}
    if teacher_copies := preparation.teacher_copies:
        generating = duration.generation_seconds(spec.teacher, recipe.tokens, teacher_copies)
        phases["generating text"] = load_both + generating
        if teacher_copies > 1 and not spec.separate_teacher:  # the others load theirs once rank 0 has its base model
            phases["generating text"] += load_model
    if preparation.calibrates:
        phases["calibrating"] = duration.calibration_seconds(spec, plan.batch_plans[0].flops)
        if preparation.reloads:
            phases["calibrating"] += load_both
    phases["reading data"] = recipe.tokens / duration.READ_TOKENS_PER_SECOND
    phases["loading and compiling"] = load_both + duration.TRAINING_STARTUP_SECONDS
    phases["training steps"] = training_seconds(plan)
    written_bytes = _checkpoints(plan) * resources.checkpoint_bytes(plan.memory) + spec.parameters * itemsize
    phases["checkpoints and export"] = load_model + written_bytes / duration.WRITE_BYTES_PER_SECOND
    if copies := plan.evaluation_replicas:
        lengths = [spec.native_length, spec.target_length]  # of the original, and of the trained model
        if recipe.eval.untrained:
            lengths.append(spec.target_length)
        phases["evaluating"] = sum(load_model + duration.evaluation_seconds(spec, length, copies) for length in lengths)
    return phases


def training_seconds(plan: Plan) -> float:
    """Return the time of the training steps. Unlike `Plan.seconds`, it counts what slows a small model down."""
    total = 0.0
    for stage, batch_plans in zip(plan.recipe.stages, plan.stages, strict=True):
        starts = [place for place, batch_plan in enumerate(batch_plans) if not batch_plan.joins_previous]
        for start, stop in itertools.pairwise([*starts, len(batch_plans)]):
            total += stage.steps * _batch_seconds(plan, batch_plans[start:stop])
    return total


def _batch_seconds(plan: Plan, batch_plans: list[BatchPlan]) -> float:
    """For one batch, or several that share a pass: the time of the GPUs or of the host, whichever is slower."""
    flops = [batch_plan.flops for batch_plan in batch_plans]
    compute = duration.step_seconds(flops, plan.layout, plan.spec.heads, plan.crosses_nodes)
    per_replica = math.ceil(batch_plans[0].batch_spec.batch / plan.layout.replicas)
    micro_batches = math.ceil(per_replica / batch_plans[0].micro_batch)
    return max(compute * duration.slowdown(plan.spec), duration.host_seconds(plan.spec, micro_batches))


def _checkpoints(plan: Plan) -> int:
    """How many are written: by the steps or by the minutes, whichever gives more, and one at the end."""
    settings = plan.recipe.checkpoint
    if not settings.every:
        return 1
    by_steps = (plan.recipe.steps - 1) // settings.every
    by_minutes = int(training_seconds(plan) / 60 / settings.minutes)
    return 1 + max(by_steps, by_minutes)
