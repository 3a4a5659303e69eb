"""A run's token cache: its training and held-out tokens. Rank 0 saves it, and every rank samples from it.

tokens.npy, marks.npy               the ids and flags of all training samples, end to end
held_out.npy, held_out.marks.npy    those of the held-out text of the user's corpora
held_out.json                       the conversations in that text
text.json                           the manifest, which says what these files must hold and where it came from
"""

import contextlib
import dataclasses
import io
import itertools
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from linearard_dist.config.data import Data
from linearard_dist.config.schema import Recipe
from linearard_dist.data import sources
from linearard_dist.data.documents import Chat
from linearard_dist.data.held_out import HeldOut, read_corpus_held_out
from linearard_dist.data.overlap import drop_overlap
from linearard_dist.data.packed import Packed
from linearard_dist.data.samples import Sampler
from linearard_dist.data.tokenization import DocumentTokenizer
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.runs import atomic, migrate
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.formats import check_format

FORMAT = 2
READER_VERSION = 3  # raise it with any change that makes the same data give other tokens
MANIFEST = "text.json"
TRAINING = ("tokens.npy", "marks.npy")
HELD_OUT = ("held_out.npy", "held_out.marks.npy")
CHATS = "held_out.json"
_DAMAGED = (OSError, ValueError, EOFError)

log = logging.getLogger(__name__)


class Segment(pydantic.BaseModel):
    """The stages that one start added to the run. Its numbers count from the beginning of the run."""

    stages: int
    tokens: int
    fingerprint: str
    recipe: str | None = None  # the fingerprint of the recipe up to here
    streamed: bool = False  # see `migrate.to_sample_order`


class Manifest(pydantic.BaseModel):
    """The content of text.json."""

    format: int = FORMAT
    reader_version: int = READER_VERSION
    data: Data
    segments: list[Segment]
    vocabulary: Vocabulary | None = None
    directory: str | None = None  # where the relative paths in `data` start
    revisions: dict[str, str] = {}  # each Hub source, with its commit
    evaluation_only: list[str] = []
    held_out: dict[str, int] = {}  # tokens, by corpus
    held_out_asked: int = 0  # a corpus with fewer has no more
    held_out_fingerprint: str | None = None

    @property
    def is_reproducible(self) -> bool:
        """Whether this release's readers would make the same tokens from the same data."""
        return self.reader_version == READER_VERSION

    def pinned(self, data: Data) -> Data:
        """Return `data` with its Hub sources at the commits that the run began with."""
        return sources.relocated(data, lambda source: self.revisions.get(source, source))


@dataclass(frozen=True)
class TokenCache:
    """The tokens of a run, in memory."""

    manifest: Manifest
    training: Packed
    held_out: dict[str, Packed] = field(default_factory=dict)
    available: dict[str, int] = field(default_factory=dict)  # tokens in each corpus, if it has just been read

    @property
    def fingerprint(self) -> str:
        """Of the tokens that the run began with. Appended stages leave it as it is."""
        return self.manifest.segments[0].fingerprint

    def sampler(self, recipe: Recipe, target_length: int) -> Sampler:
        """Return the sampler over these tokens."""
        vocabulary = self.manifest.vocabulary or Vocabulary()
        streamed_ends = [segment.stages for segment in self.manifest.segments if segment.streamed]
        tokens = migrate.to_sample_order(self.training, recipe, streamed_ends, vocabulary.bos)
        return Sampler(recipe, tokens, vocabulary, target_length)

    def save(self, run: RunFolder) -> None:
        """Write the files. The manifest goes last: appended tokens still match the one that a crash would leave."""
        held_out = Packed.join(self.held_out.values())
        _save(run, TRAINING, self.training)
        _save(run, HELD_OUT, held_out)
        chats = [(start, stop, *chat) for start, stop, chat in held_out.chats]
        atomic.write_text(run.path / CHATS, json.dumps(chats, default=str))
        sizes = {name: len(packed) for name, packed in self.held_out.items()}
        manifest = self.manifest.model_copy(update={"held_out": sizes, "held_out_fingerprint": _fingerprint(held_out)})
        atomic.write_json(run.path / MANIFEST, manifest.model_dump(mode="json"))


def read_manifest(run: RunFolder) -> Manifest:
    """Return the content of the run's text.json."""
    path = run.local(run.path / MANIFEST)
    try:
        inferred = None if path.exists() else migrate.infer_token_manifest(run.path)
        stored = inferred or json.loads(path.read_bytes())
        check_format(stored, path, FORMAT)
        return Manifest.model_validate(migrate.upgrade_token_manifest(stored))
    except InputError:
        raise
    except (*_DAMAGED, KeyError, TypeError):
        raise InputError(f"{run.address(path)} is missing or damaged: restore it, or choose another output") from None


def load_sampler(run: RunFolder, recipe: Recipe, target_length: int) -> Sampler:
    """Return the sampler over the cache that rank 0 has saved at this start."""
    return TokenCache(read_manifest(run), _load(run, TRAINING)).sampler(recipe, target_length)


