"""Checkpoints are written behind the training thread. Here, each student is a thread."""

import errno
import json
import math
import queue
import threading
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from linearard_dist import progress
from linearard_dist.errors import JobError
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning import resources
from linearard_dist.runs import checkpoint_writer, checkpoints
from linearard_dist.runs.checkpoint_writer import CheckpointWriter
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs

FILE_VALUES = 1 << 16


class HeldRun(RunFolder):
    """Its disk takes no file until `released` is set."""

    def __init__(self, path):
        super().__init__(path)
        self.released = threading.Event()
        manifest = {"format": 3, "fingerprints": {}, "earlier": [], "appended_to": [], "dtype": "float32"}
        self.manifest.write_text(json.dumps(manifest | {"export_dtype": None}))

    def write_checkpoint_file(self, path, content):
        with progress.phase("Held"):
            assert self.released.wait(60)
        super().write_checkpoint_file(path, content)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "FILE_BYTES", 4 * FILE_VALUES)
    monkeypatch.setattr(resources, "FILE_BYTES", 4 * FILE_VALUES)
    return HeldRun(tmp_path)


def weights_of(*shapes):
    return {f"w{index}": torch.randn(shape) for index, shape in enumerate(shapes)}


def writers_for(run, weights, students=1, fail=print):
    launch = {"size": students, "store": torch.distributed.HashStore()}
    size = sum(weight.nbytes for weight in weights.values())
    settings = {"students": students, "size": size, "on_saved": lambda: None, "fail": fail}
    peers = [Peers(types.SimpleNamespace(process=rank, **launch), 60) for rank in range(students)]
    return [CheckpointWriter(run, own, **settings) for own in peers]


def save(writer, step, weights):
    writer.save(step, step, lambda add: [add("weight", name, weight) for name, weight in weights.items()])


def assert_holds(run, step, weights):
    checkpoint = checkpoints.verified(run, run.checkpoint(step))
    found = {name: checkpoint.tensor("weight", name) for name in checkpoint.weight_names()}
    torch.testing.assert_close(found, weights, rtol=0, atol=0)


def test_training_goes_on_beside_the_write_and_changes_nothing_in_it(run):
    weights = weights_of((3, 5), (), (2, FILE_VALUES), (7,), (FILE_VALUES - 7,), (1,))
    expected = {name: weight.clone() for name, weight in weights.items()}
    writers = writers_for(run, weights, students=2)
    with progress.phase("Training") as training:
        for writer in writers:
            save(writer, 1, weights)
        jobs.wait_until(lambda: ("Held", 0) in progress.position(), seconds=60)
        assert progress.current() is training
    for weight in weights.values():
        weight += 1
    assert checkpoints.saved(run) == []

    run.released.set()
    writers[1].wait()
    assert_holds(run, 1, expected)
    assert len(list(run.checkpoint(1).glob("state-*"))) == 4


def test_the_next_checkpoint_is_copied_only_when_the_one_before_is_whole(run):
    weights = weights_of((9,))
    (writer,) = writers_for(run, weights)
    save(writer, 1, weights)
    seen = []
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(writer.save, 2, 2, lambda _: seen.extend(checkpoints.saved(run)))
        jobs.wait_until(lambda: second.done() or ("Writing a checkpoint", 0) in progress.position(), seconds=60)
        run.released.set()
    writer.wait()
    assert seen == [run.checkpoint(1)]


def test_a_large_state_takes_the_memory_of_a_few_files(run):
    buffers = resources.MAX_BUFFERS
    weights = weights_of(*[(FILE_VALUES,)] * 20)
    run.released.set()
    tracemalloc.start()
    try:
        (writer,) = writers_for(run, weights)
        save(writer, 1, weights)
        writer.close()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (left // (4 * FILE_VALUES), peak // (4 * FILE_VALUES)) == (0, buffers)
    assert_holds(run, 1, weights)


def test_a_full_disk_ends_the_job_without_waiting_for_the_training_thread(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(run, "write_checkpoint_file", refuse)
    weights = weights_of((9,))
    failures = queue.SimpleQueue()
    (writer,) = writers_for(run, weights, fail=failures.put)
    save(writer, 1, weights)
    assert str(failures.get(timeout=60)).startswith(f"cannot write {run.checkpoint(1)}: the disk is full")
    assert list(run.checkpoints.iterdir()) == []


def test_a_weight_that_is_not_finite_leaves_nothing_of_its_checkpoint(run):
    weights = weights_of((FILE_VALUES,), (FILE_VALUES,), (9,))
    weights["w2"][4] = math.inf
    run.released.set()
    failures = []
    (writer,) = writers_for(run, weights, fail=failures.append)
    with pytest.raises(JobError, match="step 1: the update made w2 non-finite"):
        save(writer, 1, weights)
    writer.close()
    assert (list(run.checkpoints.iterdir()), failures) == ([], [])
