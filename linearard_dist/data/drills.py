"""Retrieval drills: synthetic key-value facts that are written into a sample once, and asked for later in it.

A fact is an opening, a key, a link and a value. Openings and links are phrases of the sample itself, so a drill has no
wording of its own. The facts of a family share both, and only their keys tell them apart.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from linearard_dist.config.stages import Drills
from linearard_dist.data.vocabulary import Vocabulary

SLOT = 32  # tokens set aside for each statement and each question; the longest has 8 + 4 + 4 + 9
FEW_WORDS = 6  # the keys of every other family are made of so few words, so that they differ in order alone
LONGEST_CODE = 9  # tokens in a value of digits or letters
LONGEST_PHRASE = 5  # tokens in a value of words


class Fact(NamedTuple):
    statement: np.ndarray
    question: np.ndarray
    value: np.ndarray  # both of the above end in it


def write_drills(
    tokens: np.ndarray,
    weights: np.ndarray,
    answers: np.ndarray,
    drills: Drills,
    vocabulary: Vocabulary,
    rng: np.random.Generator,
) -> None:
    """Write facts over a document, in place.

    Args:
        tokens: [T] the document. Its first token is left as it is.
        weights: [T] the `lm` weight of each token, which is set here.
        answers: [T] bool, which is set where a value is asked for.
        drills: how many facts, and their weights.
        vocabulary: the digits and letters that values are made of.
        rng: the sample's.
    """
    weights *= drills.text_weight
    slots = (len(tokens) - 1) // SLOT
    count = min(int(np.ceil(len(tokens) * drills.per_4k / 4096)), slots // 2)
    if count == 0:
        return
    text = tokens[1:].copy()
    words = np.unique(text)
    family_sizes = [min(drills.family, count - done) for done in range(0, count, drills.family)]
    facts = [fact for size in family_sizes for fact in _family(text, words, size, vocabulary, rng)]

    def write(phrase: np.ndarray, slot: int) -> int:
        stop = 1 + slot * SLOT + rng.integers(len(phrase), SLOT + 1)
        tokens[stop - len(phrase) : stop] = phrase
        weights[stop - len(phrase) : stop] = 0
        return int(stop)

    for fact, (first_slot, second_slot) in zip(facts, _slot_pairs(slots, len(facts), rng), strict=True):
        write(fact.statement, first_slot)
        stop = write(fact.question, second_slot)
        start = stop - len(fact.value)
        answers[start:stop] = True
        weights[start:stop] = drills.weight
        weights[start] = drills.first_weight  # here the retrieval happens; the rest is copying


def _family(
    text: np.ndarray, words: np.ndarray, size: int, vocabulary: Vocabulary, rng: np.random.Generator
) -> Iterator[Fact]:
    """Yield up to `size` facts that look alike. `words` are the distinct tokens of `text`."""

    def phrase(shortest: int, longest: int) -> np.ndarray:
        start = rng.integers(len(text) - longest)
        return text[start : start + rng.integers(shortest, longest + 1)]

    key_words = rng.choice(words, FEW_WORDS) if rng.random() < 0.5 else words
    kind = rng.integers(len(vocabulary.alphabets) + 1)
    if kind < len(vocabulary.alphabets):
        alphabet = np.array(vocabulary.alphabets[kind])
        longest = LONGEST_CODE
    else:
        alphabet = words
        longest = LONGEST_PHRASE
    statement_opening = phrase(3, 8)
    link = phrase(1, 4)
    question_opening = phrase(3, 8) if rng.random() < 0.5 else statement_opening

    keys: list[np.ndarray] = []
    for _ in range(size):
        key = rng.choice(key_words, rng.integers(2, 5))
        if any(np.array_equal(key[-len(other) :], other[-len(key) :]) for other in keys):
            continue  # one key would end in the other, and the question would have two answers
        keys.append(key)
        value = rng.choice(alphabet, rng.integers(longest // 2, longest + 1))
        statement = np.concatenate([statement_opening, key, link, value])
        question = np.concatenate([question_opening, key, link, value])
        yield Fact(statement, question, value)


def _slot_pairs(slots: int, count: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """Return `count` pairs of slots, all different, at distances that are spread evenly up to the whole length."""
    free = np.arange(slots)
    pairs = []
    for distance in np.sort(rng.integers(1, slots, count))[::-1]:  # the longest have the least choice
        first = rng.integers(slots - distance)
        pair = []
        for wanted in (first, first + distance):
            nearest = np.abs(free - wanted).argmin()
            pair.append(int(free[nearest]))
            free = np.delete(free, nearest)
        pairs.append((min(pair), max(pair)))
    return [pairs[number] for number in rng.permutation(count)]
