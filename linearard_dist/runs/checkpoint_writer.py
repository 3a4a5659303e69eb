"""Writes checkpoints in a background thread, from a copy in host memory, while training goes on.

The training thread only copies tensors into buffers, each of which holds one file. A student has a few of them, and
uses them again and again, because the first touch of new memory is slower than the copy. If they do not hold its part
of a checkpoint, it waits for files to be written.
"""

import contextlib
import hashlib
import json
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from linearard_dist import progress
from linearard_dist.errors import JobError
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.resources import FILE_BYTES, checkpoint_buffers
from linearard_dist.runs import atomic, checkpoints
from linearard_dist.runs.checkpoints import AddTensor
from linearard_dist.runs.folder import RunFolder

ITEM_BYTES = 4  # every tensor is fp32

Fail = Callable[[BaseException], object]  # ends the job with this error, from any thread


@dataclass
class _File:
    """A safetensors file in host memory. The library's own writers hold the GIL, or hide the cause of an error."""

    name: str
    buffer: np.ndarray  # on loan until the file is written
    values: np.ndarray  # the buffer, unless the file's only tensor is too large for it
    count: int = 0  # of the values that are in use
    header: dict[str, Any] = field(default_factory=dict)

    def add(self, key: str, tensor: Tensor) -> None:
        start = self.count
        self.count += tensor.numel()
        torch.from_numpy(self.values[start : self.count]).view(tensor.shape).copy_(tensor.detach())
        offsets = [ITEM_BYTES * start, ITEM_BYTES * self.count]
        self.header[key] = {"dtype": "F32", "shape": list(tensor.shape), "data_offsets": offsets}

    def content(self) -> list[memoryview]:
        header = json.dumps(self.header).encode()
        header += b" " * (-len(header) % 8)  # aligns the values
        return [memoryview(len(header).to_bytes(8, "little") + header), self.values[: self.count].data.cast("B")]


class CheckpointWriter:
    """One student's part in writing checkpoints, one at a time. Each appears whole and finite, or not at all.

    Args:
        run: where to write.
        peers: the job's ranks, of which the first `students` make a writer, and make the same calls to it.
        students: how many ranks write.
        size: about how many bytes a checkpoint has.
        on_saved: called in the background once a checkpoint is whole, and before `wait` returns.
        fail: called in the background if writing fails.
    """

    def __init__(
        self,
        run: RunFolder,
        peers: Peers,
        *,
        students: int,
        size: int,
        on_saved: Callable[[], None],
        fail: Fail,
    ) -> None:
        self._run = run
        self._peers = peers
        self._students = students
        self._size = size
        self._on_saved = on_saved
        self._fail = fail
        self._file_values = math.ceil(min(size, FILE_BYTES) / ITEM_BYTES)
        self._free_buffers: SimpleQueue[np.ndarray] = SimpleQueue()
        self._thread = self._start(lambda: self._allocate(checkpoint_buffers(size, students)))

    def save(self, step: int, steps_in_stage: int, gather_state: Callable[[AddTensor], None]) -> None:
        """Wait for the checkpoint before, copy the state, and begin to write it.

        Args:
            step: the last step that is done.
            steps_in_stage: how many of those belong to the current stage.
            gather_state: calls its argument with every tensor, in the same order on every student.
        """
        self.wait()
        files: SimpleQueue[_File | CancelledError | None] = SimpleQueue()
        self._thread = self._start(lambda: self._write(step, steps_in_stage, _until_end(files)))
        splitter = _RoundRobin(self._peers.rank, self._students, self._file_values, self._free_buffers.get, files.put)

        def add(kind: str, name: str, tensor: Tensor) -> None:
            if self._peers.rank == 0 and kind == "weight" and not tensor.isfinite().all():
                raise JobError(
                    f"step {step}: the update made {name} non-finite. Earlier checkpoints are intact. "
                    "In a new output, try a lower lr"
                )
            splitter.add(f"{kind}/{name}", tensor)
            phase.advance(tensor.nbytes / 2**20)

        try:
            with progress.phase("Copying a checkpoint", self._size / 2**20, "MiB", quiet=True) as phase:
                gather_state(add)
        except BaseException:
            files.put(CancelledError())
            raise
        splitter.end_file()
        files.put(None)

    def wait(self) -> None:
        """Return once the latest checkpoint is whole, with the files of all students."""
        with progress.phase("Writing a checkpoint", quiet=True):
            self._thread.join()

    def close(self) -> None:
        """Wait, and free the buffers."""
        self.wait()
        self._free_buffers = SimpleQueue()

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            progress.mark_background_thread()
            try:
                with contextlib.suppress(CancelledError):
                    work()
            except Exception as error:
                self._fail(error)  # not left to the training thread, which may be waiting for another rank

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _allocate(self, buffers: int) -> None:
        for _ in range(buffers):
            self._free_buffers.put(np.ones(self._file_values, np.float32))  # ones, so that every page is touched

    def _write(self, step: int, steps_in_stage: int, files: Iterator[_File]) -> None:
        peers = self._peers
        path = self._run.checkpoint(step)
        is_lead = peers.rank == 0
        with _staging(self._run, path) if is_lead else atomic.writing(path):
            peers.broadcast(f"staging/{step}", None, "to begin a checkpoint")
            own = {file.name: self._write_file(path, file) for file in files}
            shares = peers.all_gather(f"files/{step}", own, "to write its part of a checkpoint", among=self._students)
            if is_lead:
                hashes = {name: value for share in shares for name, value in share.items()}
                manifest = checkpoints.make_manifest(self._run, step, steps_in_stage, hashes)
                (atomic.temporary_path(path) / "manifest.json").write_text(json.dumps(manifest, indent=1))
        self._on_saved()
        peers.broadcast(f"saved/{step}", None, "to write a checkpoint")

    def _write_file(self, checkpoint: Path, file: _File) -> str:
        """Write the file, free its buffer, and return its hash."""
        content = file.content()
        with ThreadPoolExecutor(1) as pool:
            hashing = pool.submit(_sha256, content)
            self._run.write_checkpoint_file(checkpoint / file.name, content)
        self._free_buffers.put(file.buffer)
        return hashing.result()


