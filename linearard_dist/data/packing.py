"""Cutting a corpus's tokenised text into samples, so that no token is used twice."""

import collections
from dataclasses import dataclass, replace

import numpy as np

from linearard_dist.data.packed import BOUNDARY, UNSCORED, Packed


@dataclass(frozen=True)
class Piece:
    """A document, or a contiguous part of one."""

    tokens: Packed
    whole: bool
    exchange: bool  # of use only from its beginning
    bos: int | None  # what it must open with wherever attention starts at it

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def has_text(self) -> bool:
        """Beyond the token that `bos` may replace."""
        return len(self) > (self.bos is not None)

    def __getitem__(self, cut: slice) -> "Piece":
        return replace(self, tokens=self.tokens[cut], whole=False)


def cut_samples(
    free: list[Piece], length: int, count: int, rng: np.random.Generator
) -> tuple[list[list[Piece]], list[Piece]]:
    """Up to `count` samples, and the pieces that are left.

    A sample is one window of a long piece, or short documents end to end, in proportion to how much there is of each.
    What remains between windows is joined up only when nothing else is left.
    """
    free = [free[index] for index in rng.permutation(len(free))]
    short = [piece for piece in free if len(piece) < length and piece.whole]
    rest = [piece for piece in free if len(piece) < length and not piece.whole]
    long = [piece for piece in free if len(piece) >= length]
    windows = [1 if piece.exchange else len(piece) // length for piece in long]
    chosen = rng.permutation(sum(windows) + sum(map(len, short)) // length) < count
    samples, unused = [], []
    for piece, own in zip(long, np.split(chosen, np.cumsum(windows, dtype=int)), strict=False):
        done, offset = 0, 0 if piece.exchange else rng.integers(len(piece) % length + 1)
        for start in (offset + np.flatnonzero(own) * length).tolist():
            samples.append([piece[start : start + length]])
            unused.append(piece[done:start])
            done = start + length
        if not (done and piece.exchange):
            unused.append(piece[done:] if done else piece)
    queue = collections.deque(short + [piece for piece in unused if piece.has_text] + rest)
    while len(samples) < count and (sample := _fill(queue, length)):
        samples.append(sample)
    return samples, list(queue)


def _fill(queue: collections.deque[Piece], length: int) -> list[Piece]:
    """One sample from the front of the queue, or nothing if it holds too little."""
    sample: list[Piece] = []
    while length and queue:
        piece = queue.popleft()
        if len(piece) > length:
            if not piece.exchange and piece[length:].has_text:
                queue.appendleft(piece[length:])
            piece = piece[:length]
        sample.append(piece)
        length -= len(piece)
    if length:
        queue.extend(sample)
    return [] if length else sample


def assemble(pieces: list[Piece], boundaries: bool) -> Packed:
    sample = Packed.join(piece.tokens for piece in pieces)
    starts = np.cumsum([0, *map(len, pieces[:-1])])
    for start, piece in zip(starts if boundaries else starts[:1], pieces, strict=False):
        if piece.bos is not None and piece.bos not in sample.ids[start : start + 2]:
            sample.ids[start] = piece.bos
    if boundaries:
        sample.marks[starts] |= BOUNDARY | UNSCORED  # nothing before a document can predict its first token
    return sample
