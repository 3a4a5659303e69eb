"""The entry point of one rank that `deepspeed`, `torchrun` or `srun` has started (launch/train.py)."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from linearard_dist import logs
from linearard_dist.errors import InputError, JobError, first_line
from linearard_dist.extend.request import Request, load_request
from linearard_dist.imports import safe_path
from linearard_dist.launchers import command_line, environment, slurm
from linearard_dist.launchers.libraries import loading_libraries
from linearard_dist.launchers.signals import stop_on_signals

ERROR_DELAY_SECONDS = 3
POLL_SECONDS = 0.25
_DEEPSPEED_COMMANDS = {"deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"}


def _print_error(error: JobError) -> None:
    logs.write(sys.stderr, f"Error: {error}\n")


def _is_deepspeed(process: psutil.Process) -> bool:
    return any(Path(word).name in _DEEPSPEED_COMMANDS for word in process.cmdline()[:4])


def _deepspeed_parents() -> list[int]:
    """Return the ids of this process's `deepspeed` ancestors: the node's launcher, then the command itself."""
    pids: list[int] = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process().parent()
        while process and len(pids) < 2 and _is_deepspeed(process):
            pids.append(process.pid)
            process = process.parent()
    return pids


def _stop_when_orphaned(parents: list[int], stop: threading.Event) -> None:
    """On one node, SIGTERM ends `deepspeed` without reaching its ranks, which would keep training."""
    while parents and not stop.wait(POLL_SECONDS):
        if _deepspeed_parents() != parents:
            stop.set()


def _rendezvous(request: Request) -> tuple[Any, int, int]:
    """Connect to the other processes. Returns the job's store, this process's index and the world size."""
    if "RANK" not in os.environ:
        raise InputError("no launcher found: use `deepspeed`, `torchrun` or `srun`, or else `linearard train`")
    import torch.distributed as dist

    from linearard_dist.parallel.launch import connect_timeout

    address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    port_in_use = InputError(f"--master_port: another job or program listens on {address}: choose another port")
    try:
        store, process, size = next(dist.rendezvous("env://", timeout=connect_timeout(request.parallel.timeout)))
    except dist.DistError as error:
        if "EADDRINUSE" in str(error):
            raise port_in_use from None
        raise JobError(f"the rendezvous at {address} failed ({first_line(error)}): check --master_addr") from None
    # If another job has the port, this is that job's store, and any key written under its prefix would disturb it.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"linearard/{size}/{restart_count}", store)
    if store.add(f"joined/{process}", 1) > 1:
        raise port_in_use
    if process == 0:
        store.set("environment", json.dumps(environment.variables_to_forward(secrets=False)))
    environment.set_missing(json.loads(store.get("environment")))
    return store, process, size


def run_rank(recipe_name: str, overrides: list[str]) -> None:
    """Join the job that the environment describes, and run this process's rank to its end."""
    os.environ.update(slurm.torchrun_variables(os.environ))
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    parents = _deepspeed_parents()
    try:
        request = load_request(recipe_name, overrides)
        store, process, size = _rendezvous(request)
    except JobError as error:
        if local_rank != 0:
            time.sleep(ERROR_DELAY_SECONDS)  # local rank 0 prints the error, and the launcher then ends the others
        _print_error(error)
        sys.exit(error.exit_status)

    # Imported only now, because huggingface_hub reads the forwarded variables on import.
    with loading_libraries():
        from linearard_dist.parallel.launch import Launch, device_for
        from linearard_dist.training.worker import run_worker

    logs.replace_handlers(logs.Console())
    stop = stop_on_signals()
    threading.Thread(target=_stop_when_orphaned, args=(parents, stop), daemon=True).start()
    launcher_serves_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    host = socket.gethostname()
    if "LOCAL_RANK" not in os.environ:
        local_rank = store.add(f"arrived/{host}", 1) - 1
    launch = Launch(
        process=process,
        size=size,
        host=host,
        device=device_for(local_rank),
        store=store,
        stop=stop,
        report=_print_error,
        store_process=None if launcher_serves_store else 0,
    )
    run_worker(request, launch)


def _command(
    recipe: command_line.RecipeName,
    overrides: command_line.Overrides = None,
    local_rank: Annotated[int | None, typer.Option("--local_rank", "--local-rank", help="Set by the launcher.")] = None,
) -> None:
    """One rank of a job. Start it with deepspeed, torchrun or srun."""
    # `local_rank` is accepted because `deepspeed` passes it. The LOCAL_RANK variable has the same value.
    run_rank(recipe, overrides or [])


def main() -> None:
    sys.path[:] = safe_path()  # `deepspeed` puts the working folder there
    command_line.run(_command)
