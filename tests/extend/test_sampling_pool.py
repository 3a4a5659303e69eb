"""The messages between rank 0 and the other ranks while they generate, with a thread for each and no real teacher."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from linearard_dist.extend import loading, sampling_pool
from linearard_dist.extend.sampling import Decoding, Prompt
from linearard_dist.parallel.groups import RankInfo
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.parallel.launch import Launch
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.planner import make_plan

INFOS = [RankInfo(host, 0, f"cpu of {host}") for host in "aaaabbc"]  # in pairs, they hold three copies
HARDWARE = Hardware("cpu", 8, False, nodes=(4, 2, 1))
DECODING = Decoding(min_tokens=1, max_tokens=3, temperature=0.5, stop_ids=[1], suppressed_ids=[2])


@pytest.fixture
def shares(monkeypatch):
    """For each teacher that is loaded, the number of prompts in each of its calls. It repeats a prompt and its seed."""
    shares = []

    def teacher_sampler(models):
        assert len(models.devices) == 2
        sizes = []
        shares.append(sizes)

        def sample(prompts, decoding):
            assert decoding == DECODING
            sizes.append(len(prompts))
            return [prompt.ids + prompt.seed for prompt in prompts]

        return SimpleNamespace(sample=sample)

    monkeypatch.setattr(loading.Models, "teacher_sampler", teacher_sampler)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)  # these ranks are one process
    monkeypatch.setattr(loading, "ranks_per_copy", lambda *_: 2)
    return shares


def run_job(on_rank_0):
    """Call it with the pool, and return once all other ranks have."""
    store = torch.distributed.HashStore()
    launches = [
        Launch(process, len(INFOS), info.host, torch.device("cpu"), store, threading.Event(), print)
        for process, info in enumerate(INFOS)
    ]
    lead, *others = (Peers(launch, timeout=30) for launch in launches)
    with ThreadPoolExecutor(len(others)) as threads:
        serving = [threads.submit(sampling_pool.serve, peers, INFOS, HARDWARE) for peers in others]
        pool = sampling_pool.JobSamplingPool(lead, INFOS)
        on_rank_0(pool)
        pool.close()
        for future in serving:
            future.result()


def test_the_groups_share_the_prompts_in_small_messages_and_free_their_devices(assets, shares, monkeypatch):
    released = []
    monkeypatch.setattr(sampling_pool, "release_memory", lambda: released.append(1))
    monkeypatch.setattr(sampling_pool, "MAX_MESSAGE_TOKENS", 16)  # four rows
    plan = make_plan(assets.recipe("run", "parallel={}"), len(INFOS), HARDWARE)
    prompts = [Prompt([row], [0, row]) for row in range(14)]

    def generate(pool):
        with pool.sampling(loading.Models(plan, pool.group_devices(plan))) as sample:
            assert sample(prompts, DECODING) == [[row, 0, row] for row in range(14)]
            assert sample([], DECODING) == []
        assert len(released) == 2

    run_job(generate)
    assert sorted(shares) == [[4, 0], [4, 1], [4, 1]]


def test_with_nothing_to_generate_every_rank_returns_and_none_loads_the_teacher(shares):
    run_job(lambda pool: None)
    assert shares == []
