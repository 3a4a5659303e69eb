"""`Gate`, the base class of everything that an evaluation measures, and `GateResult`, what a gate says of a model."""

import math
import statistics as plain_statistics
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from linearard_dist.config.evaluation import Limits
from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.context import Context, Record, Setting
from linearard_dist.evaluation.eval_data import EvalData
from linearard_dist.evaluation.statistics import Estimate
from linearard_dist.evaluation.suite import MAX_ROUNDS, Suite
from linearard_dist.evaluation.threshold import MIN_SAMPLES, Threshold

NO_TEACHER = "It compares with the original model: name that with --teacher."

Comparison = Literal["better", "worse"] | None


@dataclass
class GateResult:
    """One entry of `gates` or `metrics` in eval.json. docs/evaluation.md describes the fields."""

    name: str
    corpus: str | None
    length: int
    topic: str
    description: str
    unit: str
    score_unit: str
    bound: str
    limit: float | None
    scores: dict[str, float | None] = field(default_factory=dict)
    value: float | None = None
    low: float | None = None
    high: float | None = None
    samples: int = 0
    passed: bool | None = None
    margin: float | None = None
    versus_teacher: Comparison = None
    versus_untrained: Comparison = None
    advice: str | None = None
    note: str | None = None


class Gate(ABC):
    """Measures a model on samples, and compares it with the teacher on the same samples.

    A subclass sets the attributes below, and implements `settings` and `measure`. By default, its value is the
    student's mean `score` over the teacher's.
    """

    name: ClassVar[str]  # also the key of its limit
    measure_name: ClassVar[str]  # gates with the same one share their samples, which are measured once
    size_key: ClassVar[str]  # the key of `eval` that says how many samples a round has
    topic: ClassVar[str]  # what it tests, as part of a sentence
    description: ClassVar[str]  # one line, for the model card
    remedy: ClassVar[str] = ""  # what to change if it fails
    unit: ClassVar[str] = "×"  # of its value
    score_unit: ClassVar[str] = "%"  # of one model's plain score
    ideal: ClassVar[float] = 1
    higher_is_better: ClassVar[bool] = True
    is_right_or_wrong: ClassVar[bool] = False  # each score is 0 or 100
    needs_teacher: ClassVar[bool] = True
    builds_on_teacher: ClassVar[bool] = False  # a student's `measure` reads the teacher's records

    def __init__(self, suite: Suite, data: EvalData, limits: Limits) -> None:
        self.suite = suite
        self.data = data
        self.limits = limits

    # What is measured.

    @abstractmethod
    def settings(self) -> list[Setting]:
        """Where the gate applies."""

    @abstractmethod
    def measure(self, context: Context) -> Iterator[Record]:
        """Yield a record for each of this rank's samples among `context.indices`."""

    def round_size(self, setting: Setting) -> int:
        """The samples in one round, or 0 if the setting is not measured."""
        return self.suite.sizes[self.size_key] if setting.length <= self.suite.longest else 0

    def available(self, setting: Setting) -> int | None:
        """How many samples there are to draw from, or None if they are made on demand."""
        return None

    def indices(self, setting: Setting, round_number: int) -> range:
        """The samples of one round. It is empty once they are used up."""
        size = self.round_size(setting)
        available = self.available(setting)
        stop = (round_number + 1) * size
        return range(round_number * size, stop if available is None else min(stop, available))

    def untrained_indices(self, setting: Setting) -> range:
        """The samples of the untrained student, which decides nothing: at most the first round."""
        return self.indices(setting, 0)

    # What follows from it.

    def score(self, records: list[Record]) -> float | None:
        """One model's plain figure."""
        return plain_statistics.fmean(record["score"] for record in records)

    def estimate(self, student: list[Record], teacher: list[Record]) -> Estimate | None:
        """The gate's value, from records that are paired one to one. None if there is nothing to divide by."""
        denominators = [record["score"] for record in teacher]
        if not sum(denominators):
            return None
        return statistics.ratio(
            [record["score"] for record in student],
            denominators,
            [record.get("group", record["index"]) for record in student],
            scale=self.ideal,
            unseen_difference=100 if self.is_right_or_wrong else 0,
        )

    def threshold(self, setting: Setting) -> Threshold:
        """The limit of a setting that has one."""
        return Threshold(getattr(self.limits, self.name), self.ideal, self.higher_is_better)

    def is_optional(self, setting: Setting, result: GateResult) -> bool:
        """Whether there is so little material that the gate loses its limit if it cannot be decided."""
        return False

    def why_not_measured(self, setting: Setting) -> str:
        """The advice for a setting that has no value, though its size is above 0."""
        return f"Its prompts do not fit into {setting.length:,} tokens."

    def note(self, setting: Setting, student: list[Record]) -> str | None:
        """What a reader should know about the material, such as how much of it was left out."""
        return None

    def judge(
        self,
        setting: Setting,
        student: list[Record],
        teacher: list[Record] | None,
        untrained: list[Record] | None = None,
    ) -> GateResult:
        """Return the result of one setting, from each model's records. A model that was not evaluated has None."""
        result = self._blank_result(setting)
        for role, records in (("teacher", teacher), ("untrained", untrained), ("trained", student)):
            result.scores[role] = self.score(records) if records else None
        if untrained and teacher and not self.is_right_or_wrong:
            result.scores["untrained"] = self._score_on_all_samples(untrained, teacher)
        result.note = self.note(setting, student)
        if teacher is None and self.needs_teacher:
            result.advice = NO_TEACHER
            return result

        estimate = self._paired_estimate(student, teacher or [])
        if estimate:
            result.value, result.low, result.high, result.samples = estimate
            result.versus_teacher = self._compare(estimate, self._paired_estimate(teacher or [], teacher or []))
            result.versus_untrained = self._compare(estimate, self._paired_estimate(untrained or [], teacher or []))
        if estimate and setting.has_limit:
            result.passed = self.threshold(setting).decide(estimate)
            result.margin = self.threshold(setting).margin(estimate.value)
        if not estimate and student and result.scores["teacher"] == 0:
            self._compare_scores(result, student, setting)
        if setting.has_limit:
            self._advise(result, setting, was_measured=bool(student))
        return result

    def rounds_needed(self, setting: Setting, result: GateResult) -> int:
        """How many rounds to draw in all, after the `result` of the first."""
        if result.value is None or not setting.has_limit:
            return 1
        if result.passed is None:
            wanted = MAX_ROUNDS
        elif result.unit != self.unit:  # the scores themselves were compared
            wanted = 1
        else:
            estimate = Estimate(result.value, result.low, result.high, result.samples)
            wanted = self.threshold(setting).rounds_needed(estimate)
        return sum(bool(self.indices(setting, number)) for number in range(wanted))

    def _blank_result(self, setting: Setting) -> GateResult:
        return GateResult(
            name=f"{self.name}/{setting.variant}" if setting.variant else self.name,
            corpus=setting.corpus,
            length=setting.length,
            topic=self.topic.format(**setting._asdict()),
            description=self.description,
            unit=self.unit,
            score_unit=self.score_unit,
            bound="at least" if self.higher_is_better else "at most",
            limit=self.threshold(setting).limit if setting.has_limit else None,
        )

    def _score_on_all_samples(self, untrained: list[Record], teacher: list[Record]) -> float | None:
        """The untrained student has the first round alone. The teacher shows how much harder all rounds are."""
        own = self.score(untrained)
        indices = {record["index"] for record in untrained}
        shared = [record for record in teacher if record["index"] in indices]
        on_shared = self.score(shared) if shared else None
        on_all = self.score(teacher)
        if not (own and on_shared and on_all):
            return own
        return own * (on_all / on_shared)

    def _paired_estimate(self, student: list[Record], teacher: list[Record]) -> Estimate | None:
        if self.needs_teacher:
            by_index = {record["index"]: record for record in teacher}
            student = [record for record in student if record["index"] in by_index]
            teacher = [by_index[record["index"]] for record in student]
        return self.estimate(student, teacher) if student else None

    def _compare(self, estimate: Estimate, other: Estimate | None) -> Comparison:
        """Whether the student's whole interval lies on one side of another model's value."""
        if other is None or not math.isfinite(other.value):
            return None
        if not math.isfinite(estimate.value):
            return "worse"
        if estimate.low is None or estimate.high is None or estimate.low <= other.value <= estimate.high:
            return None
        return "better" if (estimate.value > other.value) == self.higher_is_better else "worse"

    def _compare_scores(self, result: GateResult, student: list[Record], setting: Setting) -> None:
        """The teacher scored 0, so a ratio says nothing. The value is then the student's lead, in points."""
        lead = statistics.percentage([record["score"] for record in student])
        result.value, result.low, result.high, result.samples = lead
        result.unit = " points"
        result.note = " ".join(filter(None, ["The original scored 0, so the value is the lead over it.", result.note]))
        if lead.value > 0 and lead.low:
            result.versus_teacher = "better"
        if setting.has_limit:
            result.limit = 0
            result.margin = lead.value / 100
            result.passed = True if lead.samples >= MIN_SAMPLES else None

    def _advise(self, result: GateResult, setting: Setting, was_measured: bool) -> None:
        key = f"eval.{self.size_key}"
        if result.passed is False:
            result.advice = self.remedy
        elif result.passed:
            return
        elif setting.length > self.suite.longest and not self.round_size(setting):
            result.advice = f"It needs {setting.length:,} tokens at once: evaluate on a GPU, or set {key}."
        elif not self.round_size(setting):
            result.advice = f"It was turned off: set {key} above 0."
        elif result.value is None:
            result.advice = self.why_not_measured(setting)
        elif self.indices(setting, MAX_ROUNDS):
            result.advice = f"There are too few samples to decide: raise {key}."
        else:
            result.advice = f"There are too few samples to decide: give it more material, and raise {key}."
        if result.passed is None and was_measured and self.is_optional(setting, result):
            result.limit = None
            result.margin = None


def lengths_without_limit(suite: Suite, *gated: int) -> list[Setting]:
    """The settings that only add points to a plot: the suite's lengths, but for those at which a gate has its limit."""
    return [Setting(length, has_limit=False) for length in suite.lengths if length not in gated]
