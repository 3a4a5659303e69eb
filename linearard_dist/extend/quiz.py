"""Builds the quiz corpus: passages with cloze questions, which take a few words out of a sentence and ask for them.

A scaled model loses its place when it quotes from an earlier passage, and this is practice for that. `lm` scores an
answer from its second token on. How an answer begins is left to the teacher, so no style of answering is taught, and
the questions need not be good ones.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from linearard_dist.data.row_parser import IGNORED_LABEL

# How a question and its answer are introduced. None is the wording of an evaluation.
PREFIXES = (
    ("Q:", "A:"),
    ("Q.", "A."),
    ("Quiz:", "Solution:"),
    ("Query:", "Response:"),
    ("Ask:", "Reply:"),
    ("Problem:", "Short reply:"),
)
MAX_QUESTIONS = 4  # on one passage
MIN_SENTENCE_WORDS = 7
MIN_WORD_LETTERS = 7  # of a word that is asked for, unless it is a name or a number
MAX_NAME_WORDS = 4
NAME_ODDS = 4  # that a name or a number is asked for, against a long word
WORDS_BEFORE = 8  # a question is made of the words around its answer
WORDS_AFTER = 6
DROP_SHARE = 0.2  # of those words
SWAP_SHARE = 0.7  # of the questions begin with the words that follow the answer
SPAN_WORDS = 3  # of an answer in a sentence that has no name, number or long word

_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\u3400-\u9fff"  # Thai to Chinese
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+)")  # with the space before it
_SENTENCE_END = re.compile(r"(?<=[.!?؟])(?=\s)|(?<=[。！？।\n])")  # noqa: RUF001


class _Blank(NamedTuple):
    """The words `sentence[start:stop]`, which can be asked for. Each word has the space before it, if any."""

    sentence: list[str]
    start: int
    stop: int
    is_name: bool


def make_quiz(
    passages: Sequence[str], encode: Callable[[list[str]], list[list[int]]], rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Return the token ids and the labels of one quiz, in which each question comes some passages after its own.

    Args:
        passages: the texts to ask about.
        encode: tokenizes pieces from the middle of a text.
        rng: chooses the questions and their places.
    """
    sections = [[(f"\n\n{passage}", False)] for passage in passages]  # of (text, whether it is an answer)
    for number, passage in enumerate(passages):
        for question, answer in make_questions(passage, rng):
            question_prefix, answer_prefix = PREFIXES[rng.integers(len(PREFIXES))]
            section = sections[rng.integers(number, len(passages))]
            section.append((f"\n\n{question_prefix} {question}\n{answer_prefix}", False))
            section.append((f" {answer}", True))

    input_ids: list[int] = []
    labels: list[int] = []
    pieces = list(itertools.chain.from_iterable(sections))
    for (_, is_answer), ids in zip(pieces, encode([text for text, _ in pieces]), strict=True):
        masked = 1 if is_answer else len(ids)
        input_ids += ids
        labels += [IGNORED_LABEL if index < masked else token for index, token in enumerate(ids)]
    return input_ids, labels


def without_unfinished_sentence(text: str) -> str:
    """Drop what follows the last end of a sentence, unless there is none."""
    *finished, last = _SENTENCE_END.split(f"{text} ")
    return ("".join(finished) or last).rstrip()


def make_questions(passage: str, rng: np.random.Generator) -> Iterator[tuple[str, str]]:
    """Yield (question, answer) pairs. Each answer stands in the passage."""
    sentences = [_WORD.findall(text) for text in _SENTENCE_END.split(passage)]
    blanks = [blank for words in sentences if len(words) >= MIN_SENTENCE_WORDS for blank in _blanks(words, rng)]
    blanks.sort(key=lambda blank: rng.exponential() / (NAME_ODDS if blank.is_name else 1))  # a weighted shuffle
    for words, start, stop, is_name in blanks[:MAX_QUESTIONS]:
        answer = _bare("".join(words[start:stop]))
        before = words[max(start - WORDS_BEFORE, 0) : start]
        after = words[stop : stop + WORDS_AFTER]
        around = after + before if rng.random() < SWAP_SHARE else before + after
        cue = [_bare(word) for word in around if rng.random() > DROP_SHARE]
        opening = str(rng.choice(_question_words(answer, is_name)))
        separator = " " if 2 * sum(word[0].isspace() for word in words) > len(words) else ""
        yield f"{opening} {separator.join(cue)}?", answer


@functools.lru_cache(maxsize=1 << 16)
def _bare(text: str) -> str:
    """Without the spaces, punctuation and symbols at either end."""
    return text.strip("".join(c for c in text if unicodedata.category(c)[0] in "ZCPS"))


def _question_words(answer: str, is_name: bool) -> list[str]:
    if answer[0].isdigit():
        return ["When", "How many"]
    if is_name:
        return ["What", "Who", "Which", "Where"]
    return ["What"]


def _blanks(sentence: list[str], rng: np.random.Generator) -> list[_Blank]:
    """Names, numbers and long words, or else any few words. The first word has a capital in any case."""
    bare = [_bare(word) for word in sentence]
    looks_like_name = [len(word) > 1 and (word[0].isupper() or word[0].isdigit()) for word in bare]
    blanks = []
    for is_name, group in itertools.groupby(range(1, len(sentence)), looks_like_name.__getitem__):
        places = list(group)
        if is_name:
            if len(places) <= MAX_NAME_WORDS:
                blanks.append(_Blank(sentence, places[0], places[-1] + 1, is_name=True))
            continue
        for place in places:
            if len(bare[place]) >= MIN_WORD_LETTERS:
                start = max(place - int(rng.integers(3)), 1)  # with up to two words before it
                blanks.append(_Blank(sentence, start, place + 1, is_name=False))
    if not blanks:
        start = int(rng.integers(1, len(sentence) - SPAN_WORDS + 1))
        if bare[start]:
            blanks.append(_Blank(sentence, start, start + SPAN_WORDS, is_name=False))
    return blanks
