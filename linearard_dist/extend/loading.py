"""Loads the models that resolving needs: on rank 0's device, or the teacher across the devices of its node."""

from collections.abc import Sequence
from typing import Any

import torch

from linearard_dist import progress
from linearard_dist.models import hub, teacher
from linearard_dist.models.device_map import largest_device_share
from linearard_dist.parallel.device_groups import bytes_per_device
from linearard_dist.parallel.hardware import GIB
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.planner import USABLE_SHARE

# Of a rank's budget, and by default 60% of its device. The rest is for the batches that the teacher generates.
MAX_WEIGHT_SHARE = 0.6 / USABLE_SHARE


def usable_bytes(plan: Plan) -> float:
    """Return what one rank may use: `memory.gib`, but no more than its device has."""
    return min(plan.budget, plan.hardware.gib * USABLE_SHARE * GIB)


def fits_one_device(plan: Plan) -> bool:
    """Return whether one rank holds the base model and any separate teacher, with room for their batches."""
    parameters = plan.spec.parameters
    if plan.spec.separate_teacher:
        parameters += plan.spec.separate_teacher.parameters
    return parameters * plan.dtype.itemsize <= MAX_WEIGHT_SHARE * usable_bytes(plan)


def load_base(plan: Plan) -> Any:
    """Return the base model, in host memory. Without a separate teacher, it is the teacher."""
    recipe = plan.recipe
    if recipe.teacher is None:
        return load_teacher(plan)
    with progress.phase("Loading the model"):
        return hub.load_model(recipe.model, plan.spec.teacher_config, plan.dtype, recipe.trust_remote_code)


def load_teacher(plan: Plan, **placement: Any) -> Any:
    """Return the teacher. It is in host memory, unless `placement` has other arguments for `from_pretrained`."""
    with progress.phase("Loading the teacher"):
        return teacher.load_teacher(plan.recipe, plan.spec, plan.dtype, **placement)


def load_spread_teacher(plan: Plan, devices: Sequence[torch.device]) -> tuple[Any, float]:
    """Spread the teacher over devices that are idle until training, and leave the rest in host memory.

    Args:
        plan: gives each rank's budget.
        devices: that of each rank whose memory is used.

    Returns:
        The teacher, and the bytes that are free beside it on each device.
    """
    budget = bytes_per_device(devices, usable_bytes(plan))
    max_weight_bytes = int(MAX_WEIGHT_SHARE * budget)
    max_memory: dict[int | str, int] = {device.index: max_weight_bytes for device in devices if device.type == "cuda"}
    max_memory["cpu"] = int(plan.hardware.host_gib * GIB)
    model = load_teacher(plan, device_map="auto", max_memory=max_memory)
    weight_bytes = model.get_memory_footprint() * largest_device_share(model)
    return model, budget - min(weight_bytes, max_weight_bytes)
