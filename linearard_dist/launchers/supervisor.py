"""The parent process of a local job: it starts the ranks, serves their TCPStore, and watches them."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.distributed import Store, TCPStore

from linearard_dist import logs
from linearard_dist.errors import JobError, RankLostError
from linearard_dist.extend.request import Request
from linearard_dist.launchers import signals
from linearard_dist.launchers.libraries import loading_libraries
from linearard_dist.launchers.process import PipeHandler, receive
from linearard_dist.parallel.heartbeat import BEAT_SECONDS, beat_count, check_heartbeat
from linearard_dist.parallel.launch import NEVER, Launch, connect_timeout, device_for
from linearard_dist.parallel.layout import check_size, choose_world_size
from linearard_dist.parallel.peers import process_name
from linearard_dist.parallel.stall_timer import StallTimer

LOOPBACK = "127.0.0.1"
PRELOAD = [
    "linearard_dist.training.worker",
    "linearard_dist.training.loop",
    "peft",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # every engine imports it at its start, which takes two seconds
]
SHUTDOWN_GRACE_SECONDS = 4  # for the other ranks of a job that failed, one of which may have a last upload to make


def supervise(request: Request) -> None:
    """Run the job to its end. Call it in a process of its own: it changes the environment and the signal handlers.

    Raises:
        JobError: The job's first cause of failure.
    """
    context = multiprocessing.get_context("fork")  # so that no rank imports PyTorch again
    gpus = _count_gpus(context)
    size = choose_world_size(request.parallel, max(gpus, 1))
    check_size(size)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not gpus:
        _preload_libraries()
    listener = socket.create_server((LOOPBACK, 0), backlog=size)  # the store alone would listen on every interface
    port = listener.getsockname()[1]
    stop = signals.stop_on_signals()
    ranks = []
    pipes = []
    try:
        for index in range(size):
            read_end, write_end = context.Pipe(duplex=False)
            rank = context.Process(target=_run_rank, args=(request, index, size, port, write_end))
            with write_end, signals.blocked():
                rank.start()
            ranks.append(rank)
            pipes.append(read_end)
        store = TCPStore(LOOPBACK, port, is_master=True, timeout=NEVER, master_listen_fd=listener.detach())
        _watch(ranks, pipes, store, stop, request.parallel.timeout)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _count_gpus(context: BaseContext) -> int:
    """Count in a child. Counting may initialise CUDA, and then no process that is forked from this one could use it."""
    with signals.blocked(), ProcessPoolExecutor(1, context) as child:
        return child.submit(torch.cuda.device_count).result()


def _preload_libraries() -> None:
    """Import them once, for all the ranks that are forked afterwards. Not with GPUs: some of them initialise CUDA."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with loading_libraries():
        for module in PRELOAD:
            importlib.import_module(module)


def _watch(ranks: list[Any], pipes: list[Connection], store: Store, stop: threading.Event, timeout: float) -> None:
    """Relay the ranks' logs until all have ended, and raise the first cause of failure."""
    errors: list[JobError] = []
    heartbeat_timer = StallTimer()
    failure_timer = StallTimer()
    exit_codes: list[int | None] = [None] * len(ranks)
    while pipes or None in exit_codes:
        ready: Any = multiprocessing.connection.wait(pipes, BEAT_SECONDS)
        for pipe in ready:
            try:
                if error := receive(pipe):
                    errors.append(error)
            except (EOFError, OSError):
                pipes.remove(pipe)
        store.add("stop", int(stop.is_set()))
        exit_codes = [rank.exitcode for rank in ranks]  # read once a round, since a rank can end between two reads
        for index, code in enumerate(exit_codes):
            if code and code < 0:
                raise RankLostError(f"{process_name(store, index)} was killed by {signal.Signals(-code).name}")
        failed = any(exit_codes)
        seconds_unchanged = failure_timer.seconds(failed)
        if failed and seconds_unchanged > SHUTDOWN_GRACE_SECONDS:
            break
        if not failed and exit_codes[0] is None:  # the ranks watch each other, but a single rank has no neighbour
            check_heartbeat(heartbeat_timer, beat_count(store, 0), timeout, process_name(store, 0))
    failed_ranks = [index for index, code in enumerate(exit_codes) if code]
    if failed_ranks and errors:
        raise errors[0]
    if failed_ranks:
        raise RankLostError(f"{process_name(store, failed_ranks[0])} exited early")


def _run_rank(request: Request, index: int, size: int, port: int, pipe: Connection) -> None:
    stop = signals.stop_on_signals()
    to_parent = PipeHandler(pipe)
    logs.replace_handlers(to_parent)
    with loading_libraries():
        from linearard_dist.training.worker import run_worker

    store = TCPStore(LOOPBACK, port, timeout=connect_timeout(request.parallel.timeout))
    launch = Launch(
        process=index,
        size=size,
        host=socket.gethostname(),
        device=device_for(index),
        store=store,
        stop=stop,
        report=to_parent.enqueue,
        store_process=None,
    )
    run_worker(request, launch)
    os._exit(0)  # unloading PyTorch takes seconds, and streamed datasets can abort in it
