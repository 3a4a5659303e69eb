"""The rendezvous of a job's processes, the assignment of ranks, and the process groups of students and teachers.

ZeRO-3 hangs on a subgroup of a larger world, so the students' default group holds only students. The bridge is a
stand-alone group over all ranks, built from the same store under another prefix.
"""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from linearard_dist.parallel.hardware import Hardware
from linearard_dist.parallel.launch import NEVER, START_SECONDS
from linearard_dist.parallel.layout import Layout
from linearard_dist.parallel.peers import Peers


class RankInfo(NamedTuple):
    """Where a process runs."""

    host: str
    pid: int
    device: str  # an id, which is the same for processes that share a device
    visible_gpus: Sequence[str] = ()  # the id of each GPU that it can use, by its own CUDA index

    def sees(self, other: "RankInfo") -> bool:
        """Return whether this process can use the device of another."""
        return other.device == self.device or other.device in self.visible_gpus


def rendezvous(peers: Peers) -> tuple[list[RankInfo], Hardware]:
    """Wait for all processes. Returns where each one runs, and the hardware that every one of them has at least."""
    host = peers.launch.host
    device = peers.launch.device
    visible_gpus = []
    if device.type == "cuda":
        torch.cuda.set_device(device)
        visible_gpus = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in range(torch.cuda.device_count())]
        device_id = visible_gpus[device.index]
    else:
        device_id = f"cpu of {host}"
    own = (RankInfo(host, os.getpid(), device_id, visible_gpus), Hardware.of(device))
    gathered = peers.all_gather("hello", own, "to start", min_timeout=START_SECONDS)
    processes = [(RankInfo(*info), Hardware(*hardware)) for info, hardware in gathered]
    return [info for info, _ in processes], common_hardware(processes)


def common_hardware(processes: list[tuple[RankInfo, Hardware]]) -> Hardware:
    """Return what every process can count on. Processes that share a device split its memory evenly."""
    ranks_per_device = Counter(info.device for info, _ in processes)
    ranks_per_host = Counter(info.host for info, _ in processes)
    _, first_hardware = processes[0]
    one_per_device = {info.device: info for info, _ in processes}.values()
    sees_node_devices = all(
        info.sees(other) for info, _ in processes for other in one_per_device if other.host == info.host
    )
    return Hardware(
        device_type=first_hardware.device_type,
        gib=min(hardware.gib / ranks_per_device[info.device] for info, hardware in processes),
        bf16=all(hardware.bf16 for _, hardware in processes),
        nodes=tuple(ranks_per_host.values()),
        host_gib=min(hardware.host_gib for _, hardware in processes),
        sees_node_devices=sees_node_devices,
    )


def assign_ranks(peers: Peers, layout: Layout, infos: list[RankInfo]) -> list[dict[str, Any]]:
    """Assign each process its rank, and set this one's NCCL variables and CPU threads.

    Returns:
        Each rank's number, name, host and process id, in order of rank, as job.json lists them.
    """
    ranks = layout.place([info.host for info in infos])
    peers.assign(ranks, [layout.name(rank) for rank in range(layout.size)])
    if peers.launch.device.type == "cuda":
        os.environ.update(nccl_settings(infos, peers.launch.process))
    torch.set_num_threads(cpu_threads(infos, peers.launch.host))
    by_rank = sorted(zip(ranks, infos, strict=True))
    return [{"rank": rank, "name": layout.name(rank), "host": info.host, "pid": info.pid} for rank, info in by_rank]


def cpu_threads(infos: Sequence[RankInfo], host: str, ranks: int = 1) -> int:
    """Return the threads of a process on `host` that works for so many of its ranks. It is never more than it has."""
    ranks_on_host = sum(info.host == host for info in infos)
    cores = len(psutil.Process().cpu_affinity()) * ranks // ranks_on_host
    return max(min(cores, torch.get_num_threads()), 1)


def nccl_settings(infos: list[RankInfo], process: int) -> dict[str, str]:
    """Return the environment variables that `process` needs if any ranks share a GPU.

    NCCL refuses two ranks on one GPU unless it believes that they are on different hosts. That is correct but slow, so
    a rank with a GPU to itself keeps its host id.
    """
    ranks_per_device = Counter(info.device for info in infos)
    any_gpu_shared = len(ranks_per_device) < len(infos)
    single_host = len({info.host for info in infos}) == 1
    settings = {}
    if any_gpu_shared and single_host:
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        settings = {name: value for name, value in loopback.items() if name not in os.environ}
    if ranks_per_device[infos[process].device] > 1:
        settings["NCCL_HOSTID"] = f"linearard-{process}"
    return settings


def _own_store(prefix: str, peers: Peers) -> dist.Store:
    # A connection of its own: a group's blocking waits must not delay the heartbeat.
    return dist.PrefixStore(prefix, peers.launch.store.clone())  # type: ignore[attr-defined]


def start_students(layout: Layout, peers: Peers) -> Any:
    """Make the students the default process group. Returns this student's sequence-parallel group, or None."""
    device = peers.launch.device
    os.environ.update(RANK=str(peers.rank), WORLD_SIZE=str(layout.students), LOCAL_RANK=str(device.index or 0))
    os.environ["DS_ACCELERATOR"] = device.type
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=_own_store("students", peers),
        rank=peers.rank,
        world_size=layout.students,
        timeout=NEVER,
    )
    if layout.sequence == 1:
        return None
    groups = [list(layout.group(replica)) for replica in range(layout.replicas)]
    own_group, _ = dist.new_subgroups_by_enumeration(groups, NEVER)
    return own_group


def start_bridge(peers: Peers) -> Any:
    """Return a process group over all ranks, for the transfers from teachers to students. Every rank calls it."""
    backend: Any = dist.ProcessGroupNCCL if peers.launch.device.type == "cuda" else dist.ProcessGroupGloo
    return backend(_own_store("bridge", peers), peers.rank, peers.launch.size, NEVER)
