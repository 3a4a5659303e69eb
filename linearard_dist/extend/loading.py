"""Loads the models that resolving needs: on one rank's device, or across several devices of its node.

Throughout, `devices` has the device of each rank whose memory is used, this rank's first.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from linearard_dist import progress
from linearard_dist.extend.sampling import ModelSampler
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


class Models:
    """The base model and the teacher on a set of devices. Each is loaded when it is first needed.

    Args:
        plan: names the models, and gives their dtype.
        devices: where they go.
        base: the base model, if it is in host memory already.
    """

    def __init__(self, plan: Plan, devices: Sequence[torch.device], base: Any = None) -> None:
        self.plan = plan
        self.devices = tuple(devices)
        self._base = None if base is None else _place(base, devices)
        self._separate_teacher = None

    def base(self) -> Any:
        """Return the base model. `weights_fit` must hold."""
        if self._base is None:
            self._base = _place(load_base(self.plan), self.devices)
        return self._base

    def separate_teacher(self) -> Any:
        """Return the separate teacher, or None if the base model is the teacher. `weights_fit` must hold."""
        if self._separate_teacher is None and self.plan.spec.separate_teacher:
            self._separate_teacher = _place(_load_teacher(self.plan), self.devices)
        return self._separate_teacher

    def teacher_sampler(self) -> ModelSampler:
        """Return a sampler of the teacher. What the devices cannot hold of that stays in host memory."""
        if not weights_fit(self.plan, self.devices):
            return ModelSampler(*_load_offloaded_teacher(self.plan, self.devices))
        model = self.separate_teacher() or self.base()
        loaded = [held for held in (self._base, self._separate_teacher) if held is not None]
        return ModelSampler(model, _free_bytes(self.plan, loaded, self.devices))


def load_sampler(plan: Plan, devices: Sequence[torch.device]) -> ModelSampler:
    """Return a sampler of the teacher, for a rank that only generates.

    On one device the weights do not pass through host memory as a whole, which a node's ranks would fill together.
    """
    if len(devices) > 1 or not weights_fit(plan, devices):
        return Models(plan, devices).teacher_sampler()
    model = _load_teacher(plan, device_map=devices[0])
    return ModelSampler(model, _free_bytes(plan, [model], devices))


def ranks_per_copy(plan: Plan, node_devices: Sequence[torch.device]) -> int | None:
    """Return the size of the groups that each generate text with a copy of the teacher.

    Args:
        plan: the job's.
        node_devices: that of each rank on rank 0's node.

    Returns:
        The fewest ranks that hold the weights, or else all of that node. None if ranks cannot form groups, because
        they do not see each other's devices.
    """
    if weights_fit(plan, node_devices[:1]):
        return 1
    if not plan.hardware.sees_node_devices:
        return None
    counts = range(2, len(node_devices))
    return next((count for count in counts if weights_fit(plan, node_devices[:count])), len(node_devices))


def weights_fit(plan: Plan, devices: Sequence[torch.device]) -> bool:
    """Return whether `devices` hold the base model and any separate teacher, with room for their batches."""
    return weight_bytes(plan, devices) <= MAX_WEIGHT_SHARE * _usable_bytes(plan, devices)


def weight_bytes(plan: Plan, devices: Sequence[torch.device]) -> float:
    """Return the size of what the fullest of `devices` holds of the base model and any separate teacher."""
    specs = [spec for spec in (plan.spec, plan.spec.separate_teacher) if spec]
    parameters = sum(spec.parameters * first_device_share(spec, len(set(devices))) for spec in specs)
    return parameters * plan.dtype.itemsize


def _free_bytes(plan: Plan, models: Sequence[Any], devices: Sequence[torch.device]) -> float:
    """Return what `models` leave of the budget on the fullest of `devices`, once they have been placed there."""
    taken = sum(model.get_memory_footprint() * largest_device_share(model) for model in models)
    return _usable_bytes(plan, devices) - taken


def load_base(plan: Plan) -> Any:
    """Return the base model, in host memory. Without a separate teacher, it is the teacher."""
    recipe = plan.recipe
    if recipe.teacher is None:
        return _load_teacher(plan)
    with progress.phase("Loading the model"):
        return hub.load_model(recipe.model, plan.spec.teacher_config, plan.dtype, recipe.trust_remote_code)


def _load_teacher(plan: Plan, **placement: Any) -> Any:
    """Return the teacher. It is in host memory, unless `placement` has other arguments for `from_pretrained`."""
    with progress.phase("Loading the teacher"):
        return teacher.load_teacher(plan.recipe, plan.spec, plan.dtype, **placement)


def _place(model: Any, devices: Sequence[torch.device]) -> Any:
    """Move a model from host memory to `devices`, and return it."""
    if len(devices) > 1:
        log.info("The layers are spread over the memory of %d ranks", len(devices))
    with progress.phase("Placing the weights", quiet=True):
        spread_layers(model, devices)
    return model


def _load_offloaded_teacher(plan: Plan, devices: Sequence[torch.device]) -> tuple[Any, float]:
    """Load the teacher alone, only to generate text. What `devices` cannot hold stays in host memory.

    Returns:
        The teacher, and the bytes that are free beside it on each device.
    """
    budget = _usable_bytes(plan, devices)
    max_weight_bytes = int(MAX_WEIGHT_SHARE * budget)
    max_memory: dict[int | str, int] = {device.index: max_weight_bytes for device in devices if device.type == "cuda"}
    max_memory["cpu"] = int(plan.hardware.host_gib * GIB)
    model = _load_teacher(plan, device_map="auto", max_memory=max_memory)
    return model, max(_free_bytes(plan, [model], devices), budget - max_weight_bytes)


def _usable_bytes(plan: Plan, devices: Sequence[torch.device]) -> float:
    """The budget on each device. A rank brings `memory.gib`, but no more than its device has."""
    return bytes_per_device(devices, min(plan.budget, plan.hardware.gib * USABLE_SHARE * GIB))
