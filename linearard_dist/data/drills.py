"""Retrieval drills: facts that are stated once in a sample, and asked for later.

A fact is an opening, a key, a link and a value. Openings and links are phrases of the sample itself, so a drill has no
wording of its own. The facts of a family share both, and only their keys tell them apart.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from linearard_dist.config.drills import Drills
from linearard_dist.data.tokens import Vocabulary

CELL = 32  # tokens set aside for each statement and each question; the longest has 8 + 4 + 4 + 9
FEW_WORDS = 6  # that the keys of every other family are made of, so that they differ in order alone


class Fact(NamedTuple):
    statement: np.ndarray
    question: np.ndarray
    value: np.ndarray  # both end in it


def _family(text: np.ndarray, size: int, vocabulary: Vocabulary, rng: np.random.Generator) -> Iterator[Fact]:
    def phrase(low: int, high: int) -> np.ndarray:
        start = rng.integers(len(text) - high)
        return text[start : start + rng.integers(low, high + 1)]

    words = np.unique(text)
    key_words = rng.choice(words, FEW_WORDS) if rng.random() < 0.5 else words
    kind = rng.integers(len(vocabulary.alphabets) + 1)
    alphabet, longest = (np.array(vocabulary.alphabets[kind]), 9) if kind < len(vocabulary.alphabets) else (words, 5)
    stated, link = phrase(3, 8), phrase(1, 4)
    asked = phrase(3, 8) if rng.random() < 0.5 else stated
    keys: list[np.ndarray] = []
    for _ in range(size):
        key = rng.choice(key_words, rng.integers(2, 5))
        if not any(np.array_equal(key[-len(other) :], other[-len(key) :]) for other in keys):  # else two would fit
            keys.append(key)
            value = rng.choice(alphabet, rng.integers(longest // 2, longest + 1))
            yield Fact(np.concatenate([stated, key, link, value]), np.concatenate([asked, key, link, value]), value)


def _places(cells: int, count: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    """`count` pairs of cells, all different, at distances that are spread evenly up to the whole length."""
    free, pairs = np.arange(cells), []
    for distance in np.sort(rng.integers(1, cells, count))[::-1]:  # the longest have the least choice
        first, pair = rng.integers(cells - distance), []
        for wanted in (first, first + distance):
            nearest = np.abs(free - wanted).argmin()
            pair.append(int(free[nearest]))
            free = np.delete(free, nearest)
        pairs.append((min(pair), max(pair)))
    return [pairs[number] for number in rng.permutation(count)]


def write_drills(
    tokens: np.ndarray,
    weights: np.ndarray,
    answers: np.ndarray,
    drills: Drills,
    vocabulary: Vocabulary,
    rng: np.random.Generator,
) -> None:
    """Write facts over `tokens`, set what each counts for in `weights`, and mark the asked values in `answers`."""
    weights *= drills.text_weight
    cells = (len(tokens) - 1) // CELL
    count = min(int(np.ceil(len(tokens) * drills.per_4k / 4096)), cells // 2)
    text = tokens[1:].copy()
    sizes = [min(drills.family, count - done) for done in range(0, count, drills.family)]
    facts = [fact for size in sizes for fact in _family(text, size, vocabulary, rng)]
    for fact, pair in zip(facts, _places(cells, len(facts), rng) if facts else (), strict=True):
        for written, cell in zip((fact.statement, fact.question), pair, strict=True):
            stop = 1 + cell * CELL + rng.integers(len(written), CELL + 1)
            tokens[stop - len(written) : stop] = written
            weights[stop - len(written) : stop] = 0
        value = slice(stop - len(fact.value), stop)
        weights[value], answers[value] = drills.weight, True
        weights[value.start] = drills.first_weight  # here the retrieval happens; the rest is copying
