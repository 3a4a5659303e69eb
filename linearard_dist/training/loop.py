"""The students' training loop: step, log, checkpoint, evaluate, and stop on request."""

import math
from collections.abc import Callable, Iterable

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import JobError, StoppedError
from linearard_dist.parallel.peers import Peers
from linearard_dist.parallel.shutdown import Stop
from linearard_dist.planning.schedule import Step
from linearard_dist.training.recorder import Recorder
from linearard_dist.training.student import Student


def train(
    recipe: Recipe,
    steps: Iterable[Step],
    student: Student,
    recorder: Recorder,
    peers: Peers,
    stop: Stop,
    evaluate: Callable[[int], dict[str, float]],
) -> None:
    """Run the remaining optimizer steps. Every student calls this.

    Args:
        recipe: says when to checkpoint and to evaluate.
        steps: the steps that are still to do.
        student: this rank's model and optimizer.
        recorder: writes metrics, and checkpoints in the background. The last one may be unfinished on return.
        peers: the job's other ranks.
        stop: tells whether this rank was asked to stop.
        evaluate: takes a step's number, and returns the metrics of its checkpoint.

    Raises:
        JobError: if the loss or its gradient is not finite.
        StoppedError: after the checkpoint that a request to stop causes.
    """
    unsaved_seconds = 0.0  # from the metrics and not from a clock, so that all students agree
    for step in steps:
        metrics, stopping = student.step(step, stop.requested, peers.report_progress)
        if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])):
            raise JobError(
                f"step {step.number}: the loss or its gradient is not finite (loss {metrics['loss']:g}). "
                f"Earlier checkpoints are intact. In a new output, try a lower stages.{step.stage}.lr or fp32. "
                "With `stages: auto`, the key is auto.lr"
            )
        evaluating = _is_due(step, recipe.eval.every) and not stopping
        unsaved_seconds += step.tokens / metrics["tokens_per_s"]
        is_overdue = recipe.checkpoint.every > 0 and unsaved_seconds >= 60 * recipe.checkpoint.minutes
        is_scheduled = step.number == recipe.steps or _is_due(step, recipe.checkpoint.every)
        saving = stopping or evaluating or is_scheduled or is_overdue
        recorder.step(step, metrics, saving=saving)
        if saving:
            unsaved_seconds = 0.0
            recorder.checkpoint(step, student.engine.gather_state)
        if evaluating:
            recorder.wait()
            recorder.evaluation(evaluate(step.number))
        if stopping:
            recorder.wait()
            raise StoppedError(
                f"Stopped on request, with a checkpoint at step {step.number}. The same command resumes."
            )


def _is_due(step: Step, every: int) -> bool:
    return bool(every and step.number % every == 0)
