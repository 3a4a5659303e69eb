"""A student's end of the bridge, against a store in which the test plays the teacher."""

import threading

import pytest
import torch

from linearard_dist.errors import JobError, RankLostError
from linearard_dist.parallel.bridge import Header, Receiver
from linearard_dist.parallel.launch import Launch
from linearard_dist.parallel.peers import Peers


@pytest.fixture
def peers():
    launch = Launch(0, 2, "here", torch.device("cpu"), torch.distributed.HashStore(), threading.Event(), print)
    peers = Peers(launch, timeout=0.1)
    peers.assign([0, 1], ["student 0", "teacher 0"])
    return peers


def request(peers):
    Receiver(peers, None).request([(1, Header(sample=7, checksum=123))], torch.empty(1, 0))


def test_different_tokens_are_detected(peers):
    peers.post("ready/7/0", Header(7, 123))
    request(peers)
    peers.post("ready/7/0", Header(7, 124))
    with pytest.raises(JobError, match="teacher 0 and student 0 have different tokens for sample 7"):
        request(peers)


def test_a_teacher_that_sends_nothing_is_named(peers):
    with pytest.raises(RankLostError, match=r"timed out .* waiting for teacher 0 to send"):
        request(peers)
