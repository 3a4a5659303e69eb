"""Run a job on a Ray cluster: one Ray Train worker per rank, with restarts when one is lost.

The driver needs no GPU. It does the restarts itself, rather than through Ray Train's failure policy, so that it can
tell bad input from a lost rank and check before each start that the cluster is still large enough.
"""

import enum
import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Annotated, Any

import ray
import ray.train
import ray.train.backend
import ray.train.torch
import torch.distributed as dist
import typer

from linearard_dist import logs, progress
from linearard_dist.errors import InputError, JobError, RankLostError, StoppedError, first_line
from linearard_dist.extend.request import Request, load_request
from linearard_dist.extend.rerun import check_request
from linearard_dist.imports import safe_path
from linearard_dist.launchers import command_line, environment, ray_job
from linearard_dist.launchers.libraries import loading_libraries
from linearard_dist.launchers.mailbox import Mailbox
from linearard_dist.launchers.signals import stop_on_signals
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.parallel.launch import Launch, connect_timeout
from linearard_dist.parallel.layout import choose_world_size
from linearard_dist.runs.bucket import open_run
from linearard_dist.runs.folder import RunFolder, local_path
from linearard_dist.runs.status_file import LaunchStatus, launching
from linearard_dist.storage import is_bucket

POLL_SECONDS = 0.5
REPLACEMENT_SECONDS = 60  # the least time that a lost node is given to be replaced
_ENVIRONMENT = {
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # relative paths in the recipe mean the job's working directory
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process, whose notices the worker does not read
}

Resources = dict[str, float]  # amounts by Ray's names, such as "CPU" and "GPU"

log = logging.getLogger(__name__)


class Device(enum.StrEnum):
    AUTO = "auto"
    GPU = "gpu"
    CPU = "cpu"


class _NoProcessGroup(ray.train.torch.TorchConfig):
    """Ray Train's own process group would span both roles, and need gloo between hosts even for a job on GPUs."""

    class backend_cls(ray.train.backend.Backend):
        share_cuda_visible_devices = True  # NCCL must see a node's other GPUs to use NVLink


def _wait_for(mailbox: Any, key: str) -> Any:
    while (value := ray.get(mailbox.get.remote(key))) is None:
        time.sleep(POLL_SECONDS)
    return value


def _connect_store(mailbox: Any, process: int, address: str, timeout: timedelta) -> dist.TCPStore:
    """Process 0 serves the job's store on a free port, and the others connect to it."""
    if process != 0:
        store_address, port = _wait_for(mailbox, "store")
        return dist.TCPStore(store_address, port, timeout=timeout)
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach())
    mailbox.put.remote("store", (address, port))
    return store


def _worker(config: dict[str, Any]) -> None:
    """Ray Train's `train_loop_per_worker`."""
    sys.path[:] = safe_path()  # Ray puts the working folder there
    logs.replace_handlers(logs.Console())  # whatever Ray does with the root logger, this reaches the job's log
    if config["directory"].is_dir():  # a node that lacks it can still serve a recipe of absolute paths
        os.chdir(config["directory"])
    request = config["request"]
    mailbox = config["mailbox"]
    environment.set_missing(_wait_for(mailbox, "environment"))
    with loading_libraries():
        from linearard_dist.training.worker import run_worker

    context = ray.train.get_context()
    process = context.get_world_rank()
    address = ray.util.get_node_ip_address()
    stop = threading.Event()  # this is not the main thread, so the request comes from the driver and not by signal
    finished = threading.Event()

    def forward_stop_request() -> None:
        _wait_for(mailbox, "stop")
        stop.set()

    def report(error: JobError) -> None:
        ray.get(mailbox.put.remote("failure", error))

    def report_name(name: str) -> None:
        ray.get(mailbox.put.remote(f"name/{process}", name))

    def before_exit(error_type: type[JobError]) -> None:
        """A restart needs the worker to die. Otherwise `_worker` returns, which keeps Ray's tracebacks from the log."""
        if not error_type.retry:
            finished.set()
            threading.Event().wait()

    launch = Launch(
        process=process,
        size=context.get_world_size(),
        host=address,
        store=_connect_store(mailbox, process, address, connect_timeout(request.parallel.timeout)),
        device=ray.train.torch.get_device(),
        stop=stop,
        report=report,
        before_exit=before_exit,
        report_name=report_name,
        launcher_id=config["launcher_id"],
        ray_job=config["ray_job"],
    )

    def work() -> None:
        run_worker(request, launch)
        finished.set()

    threading.Thread(target=work, daemon=True).start()
    if process == 0:
        threading.Thread(target=forward_stop_request, daemon=True).start()
    finished.wait()


