"""Evaluation inside a job, before and after training. Every rank takes a share of it."""

from typing import Any

from linearard_dist.evaluation import results
from linearard_dist.evaluation.measure import Subject, measure, run_subjects
from linearard_dist.evaluation.report import write_report
from linearard_dist.evaluation.suite import Suite, size_suite
from linearard_dist.evaluation.table import summary
from linearard_dist.models import hub
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.text import load_vocabulary

WEIGHT_SHARE = 0.6  # of a rank's budget, that the whole model may take if it is to be evaluated there


def suite_for(plan: Plan) -> Suite | None:
    """None if the job does not evaluate: by choice, or because no rank has room for the whole model."""
    spec = plan.spec
    if not plan.recipe.eval.enabled or spec.parameters * plan.dtype.itemsize > WEIGHT_SHARE * plan.budget:
        return None
    return size_suite(
        plan.recipe.eval, spec.native_length, spec.target_length, plan.hardware.device_type, spec.parameters
    )


class Assessment:
    def __init__(self, plan: Plan, peers: Peers, run: RunFolder) -> None:
        self._plan, self._peers, self._run, self._vocabulary = plan, peers, run, load_vocabulary(run)
        self._subjects = run_subjects(plan.recipe, plan.spec, run)
        self._text = run.load_held_out()
        suite = suite_for(plan)
        self._suite = suite.fitted(len(self._text)) if suite else None

    def before(self) -> None:
        if self._suite:
            self._measure_missing(self._suite, ("teacher", "untrained"))

    def after(self) -> None:
        if self._suite:
            self._measure_missing(self._suite, ("trained",))
        if self._peers.rank != 0:
            return
        if self._suite:
            write_report([self._run.path], self._run.report)
            print(summary(results.read(self._run.evaluation)), f"Report: {self._run.report}", sep="\n", flush=True)
        elif self._plan.recipe.eval.enabled:
            print(f"Not evaluated: the model is too large for one rank. Run `linearard eval {self._run.path}`")

    def _measure_missing(self, suite: Suite, names: tuple[str, ...]) -> None:
        """Figures that an earlier start measured on the same suite and text are kept."""
        peers, path = self._peers, self._run.evaluation
        found: dict[str, Any] = results.resume(path, suite, self._text) if peers.rank == 0 else {"models": {}}
        wanted = [name for name in names if name not in found["models"]]
        for name in peers.share(f"evaluate/{names[0]}", wanted, "to plan the evaluation"):
            if peers.rank == 0:
                print(f"Evaluating the {results.LABELS[name]}", flush=True)
            shares = peers.gather(f"evaluated/{name}", self._share_of(self._subjects[name], suite), "to evaluate")
            if peers.rank == 0:
                results.add(found, name, [record for share in shares for record in share])
                results.write(path, found)

    def _share_of(self, subject: Subject, suite: Suite) -> list[dict[str, Any]]:
        plan, launch = self._plan, self._peers.launch
        tokenizer = hub.load_tokenizer(plan.recipe.model, plan.recipe.trust_remote_code)
        model = subject.load(plan.dtype, launch.device)
        share = slice(self._peers.rank, None, launch.size)
        return measure(model, tokenizer, self._text, self._vocabulary.bos, suite, subject.window, plan.budget, share)
