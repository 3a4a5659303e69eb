"""Passages with questions on them, made by taking a few words out of a sentence and asking for those.

The teacher's terms alone are trained on this text. So the questions need not be good ones: they only have to make
both models look something up in an earlier passage.
"""

import itertools
import re
import string
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# How a question and its answer are introduced. None is the wording of an evaluation.
FRAMES = (
    ("Q:", "A:"),
    ("Q.", "A."),
    ("Quiz:", "Solution:"),
    ("Query:", "Response:"),
    ("Ask:", "Reply:"),
    ("Problem:", "Short reply:"),
)
QUESTIONS = 4  # on a passage, at most
SENTENCE_WORDS, LONG_WORD, NAME_WORDS = 7, 7, 4
NAME_ODDS = 4  # that a name or a number is asked for, against a long word
BEFORE, AFTER = 8, 6  # words around the answer, that a question is made of
DROPPED, TURNED = 0.2, 0.7  # the share of those that is left out, and of the questions that begin with the later ones


class Gap(NamedTuple):
    words: list[str]
    start: int
    stop: int
    is_name: bool


def _gaps(sentence: list[str], rng: np.random.Generator) -> Iterator[Gap]:
    bare = [word.strip(string.punctuation) for word in sentence]
    names = [len(word) > 1 and (word[0].isupper() or word[0].isdigit()) for word in bare]
    for is_name, run in itertools.groupby(range(1, len(sentence)), names.__getitem__):
        places = list(run)
        if not is_name:
            long = (place for place in places if len(bare[place]) >= LONG_WORD)
            yield from (Gap(sentence, max(place - int(rng.integers(3)), 1), place + 1, False) for place in long)
        elif len(places) <= NAME_WORDS:
            yield Gap(sentence, places[0], places[-1] + 1, True)


def questions(passage: str, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Each with its answer, which stands in the passage."""
    sentences = [text.split() for text in re.split(r"(?<=[.!?])\s+|\n", passage)]
    gaps = [gap for sentence in sentences if len(sentence) >= SENTENCE_WORDS for gap in _gaps(sentence, rng)]
    gaps.sort(key=lambda gap: rng.exponential() / (NAME_ODDS if gap.is_name else 1))
    for words, start, stop, is_name in gaps[:QUESTIONS]:
        answer = " ".join(words[start:stop]).strip(string.punctuation)
        before, after = words[max(start - BEFORE, 0) : start], words[stop : stop + AFTER]
        around = after + before if rng.random() < TURNED else before + after
        cue = [word.strip(string.punctuation) for word in around if rng.random() > DROPPED]
        openings = ["When", "How many"] if answer[0].isdigit() else ["What"] + ["Who", "Which", "Where"] * is_name
        yield " ".join([str(rng.choice(openings)), *cue]) + "?", answer


def quiz(passages: Sequence[str], as_chat: bool, rng: np.random.Generator) -> dict[str, Any]:
    """A row of data. Each question is put some passages after its own."""
    asked: list[list[tuple[str, str]]] = [[] for _ in passages]
    for number, passage in enumerate(passages):
        for question, answer in questions(passage, rng):
            ask, reply = FRAMES[rng.integers(len(FRAMES))]
            asked[rng.integers(number, len(passages))].append((f"{ask} {question}", f"{reply} {answer}"))
    turns, unread = [], []
    for passage, pairs in zip(passages, asked, strict=True):
        unread.append(passage)
        for question, answer in pairs:
            turns.append(("\n\n".join([*unread, question]), answer))
            unread.clear()
    if not as_chat:
        return {"text": "\n\n".join([*map("\n".join, turns), *unread])}
    texts = itertools.chain.from_iterable(turns or [("\n\n".join(unread), "")])
    roles = itertools.cycle(("user", "assistant"))
    return {"messages": [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]}
