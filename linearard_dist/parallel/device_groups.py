"""Groups the ranks of a node to hold one copy of a model that is too large for one of them.

A group's first rank loads the model across the devices of all its ranks. The others allocate nothing meanwhile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from linearard_dist.parallel.groups import RankInfo


class DeviceGroup(NamedTuple):
    """One process's part in running a model."""

    replica: int | None  # which copy of the model it runs. None if it only lends its memory
    replicas: int  # the copies in the whole job
    devices: tuple[torch.device, ...]  # that of each rank in the group. Empty if it runs no copy


def device_group(infos: Sequence[RankInfo], process: int, min_ranks: int) -> DeviceGroup:
    """Return one process's part in the groups of `group_members`.

    Args:
        infos: of every process of the job.
        process: this one's index among them.
        min_ranks: how many ranks one copy of the model needs.
    """
    groups = group_members(infos, min_ranks)
    for replica, group in enumerate(groups):
        if group[0] == process:
            return DeviceGroup(replica, len(groups), _as_seen_by(infos[process], [infos[index] for index in group]))
    return DeviceGroup(None, len(groups), ())


def group_members(infos: Sequence[RankInfo], min_ranks: int) -> list[list[int]]:
    """Divide each node into as many groups of at least `min_ranks` as it has room for. Returns their processes."""
    groups: list[list[int]] = []
    for host in dict.fromkeys(info.host for info in infos):
        on_host = [index for index, info in enumerate(infos) if info.host == host]
        if count := len(on_host) // min_ranks:
            groups += [group.tolist() for group in np.array_split(on_host, count)]
    return groups


def node_devices(infos: Sequence[RankInfo], process: int) -> tuple[torch.device, ...]:
    """Return the device of each rank on the node of `process`, its own among them, except those that it cannot see."""
    own = infos[process]
    return _as_seen_by(own, [info for info in infos if info.host == own.host and own.sees(info)])


def bytes_per_device(devices: Sequence[torch.device], rank_bytes: float) -> float:
    """Return the budget on each of a group's devices. Ranks that share one, as all do on a CPU, add theirs up."""
    return rank_bytes * len(devices) / len(set(devices))


def _as_seen_by(own: RankInfo, members: Sequence[RankInfo]) -> tuple[torch.device, ...]:
    """Processes may number the same GPUs differently."""
    if not own.visible_gpus:
        return (torch.device("cpu"),) * len(members)
    return tuple(torch.device("cuda", own.visible_gpus.index(member.device)) for member in members)
