"""The guard on automatic recipes: training must not leave the model worse than it was before.

It watches the anchor's `logit` KL, which says how far the student is from the teacher on ordinary short text.
"""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Iterator

from linearard_dist.errors import JobError
from linearard_dist.evaluation import results
from linearard_dist.extend.auto_recipe import two_digits
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.schedule import Step, steps
from linearard_dist.runs import atomic, checkpoints, history
from linearard_dist.runs.folder import RunFolder

ANCHOR_KL = "mix0/logit"
CHECK_EVERY = 30  # steps of the first stage. A good rate has halved the KL by then
RECENT_STEPS = 8  # whose mean is compared with the first step's KL
MIN_KL = 0.05  # a slight stretch begins below this, and drills may raise the KL so far without harm
RETRY_RATIO = 1.2  # of the recent KL to the first. One batch's KL differs from the next by about so much
FAILURE_RATIO = 2
LR_DIVISOR = 5
MAX_RETRIES = 4
FAILURE_POINTS = 1  # of next-token accuracy, below the untrained model's

log = logging.getLogger(__name__)


class Guard:
    """Gives a rank its steps. If the first stage makes the anchor worse, all ranks begin again at a lower rate.

    Args:
        plan: the job's.
        done: the steps that are done already.
        run: the output.
        peers: every rank must iterate over its own guard's steps.
        enabled: whether the recipe is automatic. If not, the guard only hands out the steps.

    Attributes:
        plan: with the learning rates of the present attempt.
        done: the steps that were done before the present attempt.
        is_finished: whether the last step has been handed out.
    """

    def __init__(self, plan: Plan, done: int, run: RunFolder, peers: Peers, enabled: bool) -> None:
        self.plan = plan
        self.done = done
        self.is_finished = False
        self._run = run
        self._peers = peers
        self._retries = 0
        last = plan.recipe.stages[0].steps
        self._checked_steps = {*range(CHECK_EVERY, last, CHECK_EVERY), last} if enabled and last >= RECENT_STEPS else ()

    def attempt(self, before_going_back: Callable[[], None] = lambda: None) -> Iterator[Step]:
        """Yield the steps up to the run's end, or up to where the job has to go back.

        Args:
            before_going_back: waits for the checkpoint that is being written, which must not outlive the attempt.
        """
        for step in steps(self.plan, self.done):
            yield step
            if step.number in self._checked_steps and self._retries < MAX_RETRIES and self._is_worse(step):
                before_going_back()
                self._go_back()
                return
        self.is_finished = True

    def all_attempts(self) -> Iterator[Step]:
        """Yield the steps of one attempt after another. That is all that a teacher needs to know."""
        while not self.is_finished:
            yield from self.attempt()

    def _is_worse(self, step: Step) -> bool:
        rise = _anchor_rise(self._run, RETRY_RATIO) if self._peers.rank == 0 else None
        if rise:
            log.warning("After step %d, %s. Beginning again, at a fifth of the learning rate", step.number, rise)
        return self._peers.broadcast(f"guard/{step.number}", bool(rise), "to check the anchor")

    def _go_back(self) -> None:
        recipe = self.plan.recipe
        stages = tuple(stage.model_copy(update={"lr": two_digits(stage.lr / LR_DIVISOR)}) for stage in recipe.stages)
        self.plan = dataclasses.replace(self.plan, recipe=recipe.model_copy(update={"stages": stages}))
        self.done = 0
        self._retries += 1
        self._peers.begin_attempt(self._retries)
        if self._peers.rank == 0:
            self._clear_run()

    def _clear_run(self) -> None:
        """The recipe is replaced last. Until then, the folder is a valid run that has made less progress."""
        run = self._run
        manifest = run.read_manifest()
        with run.syncing():
            for path in reversed(checkpoints.saved(run)):
                atomic.remove(path)
            history.truncate(run, 0)
        with run.syncing():
            fingerprints = manifest["fingerprints"]
            run.record_start(self.plan.recipe, fingerprints["data"], fingerprints["model"], manifest["dtype"])


def check_not_worse(run: RunFolder) -> None:
    """Raise JobError if the finished run's model is clearly worse on short text than it was untrained."""
    if cause := _anchor_rise(run, FAILURE_RATIO) or _accuracy_loss(run):
        raise JobError(
            f"training made the model worse than it was untrained: {cause}. Do not use {run.address(run.model)}. "
            "In a new output, try a lower auto.lr, or precision=fp32"
        )


def _anchor_rise(run: RunFolder, ratio: float) -> str | None:
    """Say how the anchor's KL has risen, if it is now above `ratio` times its first value."""
    kls = [row[ANCHOR_KL] for row in history.read_metrics(run) if ANCHOR_KL in row]
    if len(kls) < 2:
        return None
    recent = statistics.fmean(kls[1:][-RECENT_STEPS:])
    if recent <= ratio * max(kls[0], MIN_KL):
        return None
    return f"the KL from the original on short text has risen from {kls[0]:.3g} to {recent:.3g}"


def _accuracy_loss(run: RunFolder) -> str | None:
    """Say where the exported model has clearly lost next-token accuracy, if it has been evaluated."""
    manifest = run.read_export_manifest()
    evaluation = results.read(run.evaluation) if run.evaluation.exists() else None
    if not (evaluation and manifest and evaluation["weights"] == manifest.weights):
        return None
    for gate in evaluation["gates"]:
        if gate["name"] != "short_accuracy" or gate["passed"] or gate["versus_untrained"] != "worse":
            continue
        scores = gate["scores"]
        if scores["trained"] <= scores["untrained"] - FAILURE_POINTS:
            return f"{gate['topic']} has fallen from {scores['untrained']:.1f}% to {scores['trained']:.1f}%"
    return None
