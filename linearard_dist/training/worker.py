"""One process of a job, from the rendezvous to the final report. Every launcher calls `run_worker`."""

import contextlib
import gc
import logging
import re
from typing import Any, NoReturn

import torch

from linearard_dist import logs, progress
from linearard_dist.config.reader import load_recipe
from linearard_dist.config.schema import Recipe
from linearard_dist.data.samples import Sampler
from linearard_dist.errors import JobError, RankLostError, first_line
from linearard_dist.extend import sampling_pool
from linearard_dist.extend.describe import describe_choices, unused_keys
from linearard_dist.extend.request import Request
from linearard_dist.extend.resolve import resolve
from linearard_dist.models.spec import read_spec
from linearard_dist.ops.attention import choose_backend
from linearard_dist.parallel import groups
from linearard_dist.parallel.bridge import Receiver, Sender
from linearard_dist.parallel.hardware import Hardware, release_memory
from linearard_dist.parallel.heartbeat import Heartbeat
from linearard_dist.parallel.launch import Launch
from linearard_dist.parallel.peers import Peers
from linearard_dist.parallel.shutdown import Failure, Stop
from linearard_dist.planning import describe
from linearard_dist.planning.memory import REMEDIES
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.planner import choose_plan
from linearard_dist.runs import atomic, checkpoints, result
from linearard_dist.runs.base_model import check_base, check_teacher
from linearard_dist.runs.bucket import open_for_job
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.status_file import LaunchStatus, StatusWriter
from linearard_dist.runs.token_cache import load_sampler
from linearard_dist.training import startup, teacher
from linearard_dist.training.consistency import check_consistency
from linearard_dist.training.guard import Guard, check_not_worse
from linearard_dist.training.job_evaluation import JobEvaluation
from linearard_dist.training.recorder import recording

log = logging.getLogger(__name__)


def run_worker(request: Request, launch: Launch) -> None:
    """Do this process's part of the job, and return when the job is done.

    If any rank fails, every process exits. The one where the failure began calls `launch.report` first.
    """
    worker = _Worker(request, launch)
    try:
        with contextlib.ExitStack() as held:
            try:
                run = worker.work(held)
            except Exception as error:
                worker.fail(error)  # while the folder is still held
        worker.leave()
        run.discard_mirror()
    except Exception as error:
        worker.fail(error)


