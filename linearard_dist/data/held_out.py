"""Text to evaluate on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from linearard_dist import progress
from linearard_dist.config.data import Data
from linearard_dist.config.reader import validate
from linearard_dist.data.packed import Packed
from linearard_dist.data.sources import read_documents
from linearard_dist.data.tokens import TokenStream


@dataclass(frozen=True)
class HeldOut:
    tokens: np.ndarray
    conversations: list[list[dict[str, Any]]]  # the chats that the tokens hold in full, as messages

    @classmethod
    def of(cls, packed: Packed) -> "HeldOut":
        return cls(packed.ids, [messages for _, _, messages in packed.chats])


def read_held_out(sources: Sequence[str], column: str | None, tokenizer: Any, vocab_size: int, wanted: int) -> HeldOut:
    """The first `wanted` tokens, or as many as there are. Of a dataset with splits, those of `validation`."""
    data = validate(Data, {"source": list(sources), "column": column})
    stream = TokenStream(read_documents(data.source, data, data.validation_split), tokenizer, vocab_size)
    with progress.phase(f"Tokenising {', '.join(sources)}", wanted, "tokens") as phase:
        return HeldOut.of(stream.take_packed(wanted, phase))
