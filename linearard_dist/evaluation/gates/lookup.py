"""`lookup_short` and `lookup_long`: does the model give a record's exact value, from a table that fills the prompt?

Unlike a needle in prose, the record stands among hundreds that look just like it. A table is read once, and its
questions share the cache.
"""

import functools
import re
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from linearard_dist.evaluation.context import Context, Record, Setting, cut_to
from linearard_dist.evaluation.gates.base import Gate, GateResult, lengths_without_limit

HEAD = "Remember these numbers.\n"
QUESTIONS_PER_TABLE = 64
MIN_RECORDS = 4
SHOWN_REPLIES = 3
SHOWN_REPLY_TOKENS = 10
LINES_AT_ONCE = 256
MIN_TEACHER_SCORE = 5  # in percent. Below it, no number of samples tells a loss from luck


class _Question(NamedTuple):
    text: str
    tokens: list[int]
    answer: str
    answer_tokens: list[int]
    depth: float


class _Prompt(NamedTuple):
    head: list[int]
    table: list[int]
    ending: int  # room for any question and its answer
    questions: list[_Question]  # none if too few records fit


class _Lookup(Gate):
    measure_name = "lookup"
    size_key = "lookups"
    topic = "exact look-ups in {length:,} tokens"
    is_right_or_wrong = True

    def why_not_measured(self, setting: Setting) -> str:
        if self.data.tokenizer is None:
            return "The model has no tokenizer to write prompts with."
        return super().why_not_measured(setting)

    def is_optional(self, setting: Setting, result: GateResult) -> bool:
        return (result.scores["teacher"] or 0) < MIN_TEACHER_SCORE

    def measure(self, context: Context) -> Iterator[Record]:
        if self.data.tokenizer is None:
            return
        length = context.setting.length
        # A record is asked for once, so a short table takes fewer questions.
        per_table = min(QUESTIONS_PER_TABLE, max(length // 64, 1))
        for first in context.each(context.indices[::per_table], f"tables of {length:,} tokens"):
            indices = range(first, min(first + per_table, context.indices.stop))
            yield from self._ask(context, indices)

    def _ask(self, context: Context, indices: range) -> Iterator[Record]:
        runner = context.runner
        length = context.setting.length
        if (length, indices) not in self._prompts:
            rng = context.rng(self.measure_name, length, indices.start)
            self._prompts[length, indices] = self._prompt(rng, length, len(indices))
        head, table, ending, questions = self._prompts[length, indices]
        if not questions:
            return

        prefix = cut_to(head + table, len(head), context.visible_length - ending)
        cache = runner.prefill(prefix)
        rows = [question.tokens + question.answer_tokens for question in questions]
        scores = runner.score_after(cache, rows, [len(question.tokens) for question in questions])
        records: list[Record] = [
            {"index": index, "score": 100 * bool(own.hits.all()), "depth": round(question.depth, 3)}
            for index, question, own in zip(indices, questions, scores, strict=True)
        ]

        shown = questions[: max(SHOWN_REPLIES - indices.start, 0)] if length == self.suite.target_length else []
        replies = []
        for batch in runner.batches([question.tokens for question in shown], ending, len(prefix)):
            replies += runner.generate_after(cache, batch, SHOWN_REPLY_TOKENS, self.data.stop_ids)
        for record, question, reply in zip(records, shown, replies, strict=False):
            first_line = self.data.decode_reply(reply).strip().partition("\n")[0]
            record |= {"question": question.text, "answers": [question.answer], "reply": first_line}
        yield from records

    @functools.cached_property
    def _prompts(self) -> dict[tuple[int, range], _Prompt]:
        """By their length and their samples. Every model gets the same, so each is tokenized once."""
        return {}

    def _prompt(self, rng: np.random.Generator, length: int, count: int) -> _Prompt:
        """Return a table that fills `length` tokens, and `count` questions about it."""
        template = self.data.template
        head = template.opening + template.encode(HEAD)
        # The lengths of questions and answers vary by a few tokens.
        example = self._question("decimal-literal", "88888", 0)
        ending = len(example.tokens) + max(len(example.answer_tokens), SHOWN_REPLY_TOKENS) + 8
        records, table = self._table(rng, length - len(head) - ending)
        if len(records) < MIN_RECORDS:
            return _Prompt(head, table, ending, [])
        places = rng.choice(len(records), count, replace=len(records) < count)
        questions = [self._question(*records[int(place)], depth=place / len(records)) for place in places]
        return _Prompt(head, table, ending, questions)

    def _table(self, rng: np.random.Generator, room: int) -> tuple[list[tuple[str, str]], list[int]]:
        """Return (account, number) pairs, and the tokens of as many of their lines as fit into `room`."""
        count = max(room // 4, 0)  # more than can fit
        words = _words()
        drawn = rng.choice(len(words) ** 2, count, replace=False)
        accounts = [f"{words[number // len(words)]}-{words[number % len(words)]}" for number in drawn]
        pairs = list(zip(accounts, map(str, rng.integers(10_000, 100_000, count)), strict=True))
        tokens: list[int] = []
        used = 0
        for step in (LINES_AT_ONCE, 16, 1):
            while used + step <= len(pairs):
                lines = "".join(
                    f"\nThe number of {account} is {number}." for account, number in pairs[used : used + step]
                )
                more = self.data.template.encode_within(lines)
                if len(tokens) + len(more) > room:
                    break
                tokens += more
                used += step
        return pairs[:used], tokens

    def _question(self, account: str, number: str, depth: float) -> _Question:
        text = f"What is the number of {account}?"
        tokens = self.data.template.ask(f"\n\n{text}", f"The number of {account} is")
        answer_tokens = self.data.template.encode_within(f" {number}")
        if not self.data.tokenizer.decode(answer_tokens[:1]).strip():  # a space that is a token of its own is given
            tokens.append(answer_tokens.pop(0))
        return _Question(text, tokens, number, answer_tokens, depth)


@functools.cache
def _words() -> list[str]:
    """For the ids. A small model that tells two words apart is still lost among random letters or digits."""
    return sorted(set(re.findall(r"\b[a-z]{4,7}\b", " ".join(topics.values()))))


class LookupShort(_Lookup):
    name = "lookup_short"
    description = (
        "Exact answers from a table of records that fills half the native length, over the original's. Training "
        "practises this skill."
    )
    remedy = (
        "The model has lost exact look-ups that the original could do. Train on tables, lists or logs at up to the "
        "native length with the logit loss, or give it more tokens."
    )

    def settings(self) -> list[Setting]:
        return [Setting(self.suite.native_length // 2)]


class LookupLong(_Lookup):
    name = "lookup_long"
    description = (
        "Exact answers from a long table of records, over those of the original with its input cut. Training "
        "practises this skill."
    )
    remedy = (
        "The model finds fewer records in a long table than the original does in the end of it. Give the drills more "
        "weight, or add steps at the target length."
    )

    def settings(self) -> list[Setting]:
        target = self.suite.target_length
        plotted = lengths_without_limit(self.suite, self.suite.native_length // 2, target)
        return [Setting(target), *(plotted if self.suite.sizes[self.size_key] else [])]

    def round_size(self, setting: Setting) -> int:
        size = super().round_size(setting)
        return size if setting.has_limit else -(-size // 2)
