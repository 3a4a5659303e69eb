"""A run's tokenised text: settled by one rank, kept in the run folder, and turned into samples by every rank."""

import logging
from pathlib import Path
from typing import Any

from linearard_dist.config.data import Data
from linearard_dist.config.schema import Recipe
from linearard_dist.data.corpora import evaluation_only
from linearard_dist.data.held_out import HeldOut
from linearard_dist.data.samples import Sampler
from linearard_dist.data.sources import BUILT_IN, all_sources, installation, local_files, relocated
from linearard_dist.data.tokens import Vocabulary, check_held_out
from linearard_dist.errors import InputError
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.text_files import RECORD, Record, Text, read_marks, read_record, read_reserved, read_training
from linearard_dist.runs.text_reading import (
    FINGERPRINT_VERSION,
    continues,
    read_more_held_out,
    read_text,
    unrecorded_vocabulary,
)

log = logging.getLogger(__name__)


def settle_text(run: RunFolder, recipe: Recipe, tokenizer: Any, vocab_size: int, held_out_tokens: int) -> Text:
    """The text for `recipe`. Writes nothing, and refuses data other than a run with progress began with."""
    if run.has_progress():
        text = _resumed(run, recipe, tokenizer, vocab_size, held_out_tokens)
    else:
        text = read_text(recipe, None, tokenizer, vocab_size, held_out_tokens)
    check_held_out(recipe.data, text.reserved, held_out_tokens)
    return text


def load_vocabulary(run: RunFolder) -> Vocabulary:
    vocabulary = read_record(run).vocabulary
    if vocabulary is None:
        raise InputError(f"{run.path} has no {RECORD}: resume the run, which writes one")
    return vocabulary


def load_sampler(run: RunFolder, recipe: Recipe, target_length: int) -> Sampler:
    legs = [leg.stages for leg in read_record(run).legs]
    return Sampler(recipe, run.load_tokens(), load_vocabulary(run), target_length, read_marks(run), legs)


def load_held_out(run: RunFolder, tokenizer: Any, vocab_size: int, wanted: int) -> dict[str, HeldOut]:
    """Up to `wanted` tokens of each corpus. A run keeps only what its own evaluation needed; its data has more."""
    record = read_record(run)
    kept = read_reserved(run, record)
    if kept is None or any(record.held_out_asked <= len(packed) < wanted for packed in kept.values()):
        try:
            kept = read_more_held_out(run, record, tokenizer, vocab_size, wanted)
        except InputError as error:
            state = f"keeps fewer than the {wanted:,} held-out tokens wanted" if kept else "has lost its held-out text"
            log.warning("%s %s, and its data cannot make up for that: %s", run.path, state, error)
    return {name: HeldOut.of(packed[:wanted]) for name, packed in (kept or {}).items() if len(packed[:wanted])}


def _resumed(run: RunFolder, recipe: Recipe, tokenizer: Any, vocab_size: int, held_out_tokens: int) -> Text:
    record = _record_for(run, recipe)
    grows = record.legs[-1].stages < len(recipe.stages)
    cannot_change = recipe.data == record.data and set(all_sources(recipe.data)) <= {*record.revisions, *BUILT_IN}
    needs_no_reading = cannot_change and not grows and held_out_tokens <= record.held_out_asked
    if needs_no_reading and record.vocabulary and (own := _own_text(run, record, record.vocabulary)):
        return own
    try:
        text = read_text(recipe, record, tokenizer, vocab_size, max(held_out_tokens, record.held_out_asked))
    except InputError as error:
        if grows or (cannot_change and record.version == FINGERPRINT_VERSION):  # too little text, or no network
            raise
        remedy = str(error)
    else:
        if continues(text, record):
            return text
        remedy = "Choose another output, or restore the data to resume"
    if _only_readers_changed(run, recipe.data, record):
        return _as_first_read(run, recipe, record, tokenizer, vocab_size)
    raise _other_data(run, record, remedy)


def _record_for(run: RunFolder, recipe: Recipe) -> Record:
    """The run's record, without the legs of stages that were added and taken away again."""
    record = read_record(run)
    record.legs = [leg for leg in record.legs if leg.stages <= len(recipe.stages)]
    if not record.legs:
        raise _other_data(run, record, "The recipe has fewer stages than it had")
    if opened := sorted(set(record.evaluation_only) & recipe.data.readings.keys() - set(evaluation_only(recipe))):
        raise InputError(
            f"data.corpora.{opened[0]}: the run in {run.path} holds all of this corpus out, so it cannot train on it. "
            "Leave it at weight 0, or choose another output"
        )
    return record


def _own_text(run: RunFolder, record: Record, vocabulary: Vocabulary) -> Text | None:
    training, reserved = read_training(run, record.legs[-1]), read_reserved(run, record)
    return None if training is None or reserved is None else Text(record, vocabulary, training, reserved)


def _only_readers_changed(run: RunFolder, data: Data, record: Record) -> bool:
    """Older readers cannot be run again, so the data counts as unchanged if it has its names and is no newer."""

    def names(section: Data) -> Data:
        return relocated(section, lambda source: Path(source).name)

    same_readers = record.version >= FINGERPRINT_VERSION and record.installed == installation(data)
    if same_readers or names(data) != names(record.data):
        return False
    files = [path for reading in data.readings.values() for path in local_files(reading.source, reading.split)]
    return not run.tokens.exists() or all(path.stat().st_mtime <= run.tokens.stat().st_mtime for path in files)


def _as_first_read(run: RunFolder, recipe: Recipe, record: Record, tokenizer: Any, vocab_size: int) -> Text:
    differently = f"this installation reads the data of {run.path} differently from the one that began the run"
    if record.legs[-1].stages < len(recipe.stages):
        raise InputError(f"stages: {differently}, so it cannot tell which text is fresh. Start a new run")
    own = _own_text(run, record, record.vocabulary or unrecorded_vocabulary(recipe.data, tokenizer, vocab_size))
    if own is None:
        raise InputError(
            f"{run.tokens} or {run.held_out.name} is missing or damaged, and cannot be rebuilt: {differently}. "
            "Restore the file, or choose another output"
        )
    log.warning("Going on with the run's own tokens, since %s", differently)
    return own


def _other_data(run: RunFolder, record: Record, remedy: str) -> InputError:
    if record.version < FINGERPRINT_VERSION:
        remedy += f". If the data was only copied, `touch {run.tokens}` lets the run go on with its own tokens"
    return InputError(f"data: this is not the data that the run in {run.path} began with. {remedy}")
