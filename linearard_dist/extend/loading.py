"""Loads the models that resolving needs: on rank 0's device, or across the devices of its node.

Throughout, `devices` has the device of each rank whose memory is used, rank 0's first. They are idle until training.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from linearard_dist import progress
from linearard_dist.models import hub, teacher
from linearard_dist.models.device_map import largest_device_share
from linearard_dist.models.spread import first_device_share, spread_layers
from linearard_dist.parallel.device_groups import bytes_per_device
from linearard_dist.parallel.hardware import GIB
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.planner import USABLE_SHARE

# Of a rank's budget, and by default 60% of its device. The rest is for the batches that the teacher generates.
MAX_WEIGHT_SHARE = 0.6 / USABLE_SHARE

log = logging.getLogger(__name__)


def weights_fit(plan: Plan, devices: Sequence[torch.device]) -> bool:
    """Return whether `devices` hold the base model and any separate teacher, with room for their batches."""
    return weight_bytes(plan, devices) <= MAX_WEIGHT_SHARE * _usable_bytes(plan, devices)


def weight_bytes(plan: Plan, devices: Sequence[torch.device]) -> float:
    """Return the size of what the fullest of `devices` holds of the base model and any separate teacher."""
    specs = [spec for spec in (plan.spec, plan.spec.separate_teacher) if spec]
    parameters = sum(spec.parameters * first_device_share(spec, len(set(devices))) for spec in specs)
    return parameters * plan.dtype.itemsize


def free_bytes(plan: Plan, models: Sequence[Any], devices: Sequence[torch.device]) -> float:
    """Return what `models` leave of the budget on the fullest of `devices`, once they have been placed there."""
    taken = sum(model.get_memory_footprint() * largest_device_share(model) for model in models)
    return _usable_bytes(plan, devices) - taken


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


def place(model: Any, devices: Sequence[torch.device]) -> Any:
    """Move a model from host memory to `devices`, and return it."""
    if len(devices) > 1:
        log.info("The layers are spread over the memory of %d ranks", len(devices))
    with progress.phase("Placing the weights", quiet=True):
        spread_layers(model, devices)
    return model


def load_offloaded_teacher(plan: Plan, devices: Sequence[torch.device]) -> tuple[Any, float]:
    """Load the teacher alone, only to generate text. What `devices` cannot hold stays in host memory.

    Returns:
        The teacher, and the bytes that are free beside it on each device.
    """
    budget = _usable_bytes(plan, devices)
    max_weight_bytes = int(MAX_WEIGHT_SHARE * budget)
    max_memory: dict[int | str, int] = {device.index: max_weight_bytes for device in devices if device.type == "cuda"}
    max_memory["cpu"] = int(plan.hardware.host_gib * GIB)
    model = load_teacher(plan, device_map="auto", max_memory=max_memory)
    return model, max(free_bytes(plan, [model], devices), budget - max_weight_bytes)


def _usable_bytes(plan: Plan, devices: Sequence[torch.device]) -> float:
    """The budget on each device. A rank brings `memory.gib`, but no more than its device has."""
    return bytes_per_device(devices, min(plan.budget, plan.hardware.gib * USABLE_SHARE * GIB))
