"""Processes that run one job after another, which saves each job the start of its ranks."""

import contextlib
import logging
import os
import socket
import threading
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.distributed import TCPStore

from linearard_dist.parallel.launch import Launch
from linearard_dist.parallel.layout import wanted_size
from linearard_dist.runs.folder import RunFolder
from tests.support import warm


def _work(recipe, number, size, port):
    from linearard_dist.training.worker import run_worker

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = TCPStore("127.0.0.1", port)
    run_worker(recipe, Launch(number, size, "host", torch.device("cpu"), store, threading.Event(), logging.error, None))


@contextlib.contextmanager
def of(size):
    """Gives a function like `jobs.train`. Each process keeps its rank, and a job that fails ends them all."""

    def train(recipe):
        ranks = wanted_size(recipe.parallel, 1)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        for work in [processes[number].submit(_work, recipe, number, ranks, store.port) for number in range(ranks)]:
            work.result()
        return RunFolder(recipe.output)

    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, warm.context())) for _ in range(size)]
        yield train
