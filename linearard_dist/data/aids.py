"""Two cheap aids to retrieval: skipped positions and echoed strings."""

import numpy as np

from linearard_dist.config.data import Echo, Skip
from linearard_dist.data.tokens import Vocabulary


def skipped_positions(length: int, target: int, gaps: int, rng: np.random.Generator) -> np.ndarray:
    """Rising positions from 0 to `target - 1`, consecutive except at up to `gaps` random places."""
    starts = rng.choice(np.arange(1, length), min(gaps, length - 1), replace=False)
    bounds = np.sort(rng.integers(0, target - length + 1, len(starts) - 1))
    jumps = np.zeros(length, np.int64)
    jumps[starts] = np.diff(bounds, prepend=0, append=target - length)
    return np.arange(length) + jumps.cumsum()


def positions_for(skip: Skip, length: int, target: int, rng: np.random.Generator) -> np.ndarray:
    """In a `far` sample one gap takes all the room, so all pairs across it are nearly the farthest apart."""
    reach = skip.reach or target
    if skip.far and rng.random() < skip.far:
        plain = np.arange(length)
        return plain + (reach - length) * (plain > rng.integers(length // 4, 3 * length // 4))
    return skipped_positions(length, reach, skip.gaps, rng)


def write_echoes(
    tokens: np.ndarray, weights: np.ndarray, echo: Echo, vocabulary: Vocabulary, rng: np.random.Generator
) -> None:
    """Write random strings twice each into `tokens`, and set how much predicting each of their tokens counts.

    A first copy cannot be predicted, so it counts for nothing. With `lookalikes`, the strings of a family stand in one
    frame of the sample's own words and are told apart by a short key, so that matching the frame is not enough.
    """
    count = min(int(np.ceil(len(tokens) * echo.per_4k / 4096)), (len(tokens) - 1) // 4)
    if count == 0:
        return
    cell = (len(tokens) - 1) // (2 * count)  # each copy has a cell to itself
    cells = np.sort(rng.permutation(2 * count).reshape(count, 2))
    text = tokens[1:].copy()

    def phrase(low: int, high: int) -> np.ndarray:
        start = rng.integers(len(text))
        return text[start : start + rng.integers(low, high + 1)]

    for first in range(0, count, echo.lookalikes):
        pick = rng.integers(len(vocabulary.alphabets) + 1)
        alphabet = vocabulary.alphabets[pick] if pick < len(vocabulary.alphabets) else vocabulary.size
        opening, link = phrase(3, 8), phrase(1, 4)
        for pair in cells[first : first + echo.lookalikes]:
            string = rng.choice(alphabet, rng.integers(echo.min_len, echo.max_len + 1))[:cell]
            key = rng.integers(vocabulary.size, size=rng.integers(2, 5))
            cue = np.concatenate([opening, key, link]) if echo.lookalikes > 1 else key[:0]
            written = np.concatenate([cue, string])[-cell:]
            for place, weight in zip(pair, (0.0, echo.weight), strict=True):
                start = 1 + place * cell + rng.integers(cell - len(written) + 1)
                stop = start + len(written)
                tokens[start:stop] = written
                weights[start:stop] = 0.0
                weights[max(stop - len(string), start + 1) : stop] = weight
