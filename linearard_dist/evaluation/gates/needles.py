"""`single` and `multi_key`: does the model find a code in long prose, at any depth, and among look-alikes?

A reply is right if the first number in it is the code. A prompt is read once, and its questions share the cache.
"""

import re
from collections.abc import Iterator
from typing import Any, ClassVar

from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.context import Context, Record, Setting, cut_to
from linearard_dist.evaluation.eval_data import EvalData
from linearard_dist.evaluation.gates.base import Gate, GateResult, lengths_without_limit
from linearard_dist.evaluation.ruler_prompts import DEPTHS, NEEDLE_HEAD, draw_needles, needle_question, scatter
from linearard_dist.evaluation.runner import Runner
from linearard_dist.evaluation.statistics import Estimate
from linearard_dist.evaluation.threshold import MIN_SAMPLES, Threshold

BALANCED_SAMPLES = 20  # have each depth equally often, in whole prompts of four keys
LEAD_IN = 3  # tokens that may come before the code


class _Needles(Gate):
    size_key = "needles"
    is_right_or_wrong = True
    keys: ClassVar[int]  # in one prompt
    questions_per_needle: ClassVar[int]

    def settings(self) -> list[Setting]:
        target = self.suite.target_length
        plotted = lengths_without_limit(self.suite, target) if self.name in self.suite.tasks else []
        return [Setting(target), *plotted]

    def round_size(self, setting: Setting) -> int:
        """A multiple of the number of depths."""
        wanted = super().round_size(setting) if setting.has_limit else self.suite.sizes["samples"]
        return -(-wanted // len(DEPTHS)) * len(DEPTHS) * self.questions_per_needle

    def untrained_indices(self, setting: Setting) -> range:
        """About half of the first round, since these prompts take half of an evaluation's time."""
        indices = self.indices(setting, 0)
        return indices[: max(len(indices) // 2 // BALANCED_SAMPLES, 1) * BALANCED_SAMPLES]

    def why_not_measured(self, setting: Setting) -> str:
        if self.data.tokenizer is None:
            return "The model has no tokenizer to write prompts with."
        return super().why_not_measured(setting)

    def note(self, setting: Setting, student: list[Record]) -> str | None:
        if not student or not setting.has_limit:
            return None
        return f"From the start of the text to its end: {', '.join(f'{e.value:.0f}%' for e in _by_depth(student))}."

    def prompt_length(self, context: Context) -> int:
        """The length of a prompt before it is cut for the teacher."""
        return context.setting.length

    def measure(self, context: Context) -> Iterator[Record]:
        if self.data.tokenizer is None:
            return
        unit = f"prompts of {self.name} at {self.prompt_length(context):,} tokens"
        for first in context.each(context.indices[:: self.keys], unit):
            yield from (record for record in self._ask(context, first) if record["index"] in context.indices)

    def _ask(self, context: Context, first: int) -> Iterator[Record]:
        template = self.data.template
        length = self.prompt_length(context)
        rng = context.rng(self.name, first)
        names, codes, sentences = draw_needles(rng, self.keys, 1)
        depths = [DEPTHS[(first + n) % len(DEPTHS)] for n in range(len(names))]
        facts = list(zip(depths, map(template.encode_within, sentences), strict=True))
        questions = [template.ask(*needle_question([name], several=False)) for name in names]
        head = template.opening + template.encode(NEEDLE_HEAD)
        ending = max(map(len, questions)) + LEAD_IN + 1 + len(codes[0])
        room = length - ending - len(head) - sum(len(fact) for _, fact in facts)
        if room < len(DEPTHS) or context.visible_length < ending + len(head):
            return
        prefix = head + scatter(facts, self.data.filler(rng, room), template.encode("end.")[-1])
        prefix = cut_to(prefix, len(head), context.visible_length - ending)

        if len(questions) == 1:  # with nothing to share, one pass is quicker than a second over the cache
            replies = greedy_replies(context.runner, self.data, None, [prefix + questions[0]], codes)
        else:
            cache = context.runner.prefill(prefix)
            replies = greedy_replies(context.runner, self.data, cache, questions, codes)
        for n, (depth, code, reply) in enumerate(zip(depths, codes, replies, strict=True)):
            score = 100 * (_missing_digits(reply, code) == "")
            yield {"index": first + n, "group": first, "depth": depth, "score": score, "reply": reply}


class SingleNeedle(_Needles):
    name = measure_name = "single"
    topic = "finding one fact in {length:,} tokens"
    description = "The percent of codes found in long prose, one to a prompt. Training practises this skill."
    remedy = (
        "The model misses a fact in a long text. Train with drills and skip, and add a stage at the target length. "
        "If it misses the start of the text, set rope.factor higher than rope.target_length needs."
    )
    unit = "%"
    ideal = 100
    needs_teacher = False
    keys = 1
    questions_per_needle = 1

    def estimate(self, student: list[Record], teacher: list[Record]) -> Estimate:
        return statistics.percentage([record["score"] for record in student])

    def judge(
        self,
        setting: Setting,
        student: list[Record],
        teacher: list[Record] | None,
        untrained: list[Record] | None = None,
    ) -> GateResult:
        """A good mean does not make up for a depth at which the model is blind."""
        result = super().judge(setting, student, teacher, untrained)
        if result.margin is None:
            return result
        limit = self.limits.single_depth
        worst = min(_by_depth(student))
        result.margin = min(result.margin, Threshold(limit, self.ideal, higher_is_better=True).margin(worst.value))
        if worst.value < limit and worst.samples >= MIN_SAMPLES:
            result.passed = False
            result.advice = f"At one depth, under {limit:g}% were found. {self.remedy}"
        elif worst.value < limit and result.passed:
            result.passed = None
            result.advice = f"There are too few samples at each depth to decide: raise eval.{self.size_key}."
        return result


class MultiKeyNeedle(_Needles):
    name = measure_name = "multi_key"
    topic = "telling four similar facts apart in {length:,} tokens"
    description = (
        "Codes found in long prose with four to a prompt, over the original's score at half its native length. "
        "Training practises this skill."
    )
    remedy = "The model confuses similar facts in a long text. Give the drills more weight or more steps."
    keys = 4
    questions_per_needle = 2  # a ratio of two scores is noisier than one score

    def why_not_measured(self, setting: Setting) -> str:
        if self.data.tokenizer is None:
            return super().why_not_measured(setting)
        return f"Its prompts do not fit into {self.suite.native_length // 2:,} tokens, which the original is given."

    def prompt_length(self, context: Context) -> int:
        """The teacher gets the same keys, codes and depths as the student, in a text that it can read whole."""
        if context.window:
            return min(context.setting.length, self.suite.native_length // 2)
        return context.setting.length


def greedy_replies(
    runner: Runner, data: EvalData, cache: Any, questions: list[list[int]], codes: list[str]
) -> list[str]:
    """Return the greedy reply to each question, up to where it is right or wrong.

    The rest of the code is fed in as a draft, as in speculative decoding. One pass gives the tokens that the model
    would have written too, and its first other token, so a reply seldom takes a second.
    """
    decode = data.tokenizer.decode
    answers = [data.template.encode_within(f" {code}") for code in codes]
    # A space that is a token of its own calls for a number. Without it, chat models start to quote the whole sentence.
    written = [[] if decode(answer[:1]).strip() else answer[:1] for answer in answers]
    drafts = {n: answer[len(written[n]) :] for n, answer in enumerate(answers)}
    while drafts:
        waiting = list(drafts)
        starts = [len(questions[n]) + len(written[n]) for n in waiting]
        rows = [questions[n] + written[n] + drafts.pop(n) for n in waiting]
        scored = runner.score(rows, starts) if cache is None else runner.score_after(cache, rows, starts)
        for n, scores in zip(waiting, scored, strict=True):
            accepted = int(scores.hits.cumprod(0).sum())
            written[n] += scores.choices[: accepted + 1].tolist()
            missing = _missing_digits(decode(written[n]), codes[n])
            if missing and len(written[n]) <= LEAD_IN + len(codes[n]) - len(missing):
                drafts[n] = data.template.encode_within(missing)
    return [decode(tokens) for tokens in written]


def _missing_digits(reply: str, code: str) -> str | None:
    """What a reply must go on with to be right: nothing if it is, and None if it cannot become so."""
    number = re.sub("^[^0-9]*", "", reply)[: len(code)]
    return code[len(number) :] if code.startswith(number) else None


def _by_depth(records: list[Record]) -> list[Estimate]:
    by_depth = ([record["score"] for record in records if record["depth"] == depth] for depth in DEPTHS)
    return [statistics.percentage(scores) for scores in by_depth if scores]
