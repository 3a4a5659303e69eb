"""A run's tokenised text: read once, kept in the run folder, and turned into samples by every rank."""

import dataclasses
import io
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from linearard_dist.config.schema import Recipe
from linearard_dist.data.samples import Sampler
from linearard_dist.data.tokens import Corpus, Vocabulary, build_corpus
from linearard_dist.errors import InputError
from linearard_dist.runs import atomic
from linearard_dist.runs.folder import RunFolder

FINGERPRINT_VERSION = 1


@dataclass(frozen=True)
class Text:
    corpus: Corpus
    vocabulary: Vocabulary

    @property
    def fingerprint(self) -> str:
        return self.corpus.fingerprint

    def save(self, run: RunFolder) -> None:
        atomic.write_json(run.path / "text.json", {"vocabulary": dataclasses.astuple(self.vocabulary)})
        for path, tokens in ((run.tokens, self.corpus.train), (run.held_out, self.corpus.held_out)):
            if len(tokens) or not path.exists():
                encoded = io.BytesIO()  # numpy's own writer reports a full disk without its error number
                np.save(encoded, tokens)
                with atomic.replacing(path) as draft:
                    draft.write_bytes(encoded.getbuffer())


def settle_text(run: RunFolder, recipe: Recipe, tokenizer: Any, vocab_size: int, held_out_tokens: int) -> Text:
    """The text for `recipe`. Writes nothing, and refuses data other than a run with progress began with."""
    corpus = build_corpus(recipe.data, tokenizer, vocab_size, recipe.tokens, held_out_tokens)
    if run.has_progress() and corpus.fingerprint != run.read_manifest()["fingerprints"]["data"]:
        raise InputError(
            f"data: this is not the data that the run in {run.path} began with. "
            "Choose another output, or restore the data to resume"
        )
    vocabulary = Vocabulary.of(tokenizer, vocab_size)
    return Text(corpus, dataclasses.replace(vocabulary, bos=None) if corpus.pretokenized else vocabulary)


def load_vocabulary(run: RunFolder) -> Vocabulary:
    return Vocabulary(*json.loads((run.path / "text.json").read_text())["vocabulary"])


def load_sampler(run: RunFolder, recipe: Recipe, target_length: int) -> Sampler:
    return Sampler(recipe, run.load_tokens(), load_vocabulary(run), target_length)
