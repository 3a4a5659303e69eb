"""The students' training loop."""

import collections
import math
from typing import Any

from linearard_dist.data.samples import Sampler
from linearard_dist.errors import JobError
from linearard_dist.parallel.bridge import Receiver
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.schedule import steps
from linearard_dist.runs import checkpoints
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.metrics import MetricsLog
from linearard_dist.training import engine
from linearard_dist.training.student import Student, load_weights


def train(
    plan: Plan, peers: Peers, sampler: Sampler, group: Any, bridge: Any, resume: checkpoints.Checkpoint | None
) -> None:
    recipe, device, run = plan.recipe, peers.launch.device, RunFolder(plan.recipe.output)
    done = resume.step if resume else 0
    engine.connect(plan)
    receiver = Receiver(plan, peers, bridge) if bridge else None
    student = Student(plan, load_weights(plan, device), device, sampler, group=group, receiver=receiver, resume=resume)
    log = MetricsLog(run, recipe, done) if peers.rank == 0 else None
    peers.saves_before_stopping = True
    try:
        for step in steps(plan, done):
            metrics, stop = student.step(step, peers.stop_requested)
            if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])):
                raise JobError(
                    f"step {step.number}: the loss or its gradient is not finite (loss {metrics['loss']:g}). "
                    f"Earlier checkpoints are intact. In a new output, try a lower stages.{step.stage}.lr or fp32"
                )
            if log:
                log.write(step, metrics)
                peers.note_step()
            every = recipe.checkpoint.every
            if stop or step.number == recipe.steps or (every and step.number % every == 0):
                if log:
                    log.sync()
                    checkpoints.save(
                        run, step.number, step.within_stage + 1, student.engine.state(), recipe.checkpoint.keep
                    )
                else:
                    collections.deque(student.engine.state(), maxlen=0)
                peers.share(f"saved/{step.number}", None, "to write a checkpoint")
            if stop:
                raise JobError(
                    f"Stopped on request, with a checkpoint at step {step.number}. The same command resumes."
                )
    finally:
        if log:
            log.close()
    peers.saves_before_stopping = False
    student.engine.close()
