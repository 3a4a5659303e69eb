"""Processes for the API's calls that have the libraries imported already. It saves each job ten seconds."""

import functools
import multiprocessing.forkserver
import os
from pathlib import Path

from linearard_dist.launchers import process, supervisor

COLD_START = process.start


@functools.cache
def context():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    multiprocessing.forkserver.set_forkserver_preload([*supervisor.PRELOAD, __name__])
    return multiprocessing.get_context("forkserver")


def _serve(connection, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    process.serve(connection)


def start(connection):
    child = context().Process(target=_serve, args=(connection, dict(os.environ), Path.cwd()))
    child.start()
    return child.pid
