"""Processes that differ are refused by name. Threads play them, around one store."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from linearard_dist.errors import InputError
from linearard_dist.parallel.groups import RankInfo, nccl_settings
from linearard_dist.parallel.launch import Launch
from linearard_dist.parallel.peers import Peers
from linearard_dist.training import consistency

HOSTS = ["alpha", "beta", "gamma"]


def rendezvous(recipes, devices=("cuda",) * 3):
    store, ranks = torch.distributed.HashStore(), [RankInfo(host, 0, host) for host in HOSTS]

    def check(process):
        launch = Launch(process, 3, HOSTS[process], torch.device(devices[process]), store, threading.Event(), print)
        threading.current_thread().name = HOSTS[process]
        consistency.check_consistency(recipes[process], Peers(launch, 60), ranks)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(3)))


def test_a_copy_of_the_model_may_lie_elsewhere(assets, tmp_path):
    copy = shutil.copytree(assets.model(), tmp_path / "copy")
    rendezvous([assets.request("run"), assets.request("run", model=copy), assets.request("run")])


def test_another_device_recipe_or_model_is_named(assets):
    usual = assets.request("run")
    with pytest.raises(InputError, match="process 0 on alpha differs in its kind of device: it has cpu, and process 1"):
        rendezvous([usual] * 3, ["cpu", "cuda", "cuda"])
    with pytest.raises(InputError, match="process 1 on beta differs in the recipe's seed: it has 1"):
        rendezvous([usual, assets.request("run", "seed=1"), usual])
    with pytest.raises(InputError, match="process 2 on gamma differs in the model's weights"):
        rendezvous([usual, usual, assets.request("run", model=other_weights(assets))])


def test_a_teacher_may_lie_elsewhere_but_not_differ(assets, tmp_path):
    usual = assets.request("run", teacher=assets.model())
    rendezvous([usual, assets.request("run", teacher=shutil.copytree(assets.model(), tmp_path / "copy")), usual])
    with pytest.raises(InputError, match="process 2 on gamma differs in the teacher's weights"):
        rendezvous([usual, usual, assets.request("run", teacher=other_weights(assets))])
    with pytest.raises(InputError, match="process 1 on beta differs in whether it has a separate teacher"):
        rendezvous([usual, assets.request("run"), usual])


def other_weights(assets):
    folder = shutil.copytree(assets.model(), assets.folder / "one-bit-off", dirs_exist_ok=True)
    content = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    return folder


def test_another_version_is_named(assets, monkeypatch):
    monkeypatch.setattr(
        consistency, "versions", lambda: {"torch": 2.11 if threading.current_thread().name == "beta" else 2.13}
    )
    with pytest.raises(InputError, match=r"on beta differs in the version of torch: it has 2\.11, and .* has 2\.13"):
        rendezvous([assets.request("run")] * 3)


def test_only_ranks_that_share_a_gpu_pose_as_other_hosts():
    ranks = [RankInfo("alpha", pid, f"gpu-{pid % 3}") for pid in range(4)]
    hosts = [nccl_settings(ranks, process).get("NCCL_HOSTID") for process in range(4)]
    assert hosts == ["linearard-0", None, None, "linearard-3"]
    assert nccl_settings(ranks[:3], 0) == {}
