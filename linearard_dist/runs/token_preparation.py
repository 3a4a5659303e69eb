"""Builds the token cache with which a recipe starts a run, or decides how much of a run's own cache it may go on with.

A run that has made progress must keep its tokens, so its data is checked for changes.
"""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from linearard_dist.config.data import Corpus, Data, corpus_key
from linearard_dist.config.schema import Recipe
from linearard_dist.data import hub, sources
from linearard_dist.data.file_discovery import SYNTHETIC_FILES
from linearard_dist.data.held_out import MIN_HELD_OUT, NO_TRAINING, read_corpus_held_out
from linearard_dist.data.mixture import choose_corpora
from linearard_dist.data.packed import Packed
from linearard_dist.data.samples import sample_lengths
from linearard_dist.data.source_checks import check_data
from linearard_dist.data.tokenization import DocumentTokenizer
from linearard_dist.data.training_tokens import draw_training_tokens, evaluation_only
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.runs import identity
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.token_cache import (
    TRAINING,
    Manifest,
    Segment,
    TokenCache,
    read_held_out,
    read_manifest,
    read_training,
)

log = logging.getLogger(__name__)


def build(recipe: Recipe, tokenizer: Any, vocab_size: int, before: Manifest | None = None) -> TokenCache:
    """Draw the training tokens of `recipe` from its data, in the segments of `before` and one more if it has grown."""
    check_data(recipe, tokenizer, vocab_size)
    known = before.revisions if before else {}
    on_hub = filter(sources.on_hub, sources.all_sources(recipe.data))
    manifest = Manifest(
        data=recipe.data,
        segments=[],
        vocabulary=Vocabulary.of(tokenizer, vocab_size),
        directory=str(Path.cwd()),
        revisions={source: known.get(source) or hub.pin(source) for source in on_hub},
        evaluation_only=evaluation_only(recipe),
    )
    ends = sorted({len(recipe.stages), *(segment.stages for segment in (before.segments if before else []))})
    pinned = recipe.model_copy(update={"data": manifest.pinned(recipe.data)})
    training, available = draw_training_tokens(pinned, ends, tokenizer, vocab_size)
    manifest.segments = [_segment(recipe, stages, training) for stages in ends]
    return TokenCache(manifest, training, available=available)


def prepare(run: RunFolder, recipe: Recipe, tokenizer: Any, vocab_size: int, held_out_tokens: int) -> TokenCache:
    """Return the cache with which `recipe` starts or continues `run`. Nothing is written.

    Args:
        run: the output folder, which may be new.
        recipe: the data and the stages.
        tokenizer: the model's, or None if it has none.
        vocab_size: the model's.
        held_out_tokens: how many the job's evaluation wants from each corpus.

    Raises:
        InputError: the data is unreadable or too small, or is not the data that the run began with.
    """
    if not run.has_progress():
        return _with_held_out(build(recipe, tokenizer, vocab_size), tokenizer, vocab_size, held_out_tokens)

    before = _manifest_to_continue(run, recipe)
    held_out_tokens = max(held_out_tokens, before.held_out_asked)
    cached = read_training(run, before)
    if cached is None or _must_read_data(before, recipe):
        cache = _rebuild(run, recipe, before, cached, tokenizer, vocab_size)
        return _with_held_out(cache, tokenizer, vocab_size, held_out_tokens)

    if not before.is_reproducible:
        log.warning("Going on with the run's own tokens, since an earlier release read its data")
    manifest = before.model_copy(update={"data": recipe.data, "directory": str(Path.cwd())})
    manifest.vocabulary = before.vocabulary or Vocabulary.of(tokenizer, vocab_size)
    manifest.evaluation_only = evaluation_only(recipe)
    held_out = read_held_out(run, before)
    same_held_out = recipe.data.user_corpora == before.data.user_corpora
    if held_out is not None and same_held_out and held_out_tokens == before.held_out_asked:
        return TokenCache(manifest, cached, held_out)
    return _with_held_out(TokenCache(manifest, cached), tokenizer, vocab_size, held_out_tokens)


def _segment(recipe: Recipe, stages: int, training: Packed) -> Segment:
    tokens = int(sample_lengths(recipe.stages[:stages]).sum())
    fingerprint = training[:tokens].fingerprint
    return Segment(stages=stages, tokens=tokens, fingerprint=fingerprint, recipe=_recipe_fingerprint(recipe, stages))


def _recipe_fingerprint(recipe: Recipe, stages: int) -> str:
    return identity.fingerprint(identity.first_stages(recipe, stages))


def _with_held_out(cache: TokenCache, tokenizer: Any, vocab_size: int, wanted: int) -> TokenCache:
    manifest = cache.manifest.model_copy(update={"held_out_asked": wanted})
    encoder = DocumentTokenizer(tokenizer, vocab_size)
    held_out = {}
    for name, corpus in manifest.pinned(manifest.data).user_corpora.items():
        read = functools.partial(read_corpus_held_out, name, corpus, name in manifest.evaluation_only, encoder)
        held_out[name] = read(wanted, cache.training.ids)
        if len(held_out[name]) >= min(wanted, MIN_HELD_OUT):
            continue
        key = corpus_key(name, "validation")
        if len(read(MIN_HELD_OUT, NO_TRAINING)) < MIN_HELD_OUT:
            raise InputError(
                f"{key}: evaluation wants {wanted:,} tokens that training does not see, and there are "
                f"{len(held_out[name]):,}. Set {key}, add data, or set eval.enabled=false"
            )
    return dataclasses.replace(cache, manifest=manifest, held_out=held_out)