def _node_resources() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def worker_capacity(nodes: list[Resources], per_worker: Resources) -> int:
    """Return how many workers fit on these nodes. A GPU is of no use on a node with no CPU to go with it."""
    return sum(min(int(node.get(name, 0) // amount) for name, amount in per_worker.items()) for node in nodes)


def _capacity_beside_entrypoint(nodes: list[Resources], per_worker: Resources) -> int:
    """The GPUs that this job's own entrypoint holds will never be free."""
    return worker_capacity(nodes, per_worker) - (ray_job.reserved_gpus() if "GPU" in per_worker else 0)


def _wait_for_turn(size: int, per_worker: Resources, growth_seconds: float, stop: threading.Event) -> str | None:
    """Wait until `size` workers are free, for however long other jobs take, and return None.

    If the cluster would be too small even when idle, and stays so for `growth_seconds`, return what is missing.
    """
    deadline = time.monotonic() + growth_seconds
    each = " and ".join(f"{amount:g} {name}" for name, amount in per_worker.items())
    # An autoscaler sees a pending placement group, and unlike `request_resources` it replaces no other request.
    placement_group = ray.util.placement_group([per_worker] * size)
    try:
        with progress.phase(f"Waiting until the cluster has {size} × {each} free", quiet=True):
            while not placement_group.wait(POLL_SECONDS):
                if stop.is_set():
                    raise StoppedError("Stopped on request, while waiting for room on the cluster.")
                nodes = _node_resources()
                capacity = _capacity_beside_entrypoint(nodes, per_worker)
                if capacity >= size:
                    deadline = time.monotonic() + growth_seconds
                elif time.monotonic() > deadline:
                    return (
                        f"the job needs {size} workers with {each} each. The cluster's {len(nodes)} nodes have room "
                        f"for {capacity}. Add nodes, lower parallel.students or parallel.teachers, or give an "
                        "autoscaler time with --wait of launch/ray_job.py"
                    )
        return None
    finally:
        ray.util.remove_placement_group(placement_group)


class _OvertakenError(JobError):
    """Another job took the room between the end of the wait and the start of the workers."""


def _attempt(
    request: Request, size: int, per_worker: Resources, launcher_id: str, stop: threading.Event
) -> JobError | None:
    """Start the workers once, and wait for them. Returns the cause of failure, or None if the job is done."""
    driver_node = ray.get_runtime_context().get_node_id()
    on_driver_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(driver_node, soft=False)
    mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=on_driver_node).remote()
    # Not through a runtime_env, which the dashboard would show.
    mailbox.put.remote("environment", environment.variables_to_forward(secrets=True))
    with tempfile.TemporaryDirectory(prefix="linearard-") as scratch, ThreadPoolExecutor(1) as pool:
        trainer = ray.train.torch.TorchTrainer(
            _worker,
            train_loop_config={
                "request": request,
                "mailbox": mailbox,
                "launcher_id": launcher_id,
                "ray_job": ray_job.submission_id(),
                "directory": ray_job.directory_for_workers(),
            },
            torch_config=_NoProcessGroup(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=size, use_gpu="GPU" in per_worker, resources_per_worker=per_worker
            ),
            run_config=ray.train.RunConfig(
                storage_path=scratch,  # only Ray Train's controller writes there, and it runs on this node
                failure_config=ray.train.FailureConfig(
                    max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                ),
            ),
        )
        fit = pool.submit(trainer.fit)
        while wait([fit], POLL_SECONDS).not_done:
            if stop.is_set():
                mailbox.put.remote("stop", True)
    if reported := ray.get(mailbox.get.remote("failure")):
        return reported
    error = fit.exception()
    return None if error is None else _explain(error, mailbox)


def _explain(error: BaseException, mailbox: Any) -> JobError:
    """Name the first worker that Ray Train lost, when no rank has reported a cause."""
    if type(getattr(error, "controller_failure", None)).__name__ == "WorkerGroupStartupTimeoutError":  # a private class
        return _OvertakenError()
    for process, cause in getattr(error, "worker_failures", {}).items():
        name = ray.get(mailbox.get.remote(f"name/{process}")) or f"process {process}"
        if hasattr(cause, "health_check_failure"):
            return RankLostError(f"{name} died")
        return RankLostError(f"{name} failed: {first_line(cause)}")
    return RankLostError(first_line(error))


def _check(request: Request, run: RunFolder, size: int, on_gpu: bool) -> None:
    """Refuse bad input before waiting for any node. The workers choose the layout later, once they see their GPUs."""
    # Not at the top: a worker imports this module before it has the Hub's settings.
    from linearard_dist.extend.resolve import resolve_without_weights
    from linearard_dist.planning.planner import make_plan

    hardware = Hardware("cuda" if on_gpu else "cpu", float("inf"), on_gpu)
    make_plan(resolve_without_weights(request, run, ranks=size).recipe, size, hardware)


def _show_stop(stop: threading.Event, status: LaunchStatus) -> None:
    """`ray job stop` kills the job three seconds later, which may be before any rank has said that it stopped."""
    stop.wait()
    status.show_stopped()


def run(request: Request, device: Device = Device.AUTO, cpus: float = 1, wait_seconds: float = 0) -> None:
    """Run the job on the cluster that this process is on, with up to `parallel.restarts` restarts.

    Args:
        request: What to train.
        device: What each rank runs on. With `AUTO`, a GPU if the cluster has any.
        cpus: The CPUs to reserve for each rank.
        wait_seconds: How long to wait for a cluster that is too small to grow.

    Raises:
        JobError: The last attempt's cause of failure.
    """
    ray_job.check_output(request.output)
    if not is_bucket(request.output):
        request = request.model_copy(update={"output": str(local_path(request.output).absolute())})
    output = open_run(request.output)
    check_request(request, output)
    with launching(output, ray_job.submission_id()) as status:
        os.environ.update(_ENVIRONMENT)
        ray.init(address="auto", runtime_env={"env_vars": _ENVIRONMENT})
        stop = stop_on_signals()  # after `ray.init`, which sets a SIGTERM handler of its own
        threading.Thread(target=_show_stop, args=(stop, status), daemon=True).start()
        size, per_worker = _choose_workers(request, device, cpus)
        _check(request, output, size, on_gpu="GPU" in per_worker)
        _run_with_restarts(request, size, per_worker, wait_seconds, stop)


def _choose_workers(request: Request, device: Device, cpus: float) -> tuple[int, Resources]:
    """Return the number of workers, and what each reserves. By default, a job takes all of the cluster's GPUs."""
    nodes = _node_resources()
    has_gpus = worker_capacity(nodes, {"CPU": min(cpus, 1), "GPU": 1}) > 0
    on_gpu = device == Device.GPU or (device == Device.AUTO and has_gpus)
    per_worker = {"CPU": cpus}
    available = 1
    if on_gpu:
        per_worker["GPU"] = 1
        available = max(_capacity_beside_entrypoint(nodes, per_worker), 1)
    return choose_world_size(request.parallel, available), per_worker


def _run_with_restarts(
    request: Request, size: int, per_worker: Resources, wait_seconds: float, stop: threading.Event
) -> None:
    launcher_id = secrets.token_hex(8)
    last_failure: JobError | None = None
    restarts = 0
    while True:
        growth_seconds = max(wait_seconds, REPLACEMENT_SECONDS) if last_failure else wait_seconds
        shortage = _wait_for_turn(size, per_worker, growth_seconds, stop)
        if shortage and last_failure:
            raise JobError(f"{last_failure}, and now {shortage}")
        if shortage:
            raise InputError(f"parallel: {shortage}")

        failure = _attempt(request, size, per_worker, launcher_id, stop)
        if failure is None:
            return
        if isinstance(failure, _OvertakenError):
            log.info("Another job was quicker to take the room, so this one waits again")
            continue
        if not failure.retry or stop.is_set() or restarts == request.parallel.restarts:
            raise failure
        last_failure = failure
        restarts += 1
        log.info("%s\nRestart %d of %d", failure, restarts, request.parallel.restarts)


def _command(
    recipe: command_line.RecipeName,
    overrides: command_line.Overrides = None,
    device: Annotated[Device, typer.Option(help="With auto, GPUs if there are any.")] = Device.AUTO,
    cpus: Annotated[float, typer.Option(help="CPUs to reserve for each rank.")] = 1,
    wait_seconds: Annotated[float, typer.Option("--wait", help="Seconds to wait for the cluster to grow.")] = 60,
) -> None:
    """Run a job on the Ray cluster. Start it with `ray job submit`."""
    if not cpus > 0:
        raise typer.BadParameter("it must be above 0", param_hint="--cpus")
    logs.replace_handlers(logs.Console())
    try:
        run(load_request(recipe, overrides or []), device, cpus, wait_seconds)
    except JobError as error:
        log.error("%s", error)
        sys.exit(error.exit_status)


def main() -> None:
    command_line.run(_command)
