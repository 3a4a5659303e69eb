"""`tail_perplexity` and `far_context`: how well is the end of a long document predicted, and does its start help?

Both come from one pass over a window of the document. The teacher is shown the end of it that fits its native length.
"""

import functools
import statistics as plain_statistics
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.context import Context, Record, Setting
from linearard_dist.evaluation.corpora import STANDARD_LIBRARY
from linearard_dist.evaluation.gates.base import Gate, lengths_without_limit
from linearard_dist.evaluation.statistics import Estimate

Word = tuple[str, int, int]  # its text, and the start and the stop of its tokens


class _LongText(Gate):
    measure_name = "long_text"
    size_key = "tail_windows"
    higher_is_better = False
    score_unit = ""

    def round_size(self, setting: Setting) -> int:
        return super().round_size(setting) if setting.has_limit else self.suite.sizes["long_windows"]

    def available(self, setting: Setting) -> int:
        return len(self._window_ends(setting.length))

    def why_not_measured(self, setting: Setting) -> str:
        return f"No held-out document has {setting.length:,} tokens: give a longer one with --data."

    def measure(self, context: Context) -> Iterator[Record]:
        length = context.setting.length
        tail = self.suite.tail_length(length)
        ends = context.rng(self.measure_name).permutation(self._window_ends(length))
        for index in context.each(context.indices, f"windows of {length:,} tokens"):
            window = self.data.long_text.tokens[ends[index] - length : ends[index]]
            visible = self.data.opened(window[-context.visible_length :])
            losses = context.runner.score([visible], [len(visible) - tail])[0].losses.numpy()
            is_far = self._far_mask(int(ends[index]), length)
            yield {
                "index": index,
                "end": int(ends[index]),
                "loss": float(losses.mean()),
                "far_loss": float(losses[is_far].sum()),
                "far_tokens": int(is_far.sum()),
            }

    def _window_ends(self, length: int) -> list[int]:
        """Windows lie within one document. They may share context, but never a scored token."""
        tail = self.suite.tail_length(length)
        return [end for start, stop in self.data.long_text.documents for end in range(start + length, stop + 1, tail)]

    @functools.cached_property
    def _far_mask(self) -> Callable[[int, int], np.ndarray]:
        """A function from a window's end and length to the far words in its tail. Every model gets the same."""

        @functools.cache
        def far_mask(end: int, length: int) -> np.ndarray:
            ids = self.data.long_text.tokens[end - length : end]
            words = split_words([self._piece(token) for token in ids.tolist()])
            return far_words(words, length, length - self.suite.native_length)[-self.suite.tail_length(length) :]

        return far_mask

    @functools.cached_property
    def _piece(self) -> Any:
        """A function from a token to its text, with any leading space. Without a tokenizer, each token is a word."""
        tokenizer = self.data.tokenizer
        if tokenizer is None:
            return " {}".format
        lead = self.data.template.encode("a")
        lead_text = tokenizer.decode(lead)
        return functools.cache(lambda token: tokenizer.decode([*lead, token]).removeprefix(lead_text))


class TailPerplexity(_LongText):
    name = "tail_perplexity"
    topic = "perplexity at the end of {length:,} tokens"
    description = "Perplexity at the end of long held-out documents, over that of the original with its input cut."
    remedy = (
        "The model reads the end of a long text worse than the original reads a short one. Add steps at the target "
        "length, with the lm loss."
    )

    def settings(self) -> list[Setting]:
        target = self.suite.target_length
        plotted = lengths_without_limit(self.suite, target) if self.suite.sizes["long_windows"] else []
        return [setting._replace(corpus=self.data.long_text.name) for setting in (Setting(target), *plotted)]

    def note(self, setting: Setting, student: list[Record]) -> str | None:
        if not (student and setting.has_limit and setting.corpus == STANDARD_LIBRARY):
            return None
        return (
            "None of your held-out text is long enough, so the long documents are Python code. A model that passes "
            "on code can fail on prose: give long documents of your own with --data."
        )

    def score(self, records: list[Record]) -> float:
        return statistics.exp(plain_statistics.fmean(record["loss"] for record in records))

    def estimate(self, student: list[Record], teacher: list[Record]) -> Estimate:
        differences = [ours["loss"] - theirs["loss"] for ours, theirs in zip(student, teacher, strict=True)]
        return statistics.mean(differences, statistics.exp)


class FarContext(_LongText):
    name = "far_context"
    topic = "the loss on words last seen beyond the original's reach"
    description = (
        "The loss on words whose last earlier mention lies beyond the original's window, over that of the original "
        "with its input cut."
    )
    remedy = (
        "The model makes too little use of what lies beyond the original's window. Add steps at the target length, "
        "with the lm loss, on long documents."
    )

    def settings(self) -> list[Setting]:
        if self.suite.target_length <= self.suite.native_length:
            return []
        return [Setting(self.suite.target_length, self.data.long_text.name)]

    def score(self, records: list[Record]) -> float | None:
        tokens = sum(record["far_tokens"] for record in records)
        return sum(record["far_loss"] for record in records) / tokens if tokens else None

    def estimate(self, student: list[Record], teacher: list[Record]) -> Estimate | None:
        ours = [record["far_loss"] for record in student if record["far_tokens"]]
        theirs = [record["far_loss"] for record in teacher if record["far_tokens"]]
        return statistics.ratio(ours, theirs) if sum(theirs) else None

    def why_not_measured(self, setting: Setting) -> str:
        if not self.available(setting):
            return super().why_not_measured(setting)
        return "No word was last mentioned beyond the original's window: give other long documents with --data."


def split_words(pieces: list[str]) -> list[Word]:
    """Group the texts of consecutive tokens into words. In a script with no letter case, each token is a word."""
    parts = {piece: _word_part(piece) for piece in set(pieces)}
    words: list[Word] = []
    can_continue = False
    for place, piece in enumerate(pieces):
        text, joins_previous, joins_next = parts[piece]
        if can_continue and joins_previous:
            words[-1] = (words[-1][0] + text, words[-1][1], place + 1)
        elif text:
            words.append((text, place, place + 1))
        can_continue = joins_next
    return words


def _word_part(piece: str) -> tuple[str, bool, bool]:
    """Return what a token adds to a word, if anything, and whether that may join the tokens before and after it."""
    text = piece.strip()
    if not text or not all(map(_is_word_character, text)):
        return "", False, False
    has_case = unicodedata.category(text[0]) != "Lo"
    return text, has_case and not piece[0].isspace(), has_case and not piece[-1].isspace()


def far_words(words: list[Word], length: int, teacher_start: int) -> np.ndarray:
    """Return a mask, [length], of the words whose last earlier mention ends at or before `teacher_start`."""
    mask = np.zeros(length, bool)
    last_stop: dict[str, int] = {}
    for text, start, stop in words:
        if text in last_stop and last_stop[text] <= teacher_start:
            mask[start:stop] = True
        last_stop[text] = stop
    return mask


def _is_word_character(character: str) -> bool:
    return character.isalnum() or character == "_" or unicodedata.category(character).startswith("M")
