"""`qa`: is the student as sure of the answers to real questions about real passages as the teacher is?"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from linearard_dist.evaluation.context import Context, Record, Setting, cut_to
from linearard_dist.evaluation.gates.base import Gate

HEAD = "Read the passages below. A question about one of them follows, and its answer is a few words from the text."
QUESTIONS_PER_PREFIX = 128
QUESTIONS_PER_LONG_PREFIX = 32
LONG_SHARE = 8  # one in so many questions is also asked at the target length
FILLER_TOKENS = 512  # in one piece, at least


class _Question(NamedTuple):
    passage: int
    tokens: list[int]  # the question, and then its answer
    answer_start: int


class Qa(Gate):
    name = measure_name = "qa"
    size_key = "questions"
    topic = "the loss on answers about {length:,} tokens of passages"
    description = (
        "The loss on the answers to questions about packed passages, over the original's. Training practises a part "
        "of this skill."
    )
    remedy = (
        "The model answers questions worse than the original. Train on text with questions and answers at up to the "
        "native length, with the logit loss, or give the drills less weight."
    )
    higher_is_better = False
    score_unit = ""

    def settings(self) -> list[Setting]:
        if not self.data.questions:
            return []
        settings = [Setting(self.suite.native_length // 2)]
        if self.suite.target_length in self.suite.lengths:
            settings.append(Setting(self.suite.target_length, has_limit=False))
        return settings

    def round_size(self, setting: Setting) -> int:
        size = self.suite.sizes[self.size_key]
        return size if setting.has_limit else -(-size // LONG_SHARE)

    def available(self, setting: Setting) -> int:
        return len(self._fitting(setting.length))

    def why_not_measured(self, setting: Setting) -> str:
        return f"No passage fits into {setting.length:,} tokens with its question: give shorter ones."

    def note(self, setting: Setting, student: list[Record]) -> str | None:
        total = len(self.data.questions)
        if too_long := total - self.available(setting):
            return f"{too_long:,} of {total:,} questions do not fit into {setting.length:,} tokens with their passage."
        return None

    def measure(self, context: Context) -> Iterator[Record]:
        length = context.setting.length
        runner = context.runner
        fitting = self._fitting(length)
        order = context.rng(self.name).permutation(len(fitting))
        waiting = {index: fitting[order[index]] for index in context.indices}
        ending = max(len(question.tokens) for question in fitting)
        packs = list(self._packs(context, waiting, length - len(self._head) - ending))
        for tokens, indices in context.each(packs, f"sets of passages at {length:,} tokens"):
            if context.visible_length <= ending:
                return
            prefix = cut_to(self._head + tokens, len(self._head), context.visible_length - ending)
            rows = [waiting[index].tokens for index in indices]
            starts = [waiting[index].answer_start for index in indices]
            for index, scores in zip(indices, runner.score_after(runner.prefill(prefix), rows, starts), strict=True):
                loss = scores.losses.sum().item()
                yield {"index": index, "group": waiting[index].passage, "score": loss, "exact": bool(scores.hits.all())}

    def _packs(
        self, context: Context, questions: dict[int, _Question], room: int
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yield `room` tokens of passages, and the indices of questions on them, until every question has been put."""
        rng = context.rng(self.name, context.indices.start)
        per_prefix = QUESTIONS_PER_PREFIX if context.setting.has_limit else QUESTIONS_PER_LONG_PREFIX
        waiting = dict(questions)
        while waiting:
            wanted = [question.passage for question in waiting.values()]
            packed = []
            left = room
            for passage in dict.fromkeys([*wanted, *rng.permutation(len(self._passages)).tolist()]):
                if len(self._passages[passage]) <= left:
                    packed.append(passage)
                    left -= len(self._passages[passage])
            present = set(packed)
            indices = [index for index, question in waiting.items() if question.passage in present][:per_prefix]
            shuffled = [self._passages[passage] for passage in rng.permutation(packed)]
            yield _with_filler(shuffled, self.data.filler(rng, left)), indices
            for index in indices:
                del waiting[index]

    def _fitting(self, length: int) -> list[_Question]:
        short_enough = [question for question in self._questions if len(question.tokens) <= length // 3]
        room = length - len(self._head) - max((len(question.tokens) for question in short_enough), default=0)
        return [question for question in short_enough if len(self._passages[question.passage]) <= room]

    @functools.cached_property
    def _head(self) -> list[int]:
        return self.data.template.opening + self.data.template.encode(HEAD)

    @functools.cached_property
    def _passage_numbers(self) -> dict[str, int]:
        return {text: number for number, text in enumerate(dict.fromkeys(row.context for row in self.data.questions))}

    @functools.cached_property
    def _passages(self) -> list[list[int]]:
        template = self.data.template
        return template.encode_each_within([template.quote(f"\n\n{text}") for text in self._passage_numbers])

    @functools.cached_property
    def _questions(self) -> list[_Question]:
        questions = []
        for row in self.data.questions:
            asked = self.data.template.ask(f"\n\nQuestion: {row.question}", "Answer:")
            if answer := self.data.template.encode_within(self.data.template.quote(f" {row.answer}")):
                questions.append(_Question(self._passage_numbers[row.context], asked + answer, len(asked)))
        return questions


def _with_filler(passages: list[list[int]], filler: np.ndarray) -> list[int]:
    """Other text fills what the passages leave of the length, in pieces that are spread among them."""
    count = min(max(len(filler) // FILLER_TOKENS, 1), len(passages))
    pieces = {n * len(passages) // count: piece.tolist() for n, piece in enumerate(np.array_split(filler, count))}
    return list(itertools.chain.from_iterable(pieces.get(n, []) + passage for n, passage in enumerate(passages)))
