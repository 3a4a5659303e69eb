"""Processes that run one job after another, which saves each job the start of its ranks."""

import contextlib
import gc
import logging
import os
import socket
import threading
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.distributed import TCPStore

from linearard_dist.parallel.launch import Launch
from linearard_dist.parallel.layout import choose_world_size
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs, warm


def _work(request, number, size, port):
    import deepspeed

    from linearard_dist.training.worker import run_worker

    deepspeed.utils.groups._WORLD_GROUP = None  # it keeps its copy of the last job's
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.freeze()  # or each job's collection walks through all the libraries
    store = TCPStore("127.0.0.1", port)
    run_worker(
        request, Launch(number, size, "host", torch.device("cpu"), store, threading.Event(), logging.error, None)
    )


@contextlib.contextmanager
def of(size):
    """Gives a function like `jobs.train`. A job that fails ends them all."""

    def train(recipe):
        request = jobs.as_request(recipe)
        ranks = choose_world_size(recipe.parallel, 1)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        # The last, a teacher otherwise, takes a job of one: DeepSpeed's counters must stay alike among the students.
        chosen = processes[:ranks] if ranks > 1 else processes[-1:]
        for work in [one.submit(_work, request, n, ranks, store.port) for n, one in enumerate(chosen)]:
            work.result()
        return RunFolder(recipe.output)

    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, warm.context())) for _ in range(size)]
        yield train
