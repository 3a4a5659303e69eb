"""How much to measure: the recipe's `eval` section, with its gaps filled to suit the machine and the model."""

import dataclasses
import math
from dataclasses import dataclass
from typing import TypeVar

from linearard_dist.config.evaluation import TASKS, Eval

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
LARGE_MODEL = 1e9
SHOWN_REPLIES = 6

T = TypeVar("T")


@dataclass(frozen=True)
class Suite:
    native_length: int
    target_length: int
    seed: int
    # The survey: perplexity and retrieval on one text, for the verdict and the plots.
    short_len: int
    short_windows: int
    long_len: int
    long_windows: int
    lengths: tuple[int, ...]
    tasks: tuple[str, ...]
    samples: int  # for each task at each length
    # The gates.
    corpus_len: int = 2
    corpus_windows: int = 0
    tail_windows: int = 0
    needles: int = 0
    questions: int = 0
    far_questions: int = 0  # at the target length
    chats: int = 0
    reply_len: int = 0
    shown_replies: int = 0
    lm_eval: tuple[str, ...] = ()

    @property
    def survey_tokens(self) -> int:
        return max(self.short_len * self.short_windows, self.long_len * self.long_windows, self.long_len)

    @property
    def text_tokens(self) -> int:
        """Wanted from each corpus. The gates take twice what they score, so that seeds differ in their text."""
        far = self.target_length + 2 * self.tail_windows * self.tail_len if self.tail_windows or self.needles else 0
        return max(self.survey_tokens, 2 * self.corpus_len * self.corpus_windows, far)

    @property
    def bin_len(self) -> int:
        return self._last_stretch(self.long_len)

    @property
    def tail_len(self) -> int:
        return self._last_stretch(self.target_length)

    def _last_stretch(self, length: int) -> int:
        """Half the native length where possible, so that the teacher has as much again for context."""
        return max(min(self.native_length // 2, length // 4), 2)

    def fitted(self, tokens: int) -> "Suite":
        """With fewer or shorter windows if the survey's text is too short for all. No token is scored twice."""
        short_len, long_len = min(self.short_len, tokens), min(self.long_len, tokens)
        return dataclasses.replace(
            self,
            short_len=short_len,
            short_windows=min(self.short_windows, tokens // short_len),
            long_len=long_len,
            long_windows=min(self.long_windows, tokens // long_len),
        )

    def quick(self) -> "Suite":
        """A part of the gates, for use during training. It picks a checkpoint, so it must not share their seed."""
        return dataclasses.replace(
            self,
            seed=self.seed + 2**32,
            short_windows=1,
            long_windows=0,
            tasks=(),
            corpus_windows=min(self.corpus_windows, 32),
            tail_windows=min(self.tail_windows, 4),
            needles=min(self.needles, 20),
            questions=min(self.questions, 256),
            far_questions=0,
            chats=min(self.chats, 32),
            shown_replies=0,
            lm_eval=(),
        )


def size_suite(wanted: Eval, native: int, target: int, device_type: str, parameters: int) -> Suite:
    def pick(given: T | None, gpu: T, cpu: T) -> T:
        return (cpu if device_type == "cpu" else gpu) if given is None else given

    lengths = wanted.lengths_for(target, device_type)
    far = target in lengths
    short_len = min(pick(wanted.short_len, 2048, 256), native)
    needles = pick(wanted.needles, 100 * far, 10 * far)
    questions = pick(wanted.questions, 1024, 16) if wanted.qa else 0
    return Suite(
        native_length=native,
        target_length=target,
        seed=wanted.seed,
        short_len=short_len,
        short_windows=pick(wanted.short_windows, 64, 8),
        long_len=lengths[-1],
        long_windows=pick(wanted.long_windows, 4, 2),
        lengths=lengths,
        tasks=tuple(dict.fromkeys(pick(wanted.tasks, TASKS, TASKS[:1]))),
        samples=pick(wanted.samples, 10 if parameters > LARGE_MODEL else 20, 5),
        corpus_len=short_len,
        corpus_windows=pick(wanted.short_windows, 128, 8),
        tail_windows=pick(wanted.tail_windows, 16 * far, 2 * far),
        needles=math.ceil(needles / len(DEPTHS)) * len(DEPTHS),
        questions=questions,
        far_questions=math.ceil(questions / 8) * far,
        chats=pick(wanted.chats, 64, 8),
        reply_len=min(pick(None, 192, 32), native // 2),
        shown_replies=SHOWN_REPLIES,
        lm_eval=tuple(wanted.gates.lm_eval),
    )
