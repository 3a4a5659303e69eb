"""Evaluation inside a job: on every rank before and after training, and a quick one on rank 0 in between."""

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from linearard_dist.evaluation.eval_data import load_eval_data
from linearard_dist.evaluation.evaluator import Evaluator, ModelRecords
from linearard_dist.evaluation.models import Machine, models_of_run
from linearard_dist.evaluation.next_step import train_on_advice
from linearard_dist.evaluation.report import publish
from linearard_dist.evaluation.suite import Suite
from linearard_dist.evaluation.threshold import WORST_MARGIN
from linearard_dist.hashing import digest
from linearard_dist.models import hub
from linearard_dist.parallel.device_groups import DeviceGroup, device_group
from linearard_dist.parallel.groups import RankInfo
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.runs import checkpoints, reuse
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.merge import merged_model
from linearard_dist.training.shared_scores import SharedScores

log = logging.getLogger(__name__)


def suite_for(plan: Plan) -> Suite | None:
    """Return the sizes of the job's evaluation, or None if it is turned off or the ranks cannot hold the model."""
    if not plan.evaluation_replicas:
        return None
    return Suite.of(plan.recipe.eval, plan.spec.native_length, plan.spec.target_length, plan.hardware.device_type)


class _JobCommunicator:
    """Lets all ranks of the job share an evaluation."""

    def __init__(self, peers: Peers, group: DeviceGroup) -> None:
        self.rank = peers.rank
        self.replica = group.replica
        self.replicas = group.replicas
        self._peers = peers
        self._calls = itertools.count()

    def broadcast(self, value: Any) -> Any:
        return self._peers.broadcast(f"evaluation/{next(self._calls)}", value, "to plan the evaluation")

    def all_gather(self, value: Any) -> list[Any]:
        return self._peers.all_gather(f"evaluation/{next(self._calls)}", value, "to evaluate")


class JobEvaluation:
    """Every rank makes one, and calls `before` and `after`. Every student calls `during`.

    Args:
        plan: says how many ranks one copy of the model needs.
        peers: this rank's connection to the others.
        run: the job's output.
        infos: where each process of the job runs.
    """

    def __init__(self, plan: Plan, peers: Peers, run: RunFolder, infos: Sequence[RankInfo]) -> None:
        recipe = plan.recipe
        self._plan = plan
        self._peers = peers
        self._run = run
        self._models = models_of_run(recipe, plan.spec, run)
        if not recipe.eval.untrained:
            del self._models["untrained"]
        self._evaluator: Evaluator | None = None
        self._shared: SharedScores | None = None
        self._quick_teacher = ModelRecords()
        if suite := suite_for(plan):
            tokenizer = hub.load_tokenizer(recipe.model, recipe.trust_remote_code)
            self._data = load_eval_data(recipe.eval, suite, tokenizer, plan.spec.vocab_size, run)
            assert plan.evaluation_ranks
            group = device_group(infos, peers.launch.process, plan.evaluation_ranks)
            machine = Machine.of_ranks(group.devices or [peers.launch.device], plan.dtype, plan.budget)
            self._evaluator = Evaluator(suite, self._data, recipe.eval.gates, machine, _JobCommunicator(peers, group))
            if peers.rank == 0:
                key = digest([reuse.model_key(recipe.model), suite.describe(), self._data.text_hash])
                self._shared = SharedScores(run, key)

    def before(self) -> None:
        """Evaluate the teacher and the untrained student, unless a sibling run has."""
        if not self._evaluator:
            return
        existing = {name: model for name, model in self._models.items() if name != "trained"}
        siblings = self._shared.sources if self._shared else []
        evaluation = self._evaluator.evaluate(existing, self._run.path, siblings, final=False)
        if self._shared and evaluation:
            self._shared.keep(evaluation)

    def during(self, step: int) -> dict[str, float]:
        """Return the gates of the checkpoint at `step`, on few samples. Rank 0 measures, and the others wait.

        There are none for a model that needs several ranks, since training holds their memory.
        """
        metrics = {}
        if self._evaluator and self._peers.rank == 0 and self._plan.evaluation_ranks == 1:
            metrics = self._quick(self._evaluator, step)
        return self._peers.broadcast(f"evaluation/step-{step}", metrics, "to evaluate a checkpoint")

    def after(self) -> None:
        """Evaluate the exported model, and write the report."""
        if not self._evaluator:
            if self._plan.recipe.eval.enabled and self._peers.rank == 0:
                location = self._run.location
                log.warning("Not evaluated: the ranks cannot hold the model. Run `linearard eval %s`", location)
            return
        self._run.local(self._run.model)
        self._peers.all_gather("fetched", None, "to fetch the model")
        remedy = train_on_advice(self._run) if self._peers.rank == 0 else None
        if results := self._evaluator.evaluate(self._models, self._run.path, remedy=remedy):
            with self._run.syncing():
                publish(self._run, results, self._plan.recipe.eval.show_text)
        if self._shared:
            self._shared.offer()

    def _quick(self, full: Evaluator, step: int) -> dict[str, float]:
        plan = self._plan
        device = self._peers.launch.device
        gpus = [device] if device.type == "cuda" else []
        in_use = sum(torch.cuda.memory_allocated(gpu) for gpu in gpus)
        machine = full.machine._replace(budget=plan.budget - in_use)
        evaluator = Evaluator(full.suite.quick(), self._data, plan.recipe.eval.gates, machine)

        def load() -> Any:
            return merged_model(plan.recipe, checkpoints.load(self._run, step), plan.dtype).to(device)

        teacher = self._models["teacher"]
        load_teacher = functools.partial(teacher.load, machine.dtype, machine.placement)
        measured = {"teacher": self._quick_teacher}
        with torch.random.fork_rng(gpus):  # training must not depend on being evaluated
            evaluator.measure("teacher", load_teacher, teacher.window, measured)
            evaluator.measure("trained", load, None, measured)
        gates = evaluator.judge(measured, "trained")
        metrics = {"eval/score": min((gate.margin for gate in gates if gate.margin is not None), default=WORST_MARGIN)}
        for gate in gates:
            if gate.value is not None and gate.margin is not None:
                corpus = f"/{gate.corpus}" if gate.name == "short_accuracy" else ""
                metrics[f"eval/{gate.name}{corpus}"] = gate.value
        return metrics
