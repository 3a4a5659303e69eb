"""Jobs on a machine that misbehaves. Each function is run by `process.call`, and the ranks that it forks inherit it."""

import os
import time
from pathlib import Path

import torch

from linearard_dist import storage
from linearard_dist.data import sources
from linearard_dist.launchers import supervisor
from linearard_dist.ops.documents import Documents
from linearard_dist.runs import checkpoint_writer
from linearard_dist.runs.folder import RunFolder
from linearard_dist.training.engine import Engine
from tests.support.jobs import as_request


def supervise(recipe):
    supervisor.supervise(as_request(recipe))


def with_a_slow_disk(recipe, seconds, file_bytes, journal):
    """Each file of a checkpoint or an export takes `seconds` to reach the disk. `journal` says who wrote which."""
    fsync = os.fsync

    def slowly(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        with journal.open("a+") as file:
            file.seek(0)
            if path.parent.name.endswith(".partial") and str(path) not in file.read():
                print(os.getpid(), path, file=file, flush=True)
                time.sleep(seconds)
        fsync(descriptor)

    os.fsync, checkpoint_writer.FILE_BYTES = slowly, file_bytes
    supervise(recipe)


def with_late_checkpoints(recipe, seconds):
    """Each checkpoint is still being written `seconds` after its step, which is many steps later."""
    write = RunFolder.write_checkpoint_file

    def late(run, path, content):
        time.sleep(seconds)
        write(run, path, content)

    RunFolder.write_checkpoint_file = late
    supervise(recipe)


def with_little_patience(recipe):
    storage.RETRY_DELAYS = (0, 0)
    supervise(recipe)


def with_few_packages(recipe):
    """The automatic recipe spends much of a tiny job on reading their source."""
    sources.PACKAGES = ("filelock",)
    torch.set_num_threads(1)  # on a busy machine, two make the teacher write slowly
    supervise(recipe)


def with_a_student_that_hangs(recipe, rank):
    step = Engine.step

    def hang(engine, lr):
        if torch.distributed.get_rank() == rank:
            time.sleep(3600)
        return step(engine, lr)

    Engine.step = hang
    supervise(recipe)


def with_gradients_averaged(recipe):
    """As DeepSpeed leaves them, and not summed over the students."""
    accumulate = Engine.accumulate

    def averaged(engine, compute, kind):
        accumulate(engine, lambda: compute() / torch.distributed.get_world_size(), kind)

    Engine.accumulate = averaged
    supervise(recipe)


def with_boundaries_ignored(recipe):
    Documents.from_starts = lambda *_: None
    supervise(recipe)
