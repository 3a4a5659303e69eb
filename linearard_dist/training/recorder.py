"""Checkpointing and logging for the training loop. All students write the checkpoints, and only rank 0 logs."""

import contextlib
import logging
from collections.abc import Callable, Iterator

import torch

from linearard_dist import progress
from linearard_dist.errors import JobError, RankLostError
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.resources import checkpoint_bytes
from linearard_dist.planning.schedule import Step
from linearard_dist.runs import checkpoints
from linearard_dist.runs.base_model import check_base, check_teacher
from linearard_dist.runs.checkpoint_writer import CheckpointWriter, Fail
from linearard_dist.runs.checkpoints import AddTensor
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.history import read_metrics
from linearard_dist.runs.metrics import MetricsLog
from linearard_dist.runs.status_file import StatusWriter

SPEED_EMA_DECAY = 0.7  # of the average speed from which the remaining time is estimated

log = logging.getLogger(__name__)


class Recorder:
    """The recorder of every student but rank 0. It only writes its part of each checkpoint."""

    def __init__(self, run: RunFolder, plan: Plan, peers: Peers, fail: Fail) -> None:
        self._run = run
        self._recipe = plan.recipe
        self._writer = CheckpointWriter(
            run,
            peers,
            students=plan.layout.students,
            size=checkpoint_bytes(plan.memory),
            on_saved=self._prune,
            fail=fail,
        )

    def step(self, step: Step, metrics: dict[str, float], *, saving: bool) -> None:
        """Log a finished optimizer step. `saving` says that a checkpoint follows."""

    def checkpoint(self, step: Step, gather_state: Callable[[AddTensor], None]) -> None:
        """Copy the tensors that `gather_state` passes to its argument, and begin to write them in the background."""
        self._writer.save(step.number, step.within_stage + 1, gather_state)

    def wait(self) -> None:
        """Return once the latest checkpoint is whole."""
        self._writer.wait()

    def evaluation(self, metrics: dict[str, float]) -> None:
        """Log the evaluation of the latest step's checkpoint."""

    def close(self) -> None:
        """Wait for the latest checkpoint, and free the host memory."""
        self._writer.close()

    def _prune(self) -> None:
        """Delete the checkpoints that are no longer kept."""


class _LeadRecorder(Recorder):
    """The recorder of rank 0, which also logs metrics and progress, and deletes old checkpoints."""

    def __init__(
        self,
        run: RunFolder,
        plan: Plan,
        peers: Peers,
        fail: Fail,
        metrics: MetricsLog,
        phase: progress.Phase,
        status: StatusWriter,
    ) -> None:
        super().__init__(run, plan, peers, fail)
        self._metrics = metrics
        self._phase = phase
        self._status = status
        self._average_speed = 0.0

    def step(self, step: Step, metrics: dict[str, float], *, saving: bool) -> None:
        counters = {"step": step.number, "stage": step.stage, "tokens": step.tokens_so_far}
        self._metrics.write(counters | metrics, fsync=saving)

        speed = metrics["tokens_per_s"]
        is_first = not self._average_speed
        if is_first:
            self._average_speed = speed
        else:
            self._average_speed = SPEED_EMA_DECAY * self._average_speed + (1 - SPEED_EMA_DECAY) * speed
        seconds_left = round((self._recipe.tokens - step.tokens_so_far) / self._average_speed, 1)
        self._status.eta_s = seconds_left
        self._phase.advance()
        self._phase.note = (
            f"step {step.number}/{self._recipe.steps}  stage {step.stage}  loss {metrics['loss']:.4f}  "
            f"{speed:,.0f} tokens/s  {progress.duration(seconds_left)} left"
        )
        if is_first or step.number == self._recipe.steps:
            log.info("%s", self._phase)

    def checkpoint(self, step: Step, gather_state: Callable[[AddTensor], None]) -> None:
        check_base(self._run, self._recipe.model)  # frozen weights may be memory-mapped from its files
        check_teacher(self._run, self._recipe)
        super().checkpoint(step, gather_state)

    def evaluation(self, metrics: dict[str, float]) -> None:
        if metrics:
            self._metrics.add_to_last_step(metrics)
            self._prune()  # the best checkpoint may now be another

    def _prune(self) -> None:
        checkpoints.prune(self._run, self._recipe.checkpoint.keep, self._best_step())

    def _best_step(self) -> int | None:
        """Return the step with the highest evaluation score, and of equal ones the latest."""
        scores = {row["step"]: row["eval/score"] for row in reversed(read_metrics(self._run)) if "eval/score" in row}
        return max(scores, key=lambda step: scores[step], default=None)


@contextlib.contextmanager
def recording(
    run: RunFolder, plan: Plan, peers: Peers, done: int, status: StatusWriter | None, fail: Fail
) -> Iterator[Recorder]:
    """Yield this student's recorder. The block ends once its last checkpoint is whole.

    Args:
        run: the output.
        plan: the job's.
        peers: the job's ranks.
        done: the step after which training continues.
        status: only rank 0 passes one.
        fail: ends the job, if a checkpoint cannot be written.
    """
    if status is None:
        with _closing(Recorder(run, plan, peers, fail)) as recorder:
            yield recorder
        return
    with (
        contextlib.closing(MetricsLog(run, plan.recipe, done)) as metrics,
        progress.phase("Training", plan.recipe.steps - done, "steps") as phase,
        _closing(_LeadRecorder(run, plan, peers, fail, metrics, phase, status)) as recorder,
    ):
        yield recorder
    status.eta_s = None


@contextlib.contextmanager
def _closing(recorder: Recorder) -> Iterator[Recorder]:
    """A job that fails still finishes its checkpoint, unless a rank may be lost, whose files would never come."""
    try:
        yield recorder
    except RankLostError:
        raise
    except (JobError, torch.OutOfMemoryError):
        recorder.close()
        raise
    recorder.close()
