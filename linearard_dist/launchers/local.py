"""`linearard train`: start every rank on this machine."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import JobError, RankLostError
from linearard_dist.launchers.common import device_for, stop_on_signals
from linearard_dist.parallel.layout import Layout, wanted_size
from linearard_dist.parallel.peers import Launch, store_timeout
from linearard_dist.planning.plan import Hardware, make_plan
from linearard_dist.runs.folder import RunFolder

LOOPBACK = "127.0.0.1"
PRELOAD = ["linearard_dist.training.worker", "linearard_dist.training.loop", "torch.utils.tensorboard", "peft"]


def train(recipe: Recipe) -> None:
    """Run the job to its end. Raises JobError with its first cause if it fails."""
    gpus = torch.cuda.device_count()
    size = wanted_size(recipe.parallel, max(gpus, 1))
    layout = make_plan(recipe, size, Hardware.of(device_for(0))).layout
    RunFolder(recipe.output).check_recipe(recipe)

    context = multiprocessing.get_context("spawn") if gpus else fork_server()  # CUDA does not survive a fork
    listener = socket.create_server((LOOPBACK, 0))  # the store alone would listen on every interface
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    failures = context.SimpleQueue()
    shared = (recipe, size, port, dict(os.environ), Path.cwd(), failures)
    ranks = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
    try:
        with _signals_handled_by(lambda *_: store.add("stop", 1)):
            for process in ranks:
                process.start()
            running = ranks
            while running and not any(process.exitcode for process in ranks):
                multiprocessing.connection.wait([process.sentinel for process in running])
                running = [process for process in running if process.exitcode is None]
        if any(process.exitcode for process in ranks):
            raise _first_cause(ranks, layout, failures)
    finally:
        for process in ranks:
            if process.is_alive():
                process.kill()
                process.join()


def _first_cause(ranks: list[Any], layout: Layout, failures: Any) -> JobError:
    ended = {rank: process.exitcode for rank, process in enumerate(ranks) if process.exitcode}
    for rank, status in ended.items():
        if status < 0:
            return RankLostError(f"{layout.name(rank)} was killed by {signal.Signals(-status).name}")
    for process in ranks:
        process.join(1 if failures.empty() else 0)  # the rank that found the cause may still be reporting it
    return RankLostError(f"{layout.name(min(ended))} exited early") if failures.empty() else failures.get()


def fork_server() -> Any:
    """Ranks forked from one server import the libraries once between them."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    multiprocessing.forkserver.set_forkserver_preload(PRELOAD)
    with _signals_handled_by(signal.SIG_IGN):  # inherited, so that it outlives a signal to the whole process group
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def _signals_handled_by(handler: Any) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _rank(
    rank: int, recipe: Recipe, size: int, port: int, environment: dict[str, str], cwd: Path, failures: Any
) -> None:
    stop = stop_on_signals()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment)
    os.chdir(cwd)
    from linearard_dist.training.worker import run_worker

    store = TCPStore(LOOPBACK, port, timeout=store_timeout(recipe))
    run_worker(recipe, Launch(rank, size, socket.gethostname(), device_for(rank), store, stop, failures.put, None))
