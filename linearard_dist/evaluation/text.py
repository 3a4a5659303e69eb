"""The text that `linearard eval` measures on: never any that the run was trained on."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from linearard_dist.config.data import Data
from linearard_dist.config.reader import validate
from linearard_dist.data.sources import BUILT_IN_TEXT, read_documents
from linearard_dist.data.tokens import MIN_HELD_OUT, TokenStream, build_corpus
from linearard_dist.errors import InputError
from linearard_dist.runs.folder import RunFolder


def held_out_text(
    run: RunFolder | None, sources: Sequence[str], column: str | None, tokenizer: Any, vocab_size: int, wanted: int
) -> np.ndarray:
    """From `sources`, else from the run, else Python's manual. It may have fewer than `wanted` tokens."""
    if run and not sources:
        text = _of_run(run, tokenizer, vocab_size, wanted)
        if len(text) >= MIN_HELD_OUT:
            return text
        if tokenizer is None or BUILT_IN_TEXT in run.read_recipe().data.source:
            raise InputError(f"--data: {run.path} has no held-out text: give text that the model was not trained on")
        print(f"Warning: {run.path} has no held-out text, so Python's manual is used. See --data", file=sys.stderr)
    data = validate(Data, {"source": list(sources) or BUILT_IN_TEXT, "column": column})
    text = TokenStream(read_documents(data.source, data, data.validation_split), tokenizer, vocab_size).take(wanted)
    if len(text) < MIN_HELD_OUT:
        raise InputError(f"--data: there are only {len(text)} tokens, and the least is {MIN_HELD_OUT}: give more text")
    return text


def _of_run(run: RunFolder, tokenizer: Any, vocab_size: int, wanted: int) -> np.ndarray:
    """A run keeps only what its own evaluation needed. More comes from its data, if that is still there unchanged."""
    kept, recipe = run.load_held_out(), run.read_recipe()
    if len(kept) < wanted:
        with contextlib.suppress(InputError):
            corpus = build_corpus(recipe.data, tokenizer, vocab_size, recipe.tokens, wanted)
            if corpus.fingerprint == run.read_manifest()["fingerprints"]["data"] and len(corpus.held_out) > len(kept):
                return corpus.held_out
    return kept
