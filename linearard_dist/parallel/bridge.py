"""Teachers' tensors on their way to students: one message per sequence and student.

The teacher posts a header to the store. The student checks it against its own sample, answers, and only then do both
start the transfer. So no NCCL kernel spins while a peer is busy, and every wait can time out with the peer's name.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linearard_dist.errors import JobError
from linearard_dist.parallel.peers import Peers


class Header(NamedTuple):
    sample: int
    checksum: int  # of the sample's tokens


class Sender:
    """Sends from a thread of its own, so that the teacher runs ahead by up to `ahead` sequences."""

    def __init__(self, peers: Peers, group: Any, ahead: int, on_error: Callable[[BaseException], None]) -> None:
        self._peers, self._group, self._on_error = peers, group, on_error
        self._queue: queue.Queue[tuple[int, dict[int, Tensor]] | None] = queue.Queue(ahead)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, header: Header, payloads: dict[int, Tensor]) -> None:
        """`payloads` are flat, by student."""
        if self._peers.launch.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        for student in payloads:
            self._peers.post(f"ready/{header.sample}/{student}", header)
        self._queue.put((header.sample, payloads))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        device = self._peers.launch.device
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.set_stream(torch.cuda.Stream())
            for sample, payloads in iter(self._queue.get, None):
                transfers = []
                for student, payload in payloads.items():
                    self._peers.wait(f"take/{sample}/{student}", student, "to take a sequence", consume=True)
                    if payload.numel():
                        transfers.append(self._group.send([payload], student, 0))
                    self._peers.withdraw(f"ready/{sample}/{student}")  # here it holds up no step
                for transfer in transfers:
                    transfer.wait()
                if device.type == "cuda":
                    torch.cuda.current_stream().synchronize()  # the payloads are freed next
        except Exception as error:
            self._on_error(error)


class _Stopwatch:
    """Adds up the time for which the device stood still inside `with` blocks, without synchronising it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def __enter__(self) -> None:
        self._marks.append(torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter())
        if self._on_gpu:
            self._marks[-1].record()

    def __exit__(self, *_: object) -> None:
        self.__enter__()

    def take_seconds(self) -> float:
        marks, self._marks = self._marks, []
        if self._on_gpu and marks:
            marks[-1].synchronize()
        spans = zip(marks[::2], marks[1::2], strict=True)
        return sum(start.elapsed_time(end) / 1000 if self._on_gpu else end - start for start, end in spans)


class Receiver:
    def __init__(self, peers: Peers, group: Any) -> None:
        self._peers, self._group = peers, group
        self.waiting = _Stopwatch(peers.launch.device)

    def request(self, wanted: Sequence[tuple[int, Header]], buffer: Tensor) -> Callable[[], None]:
        """Start receiving a row of `buffer` for each (teacher, header). The result waits until all have come."""
        peers, transfers, taken = self._peers, [], 0
        while taken < len(wanted):
            with self.waiting:
                ready = self._ready(wanted[taken:])
            # The answers go first: NCCL's first `recv` from a teacher blocks until that one sends.
            peers.post_all([f"take/{header.sample}/{peers.rank}" for _, header in ready])
            rows = zip(buffer[taken:], ready, strict=False)
            transfers += [self._group.recv([row], teacher, 0) for row, (teacher, _) in rows if row.numel()]
            taken += len(ready)

        def finish() -> None:
            with self.waiting:
                for transfer in transfers:
                    transfer.wait()

        return finish

    def _ready(self, wanted: Sequence[tuple[int, Header]]) -> Sequence[tuple[int, Header]]:
        """All of `wanted` if the teachers are that far ahead. Otherwise the first, when it comes: a teacher
        may have no room for the next until that is taken."""
        peers = self._peers
        keys = [f"ready/{header.sample}/{peers.rank}" for _, header in wanted]
        posted = peers.posted(keys) or [peers.wait(keys[0], wanted[0][0], "to send a sequence")]
        for (teacher, header), theirs in zip(wanted, posted, strict=False):
            if Header(*theirs) != header:
                raise JobError(
                    f"{peers.names[teacher]} and {peers.name} have different tokens for sample {header.sample}: "
                    "check that all nodes run one version and share the output"
                )
        return wanted[: len(posted)]
