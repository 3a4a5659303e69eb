"""The files in which a run keeps its text, and the record that says what they must hold."""

import contextlib
import io
import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydantic

from linearard_dist.config.data import SOURCE, Data
from linearard_dist.data.packed import Packed
from linearard_dist.data.samples import leg_lengths
from linearard_dist.data.tokens import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.runs import atomic
from linearard_dist.runs.folder import CHATS, MARKS, RECORD, RunFolder

FORMAT = 1
_DAMAGED = (OSError, ValueError, EOFError)


class Leg(pydantic.BaseModel):
    """The stages that one start added. Its numbers count from the beginning of the run."""

    stages: int
    tokens: int
    fingerprint: str = ""
    gap: int = 0  # tokens of `data.source` just before it, which were already held out


class Record(pydantic.BaseModel):
    format: int = FORMAT
    version: int  # of the readers
    data: Data
    legs: list[Leg]
    vocabulary: Vocabulary | None = None
    directory: str | None = None  # where relative paths began
    revisions: dict[str, str] = {}  # each Hub source, with its commit
    installed: str = ""  # the versions that built-in text came from
    evaluation_only: list[str] = []
    held_out: dict[str, int] = {}  # tokens, by corpus
    held_out_asked: int = 0  # a corpus with fewer has no more
    held_out_fingerprint: str | None = None

    def matches(self, reserved: dict[str, Packed]) -> bool:
        """Whether this held-out text begins with what the run kept."""
        kept = Packed.join(reserved[name][:size] for name, size in self.held_out.items())
        return self.held_out_fingerprint in (None, _held_out_fingerprint(kept))


@dataclass(frozen=True)
class Text:
    record: Record
    vocabulary: Vocabulary
    training: Packed
    reserved: dict[str, Packed]  # the held-out text, by corpus
    available: dict[str, int] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """Of the text that the run began with. Further stages leave it as it is."""
        return self.record.legs[0].fingerprint

    def save(self, run: RunFolder) -> None:
        """The record goes first: after a crash, the next start rebuilds whatever does not match it."""
        held_out = Packed.join(self.reserved.values())
        contents = {
            "vocabulary": self.vocabulary,
            "held_out": {name: len(packed) for name, packed in self.reserved.items()},
            "held_out_fingerprint": _held_out_fingerprint(held_out),
        }
        atomic.write_json(run.path / RECORD, self.record.model_copy(update=contents).model_dump(mode="json"))
        _save(run.tokens, self.training.ids)
        _save(run.held_out, held_out.ids)
        if self.training.marks.any():
            _save(run.path / MARKS, self.training.marks)
        else:
            atomic.remove(run.path / MARKS)
        if held_out.chats:
            atomic.write_text(run.path / CHATS, json.dumps(held_out.chats, default=str))
        else:
            atomic.remove(run.path / CHATS)


def read_record(run: RunFolder) -> Record:
    path = run.path / RECORD
    if not path.exists():
        return _first_release(run)
    try:
        stored = json.loads(path.read_bytes())
        record = Record.model_validate(stored) if stored["format"] <= FORMAT else None
    except (*_DAMAGED, KeyError, TypeError):
        raise InputError(f"{path} is damaged: restore it, or choose another output") from None
    if record is None:
        raise InputError(f"{path} has format {stored['format']}, and this release reads up to {FORMAT}: upgrade")
    return record


def _first_release(run: RunFolder) -> Record:
    """It kept no record. A start that crashed may have added stages to its recipe, so its tokens say where it ends."""
    recipe, tokens, held_out = run.read_recipe(), _load(run.tokens), _load(run.held_out)
    ends = np.cumsum([lengths.sum() for lengths in leg_lengths(recipe, range(1, len(recipe.stages) + 1))]).tolist()
    stages = ends.index(len(tokens)) + 1 if tokens is not None and len(tokens) in ends else len(ends)
    leg = Leg(stages=stages, tokens=ends[stages - 1], fingerprint=run.read_manifest()["fingerprints"]["data"])
    record = Record(version=1, data=recipe.data, legs=[leg], held_out={SOURCE: 0})
    if held_out is not None:
        record.held_out[SOURCE] = record.held_out_asked = len(held_out)
        record.held_out_fingerprint = _held_out_fingerprint(Packed.of(held_out))
    return record


def read_marks(run: RunFolder) -> np.ndarray | None:
    return np.load(run.path / MARKS, mmap_mode="r") if (run.path / MARKS).exists() else None


def read_training(run: RunFolder, leg: Leg) -> Packed | None:
    """Up to the end of `leg`. None if a file is missing or damaged."""
    ids, marks = _load(run.tokens), _load(run.path / MARKS)
    if ids is None:
        return None
    packed = (Packed.of(ids) if marks is None else Packed(ids, marks))[: leg.tokens]
    return packed if packed.fingerprint == leg.fingerprint else None


def read_reserved(run: RunFolder, record: Record) -> dict[str, Packed] | None:
    """The held-out text by corpus. None if a file is missing or damaged."""
    ids, chats = _load(run.held_out), []
    if ids is None:
        return None
    with contextlib.suppress(*_DAMAGED):
        chats = json.loads((run.path / CHATS).read_bytes())
    packed = Packed(ids, np.zeros(len(ids), np.uint8), tuple(chats))
    bounds = itertools.pairwise(itertools.accumulate(record.held_out.values(), initial=0))
    reserved = {name: packed[start:stop] for name, (start, stop) in zip(record.held_out, bounds, strict=True)}
    return reserved if record.matches(reserved) else None


def _held_out_fingerprint(packed: Packed) -> str:
    return f"{Packed.of(packed.ids).fingerprint}-{len(packed.chats)}"


def _load(path: Path) -> np.ndarray | None:
    try:
        return np.load(path)
    except _DAMAGED:
        return None


def _save(path: Path, array: np.ndarray) -> None:
    encoded = io.BytesIO()  # numpy's own writer reports a full disk without its error number
    np.save(encoded, array)
    with atomic.replacing(path) as draft:
        draft.write_bytes(encoded.getbuffer())
