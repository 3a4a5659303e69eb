"""`lm_eval/TASK`: does the student keep the teacher's score on a task of lm-eval?"""

from collections.abc import Iterator

from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.gates.base import Case, Gate, Rule
from linearard_dist.evaluation.harness import SHORT_LENGTH
from linearard_dist.evaluation.measure import Record, Trial

REMEDY = "The model has lost ground on this task. Train on text of its kind with the logit loss, or lower the lr."


def measure(trial: Trial) -> Iterator[Record]:
    material, length = trial.material, min(trial.suite.native_length, SHORT_LENGTH)
    for task in trial.each(trial.suite.lm_eval, "tasks of lm-eval"):
        assert material.harness
        marks = material.harness.marks(trial.runner.model, material.tokenizer, task, length)
        yield {"task": task, "index": 0, "marks": marks}


def judge(case: Case) -> Iterator[Gate]:
    for task in case.suite.lm_eval:
        mine, theirs = case.pairs("marks", task=task)
        found = statistics.ratio(mine[0], theirs[0], scale=100) if mine else None
        why_not = case.why_not("The teacher scored 0, so there is no score to compare with.")
        yield Rule(f"lm_eval/{task}", "% of the teacher's score", REMEDY).gate(
            found, case.limits.lm_eval[task], why_not
        )
