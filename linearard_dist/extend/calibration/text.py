"""`CalibrationText`: the few windows of text that calibration measures on. None of it is held-out text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from linearard_dist.config.data import ReadOptions
from linearard_dist.data.documents import Document
from linearard_dist.data.held_out import NO_TRAINING, tokenize_held_out
from linearard_dist.data.row_parser import IGNORED_LABEL
from linearard_dist.data.samples import Sample
from linearard_dist.data.sources import BUILT_IN_CODE, SkipCounter, shards
from linearard_dist.data.tokenization import DocumentTokenizer
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.extend.records import record_rows

WINDOWS = 16  # half of code, and half of the user's text
LONG_WINDOWS = WINDOWS // 2  # the long window has at most the tokens of so many
TABLES = 4


class CalibrationText:
    """Windows that alternate between code and the user's plain text. Code makes up for what the user's lacks.

    Args:
        documents: the start of the user's plain training text.
        length: tokens in a window.
        tokenizer: the model's.
        vocab_size: the model's.
        seed: the recipe's.

    Attributes:
        windows: `WINDOWS` arrays of `length` token ids.
        tables: `TABLES` windows of records, whose `answers` are the values that come again.
    """

    def __init__(self, documents: Sequence[Document], length: int, tokenizer: Any, vocab_size: int, seed: int) -> None:
        self._bos = Vocabulary.of(tokenizer, vocab_size).bos
        encoder = DocumentTokenizer(tokenizer, vocab_size)
        half = LONG_WINDOWS * length

        def tokenize(source: Iterable[Document], wanted: int) -> np.ndarray:
            return tokenize_held_out("calibration", source, encoder, wanted, NO_TRAINING)[0].ids.astype(np.int64)

        code = np.resize(tokenize(_shuffled_code(seed), 2 * half), 2 * half)
        self._prose = np.concatenate([tokenize(documents, half), code[half:]])[:half]
        pairs = zip(np.split(code[:half], LONG_WINDOWS), np.split(self._prose, LONG_WINDOWS), strict=True)
        self.windows = [self._opened(window) for pair in pairs for window in pair]
        rows = record_rows(tokenizer, length, np.random.default_rng([seed, 7]))
        self.tables = [self._table(*row) for row in itertools.islice(rows, TABLES)]

    def long_window(self, length: int) -> np.ndarray:
        """One contiguous window of `length` tokens, or of as many as there are."""
        return self._opened(self._prose[:length])

    def _table(self, ids: list[int], labels: list[int]) -> Sample:
        weights = np.ones(len(ids), np.float32)
        answers = np.array(labels) != IGNORED_LABEL
        return Sample(0, self._opened(np.array(ids)), np.arange(len(ids)), weights, answers=answers)

    def _opened(self, window: np.ndarray) -> np.ndarray:
        return window if self._bos is None else np.concatenate([[self._bos], window[1:]])


def _shuffled_code(seed: int) -> Iterator[Document]:
    skips = SkipCounter()
    files = shards(BUILT_IN_CODE, ReadOptions(), "train", skips)
    for index in np.random.default_rng([seed, 6]).permutation(len(files)):
        yield from skips.filter(files[index]())