def load_training_ids(run: RunFolder) -> np.ndarray:
    """Return every token id that the run trains on."""
    try:
        return np.load(run.local(run.tokens), mmap_mode="r")
    except _DAMAGED:
        raise InputError(f"{run.address(run.tokens)} is missing or damaged: run the training command again") from None


def load_held_out(run: RunFolder, tokenizer: Any, vocab_size: int, wanted: int) -> dict[str, HeldOut]:
    """Return up to `wanted` held-out tokens of each of the user's corpora that has any.

    The cache holds only what the run's own evaluation needed. More is read from the data, with a warning if that fails.
    """
    manifest = read_manifest(run)
    cached = read_held_out(run, manifest) or {}
    result = {}
    for name in manifest.data.user_corpora:
        text = cached.get(name)
        if text is None or (len(text) < wanted and _may_have_more(manifest, name)):
            try:
                text = _read_more(run, manifest, name, text, DocumentTokenizer(tokenizer, vocab_size), wanted)
            except InputError as error:
                state = "has lost the" if text is None else f"keeps fewer than the {wanted:,} wanted"
                log.warning("%s %s held-out tokens of %s, and cannot read more: %s", run.location, state, name, error)
        if text and wanted:
            result[name] = HeldOut.of(text[:wanted])
    return result


def _may_have_more(manifest: Manifest, name: str) -> bool:
    return manifest.held_out[name] >= manifest.held_out_asked or not manifest.is_reproducible


def _read_more(
    run: RunFolder, manifest: Manifest, name: str, cached: Packed | None, tokenizer: DocumentTokenizer, wanted: int
) -> Packed:
    # Relative paths start where the run started, or where that folder lies now if the run was moved along with it.
    depth = len(Path(run.read_recipe().output).parts)
    folders = [Path(manifest.directory or "."), *run.path.resolve().parents[depth - 1 : depth]]

    def locate(source: str) -> str:
        found = (sources.seen_from(folder, source) for folder in folders)
        return next((path for path in found if path != source), source)

    corpus = sources.relocated(manifest.pinned(manifest.data), locate).corpora[name]
    fresh = read_corpus_held_out(
        name, corpus, name in manifest.evaluation_only, tokenizer, wanted, load_training_ids(run)
    )
    if cached is None:
        return fresh
    if manifest.is_reproducible and not np.array_equal(fresh.ids[: len(cached)], cached.ids):
        raise InputError("the data has changed")
    return max(cached, fresh, key=len)


def read_training(run: RunFolder, manifest: Manifest) -> Packed | None:
    """Return the tokens of the manifest's segments, or None if a file is missing or damaged."""
    last = manifest.segments[-1]
    with contextlib.suppress(*_DAMAGED):
        training = Packed.join([_load(run, TRAINING)[: last.tokens]])  # a copy, since `save` replaces the files
        if training.fingerprint == last.fingerprint:
            return training
    return None


def read_held_out(run: RunFolder, manifest: Manifest) -> dict[str, Packed] | None:
    """Return the held-out text by corpus, or None if a file is missing or damaged."""
    try:
        text = Packed.join([_load(run, HELD_OUT)])
        chats = run.local(run.path / CHATS)
        if chats.exists():
            text = dataclasses.replace(text, chats=_parse_chats(chats))
    except _DAMAGED:
        return None
    if manifest.held_out_fingerprint not in (None, _fingerprint(text)):
        return None
    bounds = itertools.pairwise(itertools.accumulate(manifest.held_out.values(), initial=0))
    corpora = {name: text[start:stop] for name, (start, stop) in zip(manifest.held_out, bounds, strict=True)}
    if not manifest.is_reproducible and run.local(run.tokens).exists():  # it may have been split off by another rule
        return dict(zip(corpora, drop_overlap(list(corpora.values()), load_training_ids(run)), strict=True))
    return corpora


def _parse_chats(path: Path) -> tuple[tuple[int, int, Chat], ...]:
    return tuple((start, stop, Chat(*fields)) for start, stop, *fields in json.loads(path.read_bytes()))


def _fingerprint(held_out: Packed) -> str:
    return f"{held_out.fingerprint}-{len(held_out.chats)}"


def _load(run: RunFolder, names: tuple[str, str]) -> Packed:
    """Memory-map the ids and the flags. Without a file of flags, none is set."""
    ids_path, flags_path = (run.local(run.path / name) for name in names)
    ids = np.load(ids_path, mmap_mode="r")
    if flags_path.exists():
        return Packed(ids, np.load(flags_path, mmap_mode="r"))
    return Packed(ids, np.broadcast_to(np.uint8(0), len(ids)))


def _save(run: RunFolder, names: tuple[str, str], packed: Packed) -> None:
    for name, array in zip(names, (packed.ids, packed.flags), strict=True):
        encoded = io.BytesIO()  # numpy's own writer reports a full disk without its error number
        np.save(encoded, array)
        with atomic.replacing(run.path / name) as temporary:
            temporary.write_bytes(encoded.getbuffer())