class _RoundRobin:
    """Splits the tensors into files. Every student is handed every tensor, and keeps those of each n-th file."""

    def __init__(
        self,
        student: int,
        students: int,
        file_values: int,
        take_buffer: Callable[[], np.ndarray],
        submit: Callable[[_File], None],
    ) -> None:
        self._student = student
        self._students = students
        self._file_values = file_values
        self._take_buffer = take_buffer
        self._submit = submit
        self._number = 0
        self._count = 0
        self._file: _File | None = None

    def add(self, key: str, tensor: Tensor) -> None:
        if self._count and self._count + tensor.numel() > self._file_values:
            self.end_file()
        self._count += tensor.numel()
        if self._number % self._students != self._student:
            return
        if self._file is None:
            buffer = self._take_buffer()
            values = buffer if tensor.numel() <= len(buffer) else np.empty(tensor.numel(), np.float32)
            self._file = _File(f"state-{self._number:05d}.safetensors", buffer, values)
        self._file.add(key, tensor)

    def end_file(self) -> None:
        if self._file:
            self._submit(self._file)
        self._number += 1
        self._count = 0
        self._file = None


def _until_end(files: SimpleQueue[_File | CancelledError | None]) -> Iterator[_File]:
    while file := files.get():
        if isinstance(file, CancelledError):
            raise file
        yield file


@contextlib.contextmanager
def _staging(run: RunFolder, path: Path) -> Iterator[None]:
    """Rank 0 makes the hidden folder that the students write to, and gives it its name at the end."""
    with run.syncing(), atomic.writing(path):  # also uploads the log, so that no checkpoint is ahead of it
        for leftover in run.checkpoints.glob(".*.partial"):
            atomic.remove(leftover)
    with run.syncing(), atomic.replacing(path) as staging:
        staging.mkdir()
        yield


def _sha256(content: list[memoryview]) -> str:
    checksum = hashlib.sha256()
    for part in content:
        checksum.update(part)
    return checksum.hexdigest()