def _manifest_to_continue(run: RunFolder, recipe: Recipe) -> Manifest:
    """The run's manifest, without the segments of stages that were appended, and then changed or taken away."""
    manifest = read_manifest(run)
    frozen = run.frozen_stages(recipe) or len(recipe.stages)
    manifest.segments = [
        segment
        for segment in manifest.segments
        if segment.stages <= frozen or segment.recipe == _recipe_fingerprint(recipe, segment.stages)
    ]
    if not manifest.segments:
        raise _other_data(run, "The recipe has fewer stages than it had")
    for name in manifest.evaluation_only:
        if name in recipe.data.corpora and name not in evaluation_only(recipe):
            raise InputError(
                f"data.corpora.{name}: the run in {run.location} holds all of this corpus out, so it cannot train on "
                "it. Leave it at weight 0, or choose another output"
            )
    return manifest


def _must_read_data(before: Manifest, recipe: Recipe) -> bool:
    """Data is read again for appended stages, and to notice a change wherever one could be noticed."""
    if before.segments[-1].stages < len(recipe.stages):
        return True
    if not before.is_reproducible:
        return not _same_corpora(before.data, recipe.data)
    return not _cannot_have_changed(before, recipe.data)


def _cannot_have_changed(before: Manifest, data: Data) -> bool:
    """Whether the keys are the same, and every source is pinned on the Hub, built in, or generated by a teacher."""
    synthetic = {source for source in sources.all_sources(data) if Path(source).match(SYNTHETIC_FILES)}
    if not set(sources.all_sources(data)) <= {*before.revisions, *sources.BUILT_IN, *synthetic}:
        return False
    return sources.relocated(data, _without_run_folder) == sources.relocated(before.data, _without_run_folder)


def _without_run_folder(source: str) -> str:
    """Synthetic text moves with its run. The name of its file says what it was generated from."""
    return Path(source).name if Path(source).match(SYNTHETIC_FILES) else source


def _same_corpora(before: Data, now: Data) -> bool:
    """Whether the corpora that have a weight are the same by their keys, in whichever folder their files are."""

    def keys(corpus: Corpus) -> tuple[Any, ...]:
        file_names = [Path(source).name for source in corpus.source]
        return file_names, corpus.weight, corpus.column, corpus.subset, corpus.split

    def weighted(data: Data) -> dict[str, tuple[Any, ...]]:
        return {name: keys(corpus) for name, corpus in data.corpora.items() if corpus.weight}

    return weighted(before) == weighted(now)


def _rebuild(
    run: RunFolder, recipe: Recipe, before: Manifest, cached: Packed | None, tokenizer: Any, vocab_size: int
) -> TokenCache:
    """Read the data again. The `cached` tokens take its place where an upgrade explains why they differ."""
    last = before.segments[-1]
    try:
        fresh = build(recipe, tokenizer, vocab_size, before)
    except InputError as error:
        if last.stages < len(recipe.stages) or _cannot_have_changed(before, recipe.data):
            raise  # too little text, or no network
        raise _other_data(run, str(error)) from None
    if fresh.training[: last.tokens].fingerprint == last.fingerprint:
        return fresh

    if not _same_corpora(before.data, recipe.data):
        raise _other_data(run, "Choose another output, or restore the data to resume")
    if cached is None:
        raise InputError(
            f"{run.address(run.tokens)} or {TRAINING[1]} is missing or damaged, and the data no longer gives the same "
            "tokens. Restore the file, or choose another output"
        )
    if before.is_reproducible and not _only_built_in_text_differs(recipe, cached, fresh.training):
        raise _other_data(run, "Choose another output, or restore the data to resume")

    log.warning("Going on with the run's own tokens, since an upgrade has changed how its data is read")
    training = Packed.join([cached, fresh.training[last.tokens :]])
    segments = list(before.segments)
    if last.stages < len(recipe.stages):
        segments.append(_segment(recipe, len(recipe.stages), training))
    kept = {"segments": segments, "reader_version": before.reader_version}
    if before.vocabulary:
        kept["vocabulary"] = before.vocabulary
    return TokenCache(fresh.manifest.model_copy(update=kept), training, available=fresh.available)


def _only_built_in_text_differs(recipe: Recipe, cached: Packed, fresh: Packed) -> bool:
    """Built-in text comes from Python and from installed packages, so any upgrade changes it."""
    ends = sample_lengths(recipe.stages).cumsum()
    fresh = fresh[: len(cached)]
    different_tokens = np.flatnonzero((cached.ids != fresh.ids) | (cached.flags != fresh.flags))
    corpus_of_sample = choose_corpora(recipe)
    names = {corpus_of_sample[sample] for sample in np.unique(ends.searchsorted(different_tokens, side="right"))}
    return all(set(recipe.data.corpora[name].source) <= set(sources.BUILT_IN) for name in names)


def _other_data(run: RunFolder, remedy: str) -> InputError:
    return InputError(f"data: this is not the data that the run in {run.location} began with. {remedy}")
