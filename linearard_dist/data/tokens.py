"""Tokenising just as much text as a run needs, once."""

import hashlib
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from linearard_dist.config.data import Data
from linearard_dist.data.documents import Document
from linearard_dist.data.sources import find_paths, read_documents
from linearard_dist.errors import InputError

MIN_HELD_OUT = 32


@dataclass(frozen=True)
class Vocabulary:
    """What sampling needs to know about a tokenizer."""

    size: int
    bos: int | None = None  # set if the tokenizer opens every text with it
    alphabets: tuple[tuple[int, ...], ...] = ()  # ids of single digits, small letters and capitals

    @classmethod
    def of(cls, tokenizer: Any, model_size: int) -> "Vocabulary":
        if tokenizer is None:
            return cls(model_size)
        known = tokenizer.get_vocab()
        classes = (string.digits, string.ascii_lowercase, string.ascii_uppercase)
        alphabets = [tuple(known[c] for c in chars if known.get(c, model_size) < model_size) for chars in classes]
        opens_with_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        bos = tokenizer.bos_token_id if opens_with_bos else None
        return cls(min(model_size, tokenizer.vocab_size), bos, tuple(ids for ids in alphabets if len(ids) > 1))


@dataclass(frozen=True)
class Corpus:
    train: np.ndarray
    held_out: np.ndarray
    pretokenized: bool

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.train.tobytes()).hexdigest()


class TokenStream:
    """Documents packed end to end. Text gets an end-of-sequence token; token ids are used as they are."""

    def __init__(self, documents: Iterable[Document], tokenizer: Any, vocab_size: int) -> None:
        self._pieces = self._encode(documents, tokenizer, vocab_size)
        self._left = np.empty(0, np.int32)
        self.pretokenized = False

    def take(self, count: int) -> np.ndarray:
        """The next `count` tokens, or as many as remain."""
        pieces, total = [self._left], len(self._left)
        while total < count and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            total += len(piece)
        tokens = np.concatenate(pieces)
        self._left = tokens[count:]
        return tokens[:count]

    def _encode(self, documents: Iterable[Document], tokenizer: Any, vocab_size: int) -> Iterator[np.ndarray]:
        for ids, where, continues in documents:
            if not isinstance(ids, str):
                self.pretokenized = True
            elif tokenizer is None:
                raise InputError(f"{where}: this is text, and the model has no tokenizer: add one, or give input_ids")
            else:
                ids = list(tokenizer(ids, add_special_tokens=False, verbose=False)["input_ids"])
                if not continues and tokenizer.eos_token_id is not None:
                    ids.append(tokenizer.eos_token_id)
            if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
                raise InputError(
                    f"{where}: token id {min(ids) if min(ids) < 0 else max(ids)} is outside the model's vocabulary "
                    f"of {vocab_size:,}: tokenise with the model's own tokenizer"
                )
            yield np.array(ids, np.int32)


def check_sources(data: Data) -> None:
    """What can be known without reading: every path exists, and no file is both trained on and held out."""
    train, validation = (
        {path.resolve() for source in sources for path in find_paths(source)}
        for sources in (data.source, data.validation or ())
    )
    for path in train & validation:
        if path.is_file():
            raise InputError(f"data.validation: {path} is in data.source too: remove it from one of them")


def build_corpus(data: Data, tokenizer: Any, vocab_size: int, train_tokens: int, held_out_tokens: int) -> Corpus:
    """Held-out text comes from `data.validation`, or else follows the training tokens in the source."""
    stream = TokenStream(read_documents(data.source, data, data.split), tokenizer, vocab_size)
    held_stream = stream
    if data.validation:
        held_stream = TokenStream(read_documents(data.validation, data, data.validation_split), tokenizer, vocab_size)
    train = stream.take(train_tokens)
    held_out = held_stream.take(held_out_tokens)
    if len(train) < train_tokens and not (data.repeat and len(train)):
        raise InputError(
            f"data.source: the recipe needs {train_tokens:,} tokens, and {', '.join(data.source)} has {len(train):,}. "
            "Add data, lower the steps, or set data.repeat=true to go over it again"
        )
    if len(held_out) < min(held_out_tokens, MIN_HELD_OUT):
        raise InputError(
            f"data.validation: evaluation wants {held_out_tokens:,} tokens that training does not see, and there are "
            f"{len(held_out):,}. Set data.validation, add data, or set eval.enabled=false"
        )
    return Corpus(np.resize(train, train_tokens), held_out, stream.pretokenized)
