"""A student's end of the bridge, against a store in which the test plays the teacher."""

import dataclasses
import threading

import numpy as np
import pytest
import torch

from linearard_dist.data.samples import Sampler
from linearard_dist.data.tokens import Vocabulary
from linearard_dist.errors import JobError, RankLostError
from linearard_dist.parallel.bridge import Receiver, header
from linearard_dist.parallel.peers import Launch, Peers
from linearard_dist.planning.plan import Hardware, make_plan
from linearard_dist.planning.schedule import steps


@pytest.fixture
def student(assets, tmp_path):
    plan = make_plan(assets.recipe(tmp_path, "parallel.teachers=1"), 2, Hardware("cpu", 8, False))
    launch = Launch(0, 1, "here", torch.device("cpu"), torch.distributed.HashStore(), threading.Event(), print)
    peers = Peers(launch, timeout=60)
    peers.assign([0], [plan.layout.name(rank) for rank in range(2)])
    step = next(steps(plan))
    sample = Sampler(plan.recipe, np.arange(plan.recipe.tokens), Vocabulary(301), 128).sample(
        0, plan.parts[0].part, False
    )
    yield peers, step, sample, lambda: Receiver(plan, peers, None).request(step, step.batches[0], [sample])
    peers.leave()


def test_different_tokens_are_detected(student):
    peers, step, sample, request = student
    peers.post("ready/0/0", header(step, dataclasses.replace(sample, tokens=sample.tokens[::-1])))
    with pytest.raises(
        JobError, match=r"teacher 0 \(rank 1\) and student 0 \(rank 0\) have different tokens for sample 0"
    ):
        request()


def test_a_teacher_that_sends_nothing_is_named(student):
    peers, _, _, request = student
    peers.timeout = 1
    with pytest.raises(RankLostError, match=r"timed out .* waiting for teacher 0 \(rank 1\) to send"):
        request()
    peers.timeout = 60
