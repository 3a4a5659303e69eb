"""Joining a job, and the process groups of its roles.

ZeRO-3 hangs on a subgroup of a larger world, so the students' default group holds only students. The bridge is a
stand-alone group over all ranks, built from the same store under another prefix.
"""

import os
from collections import Counter
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from linearard_dist.config.schema import Recipe
from linearard_dist.parallel.layout import Layout
from linearard_dist.parallel.peers import START_SECONDS, Peers
from linearard_dist.planning.plan import Hardware, Plan, make_plan


def join(recipe: Recipe, peers: Peers) -> tuple[Plan, list[dict[str, Any]]]:
    """Meet the others and take a rank. Gives the plan, the same on all of them, and who runs where."""
    launch, device = peers.launch, peers.launch.device
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    me = {
        "host": launch.host,
        "pid": os.getpid(),
        "device": str(torch.cuda.get_device_properties(device).uuid) if on_gpu else f"cpu of {launch.host}",
        "hardware": Hardware.of(device),
    }
    roster = peers.gather("hello", me, "to start", at_least=START_SECONDS)
    sharing = Counter(entry["device"] for entry in roster)
    kinds, _, bf16 = zip(*(entry["hardware"] for entry in roster), strict=True)
    least = min(entry["hardware"][1] / sharing[entry["device"]] for entry in roster)
    plan = make_plan(recipe, launch.size, Hardware(kinds[0], least, all(bf16)))

    ranks = plan.layout.place([entry["host"] for entry in roster])
    peers.assign(ranks, [plan.layout.name(rank) for rank in range(launch.size)])
    if on_gpu and max(sharing.values()) > 1:
        _allow_shared_gpu(peers.rank, one_host=len({entry["host"] for entry in roster}) == 1)
    neighbours = sum(entry["host"] == launch.host for entry in roster)
    torch.set_num_threads(max(min(len(psutil.Process().cpu_affinity()) // neighbours, torch.get_num_threads()), 1))
    placed = sorted(zip(ranks, roster, strict=True), key=lambda pair: pair[0])
    return plan, [{"rank": r, "name": peers.names[r], "host": e["host"], "pid": e["pid"]} for r, e in placed]


def _allow_shared_gpu(rank: int, one_host: bool) -> None:
    """NCCL refuses two ranks on one GPU unless it takes them for different hosts. Correct, but slow."""
    os.environ["NCCL_HOSTID"] = f"linearard-{rank}"
    if one_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _own_store(prefix: str, peers: Peers) -> dist.Store:
    # A connection of its own: a group's blocking waits must not hold up the heartbeat.
    return dist.PrefixStore(prefix, peers.launch.store.clone())  # type: ignore[attr-defined]


def _collective_timeout(peers: Peers) -> timedelta:
    # Longer than the peers' own waits, whose messages name the culprit.
    return timedelta(seconds=2 * peers.timeout + 10)


def start_students(layout: Layout, peers: Peers) -> Any:
    """Make the students the default world. Gives this student's sequence-parallel group, if there is one."""
    device = peers.launch.device
    os.environ.update(RANK=str(peers.rank), WORLD_SIZE=str(layout.students), LOCAL_RANK=str(device.index or 0))
    os.environ["DS_ACCELERATOR"] = device.type
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=_own_store("students", peers),
        rank=peers.rank,
        world_size=layout.students,
        timeout=_collective_timeout(peers),
    )
    if layout.sequence == 1:
        return None
    groups = [list(layout.group(replica)) for replica in range(layout.replicas)]
    return dist.new_subgroups_by_enumeration(groups, _collective_timeout(peers))[0]


def start_bridge(peers: Peers) -> Any:
    backend: Any = dist.ProcessGroupNCCL if peers.launch.device.type == "cuda" else dist.ProcessGroupGloo
    return backend(_own_store("bridge", peers), peers.rank, peers.launch.size, _collective_timeout(peers))
