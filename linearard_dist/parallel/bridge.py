"""Teachers' tensors on their way to students: one message per sequence and student.

The teacher posts a header to the store. The student checks it against its own sample, answers, and only then do both
start the transfer. So no NCCL kernel spins while a peer is busy, and every wait can time out with the peer's name.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from linearard_dist.data.samples import Sample
from linearard_dist.errors import JobError
from linearard_dist.parallel.peers import Peers
from linearard_dist.parallel.shard import Tap
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.schedule import Batch, Step


def header(step: Step, sample: Sample) -> list[int]:
    return [step.number, sample.index, sample.checksum]


class _Parcel(NamedTuple):
    sample: int
    payloads: dict[int, Tensor]  # by student


class Sender:
    """Sends from a thread of its own, so that the teacher runs ahead by up to `parallel.queue` sequences."""

    def __init__(self, plan: Plan, peers: Peers, group: Any, on_error: Callable[[BaseException], None]) -> None:
        self._plan, self._peers, self._group, self._on_error = plan, peers, group, on_error
        self._queue: queue.Queue[_Parcel | None] = queue.Queue(plan.recipe.parallel.queue)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, step: Step, batch: Batch, sample: Sample, taps: Mapping[Tap, Tensor]) -> None:
        layout, device = self._plan.layout, self._peers.launch.device
        payloads = {}
        for student in layout.group((sample.index - batch.samples.start) % layout.replicas):
            shard = self._plan.shard(batch.plan.part, student)
            payloads[student] = torch.cat([shard.cut(tap, taps[tap]).flatten() for tap in batch.objective.teacher_taps])
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        for student in payloads:
            self._peers.post(f"ready/{sample.index}/{student}", header(step, sample))
        self._queue.put(_Parcel(sample.index, payloads))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        device = self._peers.launch.device
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
                torch.cuda.set_stream(torch.cuda.Stream())
            while parcel := self._queue.get():
                transfers = []
                for student, payload in parcel.payloads.items():
                    self._peers.wait(f"take/{parcel.sample}/{student}", student, "to take a sequence", consume=True)
                    if payload.numel():
                        transfers.append(self._group.send([payload], student, 0))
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
    def __init__(self, plan: Plan, peers: Peers, group: Any) -> None:
        self._plan, self._peers, self._group = plan, peers, group
        self.waiting = _Stopwatch(peers.launch.device)

    def request(self, step: Step, batch: Batch, samples: list[Sample]) -> Callable[[], dict[Tap, Tensor]]:
        """Start receiving a micro-batch's targets. Call the result, after the forward pass, to have them."""
        peers, spec = self._peers, self._plan.spec
        shard = self._plan.shard(batch.plan.part, peers.rank)
        shapes = {tap: shard.shape(tap, spec.width, spec.head_dim) for tap in batch.objective.teacher_taps}
        sizes = [math.prod(shape) for shape in shapes.values()]
        buffer = torch.empty(len(samples), sum(sizes), dtype=self._plan.dtype, device=peers.launch.device)
        transfers = []
        for row, sample in zip(buffer, samples, strict=True):
            teacher = self._plan.layout.teacher_of(batch.ticket(sample.index))
            with self.waiting:
                theirs = peers.wait(f"ready/{sample.index}/{peers.rank}", teacher, "to send a sequence", consume=True)
            if theirs != header(step, sample):
                raise JobError(
                    f"{peers.names[teacher]} and {peers.names[peers.rank]} have different tokens for sample "
                    f"{sample.index} of step {step.number}: check that all nodes run one version and share the output"
                )
            peers.post(f"take/{sample.index}/{peers.rank}")
            if row.numel():
                transfers.append(self._group.recv([row], teacher, 0))

        def collect() -> dict[Tap, Tensor]:
            with self.waiting:
                for transfer in transfers:
                    transfer.wait()
            parts = buffer.split(sizes, 1)
            return {tap: part.view(len(samples), *shapes[tap]) for tap, part in zip(shapes, parts, strict=True)}

        return collect
