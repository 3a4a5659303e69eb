"""Plans the probe of calibration, and estimates whether it fits one or more devices of a node."""

from collections.abc import Sequence

import torch

from linearard_dist.config.schema import Memory, Parallel
from linearard_dist.config.stages import Stage
from linearard_dist.extend import loading
from linearard_dist.extend.auto_recipe import ANCHOR_LOSS
from linearard_dist.extend.calibration.text import LONG_WINDOWS
from linearard_dist.extend.teacher_losses import with_losses_for_teacher
from linearard_dist.models.spread import layer_share
from linearard_dist.parallel.device_groups import bytes_per_device
from linearard_dist.parallel.hardware import GIB
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.planner import choose_plan


def plan_for_probe(plan: Plan, devices: Sequence[torch.device]) -> Plan:
    """Return the plan of one process that trains on one short sequence at a time.

    Args:
        plan: the job's.
        devices: that of each rank whose memory the probe uses.
    """
    stage = Stage.model_validate({"seq_len": plan.recipe.stages[0].seq_len, "steps": 1, "lr": 1, "loss": ANCHOR_LOSS})
    memory = Memory(gib=bytes_per_device(devices, plan.budget) / GIB)
    keys = {"stages": (stage,), "parallel": Parallel(), "memory": memory, "deepspeed": None}
    if len(set(devices)) > 1:
        keys["memory"] = Memory(gib=memory.gib, recompute=plan.spec.layers)  # so that all layers cost the same
        keys["attention"] = "sdpa"  # flash-attn is untested on several devices of one process
    recipe = with_losses_for_teacher(plan.recipe.model_copy(update=keys), plan.spec)
    return choose_plan(recipe, 1, plan.hardware._replace(nodes=()), plan.spec)


def probe_fits(plan: Plan, devices: Sequence[torch.device]) -> bool:
    """Return whether the probe stays within the budget. The arguments are those of `plan_for_probe`."""
    return loading.weights_fit(plan, devices) and probe_bytes(plan, devices) <= bytes_per_device(devices, plan.budget)


def probe_bytes(plan: Plan, devices: Sequence[torch.device]) -> float:
    """Return the probe's estimated peak on the fullest device. The arguments are those of `plan_for_probe`."""
    spec = plan.spec
    probe = plan_for_probe(plan, devices)
    zero_bucket = probe.memory.zero["zero_optimization"]["reduce_bucket_size"] * plan.dtype.itemsize
    on_one_device = probe.student_bytes - zero_bucket  # the probe runs without ZeRO-3
    count = len(set(devices))
    if count == 1:
        return on_one_device

    # The optimizer's state and the saved activations lie with their layers. One layer's working memory is not divided.
    beside_weights = on_one_device - loading.weight_bytes(plan, devices[:1])
    long_window = min(spec.target_length, LONG_WINDOWS * plan.recipe.stages[0].seq_len)
    working = probe.memory.working_set(spec, long_window, 1)
    return loading.weight_bytes(plan, devices) + beside_weights * layer_share(spec, count) + working