class _Worker:
    def __init__(self, request: Request, launch: Launch) -> None:
        self._request = request
        self._device = launch.device
        self._peers = Peers(launch, request.parallel.timeout)
        self._failure = Failure(launch)
        self._stop = Stop(launch)
        self._heartbeat = Heartbeat(self._peers, self._failure, lambda: self._stop.poll(self._is_lead))
        self._status: StatusWriter | None = None

    @property
    def _is_lead(self) -> bool:
        return self._peers.rank == 0

    def work(self, held: contextlib.ExitStack) -> RunFolder:
        peers = self._peers
        run = open_for_job(self._request.output)
        self._failure.callbacks.append(lambda _: run.release())
        launch_status = self._begin_launch_status(run)
        infos, hardware = groups.rendezvous(peers)
        check_consistency(self._request, peers, infos)
        run_log = logs.RunLog()
        held.enter_context(logs.add_handler(run_log))  # only rank 0 opens it, and which rank this is may yet change
        recipe = self._resolve(run, hardware, infos)
        plan = choose_plan(recipe, len(infos), hardware, read_spec(recipe))
        ranks = groups.assign_ranks(peers, plan.layout, infos)
        choose_backend(recipe.attention, self._device, plan.dtype)  # refuses `flash` early if it cannot run

        start = None
        if self._is_lead:
            start = self._open_run(plan, run, ranks, run_log, held)
        else:
            logs.PACKAGE.setLevel(logging.WARNING)
        start = startup.agree_on(start, peers, run)
        if launch_status:
            launch_status.end(None)

        evaluation = JobEvaluation(plan, peers, run, infos)
        evaluation.before()
        guard = Guard(plan, start.step, run, peers, enabled=self._request.has_auto_stages)
        if start.step < recipe.steps:
            self._train_or_teach(guard, run, evaluation)
        if self._is_lead and not start.exported:
            result.write_result(run, guard.plan.recipe)
        peers.broadcast("exported", None, "to export the model")
        evaluation.after()
        peers.all_gather("finished", None, "to finish")
        if self._status:
            check_base(run, recipe.model)
            check_teacher(run, recipe)
            if self._request.has_auto_stages:
                check_not_worse(run)
            with run.syncing():
                self._status.end(None)
                log.info("The model is in %s", run.address(run.model))
        return run

    def _begin_launch_status(self, run: RunFolder) -> LaunchStatus | None:
        """The process that resolves the recipe says what the job is doing, until rank 0 holds the folder."""
        if not self._is_lead:
            return None
        launch_status = LaunchStatus(run, self._peers.launch.ray_job)
        self._failure.callbacks.append(launch_status.end)
        return launch_status

    def _resolve(self, run: RunFolder, hardware: Hardware, infos: list[groups.RankInfo]) -> Recipe:
        """Rank 0 resolves the request, and sends the recipe to the others. They help to generate its text."""
        if self._request.is_complete:
            return self._request.to_recipe()
        keys = None
        if self._is_lead:
            launch = self._peers.launch
            pool = sampling_pool.JobSamplingPool(self._peers, infos)
            with run.leased(launch.launcher_id):
                recipe = resolve(self._request, run, self._device, hardware, launch.size, pool)
            pool.close()
            keys = recipe.model_dump(mode="json")
        else:
            with logs.warnings_only():
                sampling_pool.serve(self._peers, infos, hardware)
        return load_recipe(self._peers.broadcast("recipe", keys, "to resolve the recipe"))

    def _open_run(
        self, plan: Plan, run: RunFolder, ranks: list[dict[str, Any]], run_log: logs.RunLog, held: contextlib.ExitStack
    ) -> startup.Start:
        log.info("%s", describe.summary(plan))
        if not self._request.is_complete:
            log.info("%s", describe_choices(self._request, plan.recipe))
        for warning in (*unused_keys(self._request, plan.recipe), *describe.warnings(plan)):
            log.warning("%s", warning)
        held.enter_context(run.leased(self._peers.launch.launcher_id))
        with run.syncing():
            start = startup.claim(plan, self._request, run, ranks, self._peers.launch.ray_job, held)
            with atomic.writing(run.log):
                run_log.open(run.log)
            self._status = StatusWriter(run)
            self._failure.callbacks[:0] = [self._status.end, run_log.record_failure]  # before the lease is released
        return start

    def _train_or_teach(self, guard: Guard, run: RunFolder, evaluation: JobEvaluation) -> None:
        """Play this rank's role in the remaining steps, and then free the device for the evaluation."""
        peers = self._peers
        plan = guard.plan
        sampler = load_sampler(run, plan.recipe, plan.spec.target_length)
        with self._heartbeat.expecting_work():
            bridge = groups.start_bridge(peers) if plan.layout.teachers else None
            if peers.rank < plan.layout.students:
                receiver = Receiver(peers, bridge) if bridge else None
                self._train(guard, run, sampler, receiver, evaluation)
            else:
                sender = Sender(peers, bridge, plan.queue, self.fail)
                teacher.serve(plan, peers.rank, self._device, sampler, sender, guard.all_attempts())
        peers.all_gather("trained", None, "to finish training")
        if bridge:
            bridge.shutdown()
        release_memory()

    def _train(
        self, guard: Guard, run: RunFolder, sampler: Sampler, receiver: Receiver | None, evaluation: JobEvaluation
    ) -> None:
        peers = self._peers
        device = self._device
        with progress.phase("Starting DeepSpeed", quiet=True):
            group = groups.start_students(guard.plan.layout, peers)
            from linearard_dist.training import engine, loop, student  # DeepSpeed, which teachers do without

            engine.connect(guard.plan)
        while not guard.is_finished:
            plan = guard.plan
            with progress.phase("Loading the student"):
                resume = checkpoints.load(run, guard.done) if guard.done else None
                model = student.load_weights(plan, device)
                learner = student.Student(plan, model, device, sampler, group=group, receiver=receiver, resume=resume)
            with self._stop.deferred(), recording(run, plan, peers, guard.done, self._status, self.fail) as recorder:
                steps = guard.attempt(before_going_back=recorder.wait)
                loop.train(plan.recipe, steps, learner, recorder, peers, self._stop, evaluation.during)
            learner.engine.close()
            del learner, model
            gc.collect()
        torch.distributed.destroy_process_group()

    def leave(self) -> None:
        self._peers.broadcast("closed", None, "to close the run")
        self._heartbeat.end()
        self._peers.leave()

    def fail(self, error: BaseException) -> NoReturn:
        name = self._peers.name
        if explained := explain(error, name):
            self._failure.abort(explained)
        # gloo reports a peer's death as a plain RuntimeError, which is an effect and not the cause.
        broken_link = isinstance(error, torch.distributed.DistError) or re.search("gloo|onnection", str(error))
        if broken_link and (silent := self._heartbeat.silent_peer()):
            self._failure.abort(RankLostError(f"{silent} died"))
        log.error("%s met an unexpected error", name, exc_info=error)
        self._failure.abort(RankLostError(f"{name} failed with {type(error).__name__}: {first_line(error)}"))


def explain(error: BaseException, rank_name: str) -> JobError | None:
    """Return the error in the user's terms, or None if it is not one that the user can act on."""
    if isinstance(error, torch.OutOfMemoryError):
        return JobError(f"{rank_name} ran out of GPU memory. To need less, {REMEDIES}.")
    if isinstance(error, OSError) and error.errno in atomic.WRITE_ERRNOS:
        return JobError(f"{rank_name}: {error}. Checkpoints are intact: fix that, and run the same command again")
    return error if isinstance(error, JobError) else None
