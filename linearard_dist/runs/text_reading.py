"""Reading a run's text from its data: at a start, and again for an evaluation that wants more."""

import contextlib
import dataclasses
import itertools
from functools import partial
from pathlib import Path
from typing import Any

from linearard_dist.config.data import Data
from linearard_dist.config.schema import Recipe
from linearard_dist.data import hub
from linearard_dist.data.checks import check_data
from linearard_dist.data.corpora import draw_corpora, evaluation_only
from linearard_dist.data.packed import Packed
from linearard_dist.data.sources import (
    all_sources,
    installation,
    on_hub,
    read_documents,
    relocated,
    seen_from,
    validation_sources,
)
from linearard_dist.data.tokens import Vocabulary, read_source
from linearard_dist.errors import InputError
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.text_files import Leg, Record, Text

FINGERPRINT_VERSION = 2  # raise it with any change that makes the same data give other tokens


def read_text(recipe: Recipe, before: Record | None, tokenizer: Any, vocab_size: int, held_out_tokens: int) -> Text:
    """Stages that `before` does not cover become a leg of their own."""
    check_data(recipe, tokenizer, vocab_size)
    legs, known = _legs(recipe, before.legs if before else [], held_out_tokens), before.revisions if before else {}
    revisions = {name: known.get(name) or hub.pin(name) for name in filter(on_hub, all_sources(recipe.data))}
    data = relocated(recipe.data, lambda source: revisions.get(source, source))
    if data.corpora:
        pinned = recipe.model_copy(update={"data": data})
        found = draw_corpora(pinned, [leg.stages for leg in legs], tokenizer, vocab_size, held_out_tokens)
    else:
        gaps = [(earlier.tokens, leg.gap) for earlier, leg in itertools.pairwise(legs)]
        found = read_source(data, tokenizer, vocab_size, recipe.tokens, held_out_tokens, gaps)
    record = Record(
        version=FINGERPRINT_VERSION,
        data=recipe.data,
        legs=[leg.model_copy(update={"fingerprint": found.training[: leg.tokens].fingerprint}) for leg in legs],
        directory=str(Path.cwd()),
        revisions=revisions,
        installed=installation(recipe.data),
        evaluation_only=evaluation_only(recipe),
        held_out_asked=held_out_tokens,
    )
    vocabulary = _vocabulary(tokenizer, vocab_size, found.pretokenized)
    return Text(record, vocabulary, found.training, found.reserved, found.available)


def continues(text: Text, record: Record) -> bool:
    """Whether `text` begins with the tokens that `record` describes."""
    return text.training[: record.legs[-1].tokens].fingerprint == record.legs[-1].fingerprint


def read_more_held_out(
    run: RunFolder, record: Record, tokenizer: Any, vocab_size: int, wanted: int
) -> dict[str, Packed]:
    """From where the run started, or where that folder lies now if the run was moved along with it, or from here."""
    recipe, errors = run.read_recipe(), []
    depth = len(Path(recipe.output).parts)
    began = [Path(record.directory)] if record.directory else []
    folders = [*began, *run.path.resolve().parents[depth - 1 : depth], Path.cwd()]
    placed = [relocated(record.data, partial(seen_from, folder)) for folder in folders]
    for data in (data for index, data in enumerate(placed) if data not in placed[:index]):
        then = recipe.model_copy(update={"data": data, "stages": recipe.stages[: record.legs[-1].stages]})
        try:
            text = read_text(then, record, tokenizer, vocab_size, max(wanted, record.held_out_asked))
        except InputError as error:
            errors.append(error)
            continue
        if continues(text, record) and record.matches(text.reserved):
            return text.reserved
        errors.append(InputError("the data has changed"))
    raise errors[0]


def unrecorded_vocabulary(data: Data, tokenizer: Any, vocab_size: int) -> Vocabulary:
    """For a run of the first release, which did not note whether its data was token ids."""
    first = None
    with contextlib.suppress(InputError):
        first = next(read_documents(data.source, data, data.split), None)
    return _vocabulary(tokenizer, vocab_size, first is not None and isinstance(first.content, list))


def _vocabulary(tokenizer: Any, vocab_size: int, pretokenized: bool) -> Vocabulary:
    vocabulary = Vocabulary.of(tokenizer, vocab_size)
    return dataclasses.replace(vocabulary, bos=None) if pretokenized else vocabulary


def _legs(recipe: Recipe, legs: list[Leg], held_out_tokens: int) -> list[Leg]:
    if legs and legs[-1].stages == len(recipe.stages):
        return legs
    held_out_follows = bool(legs) and not (recipe.data.corpora or validation_sources(recipe.data))
    gap = max(held_out_tokens - sum(leg.gap for leg in legs), 0) if held_out_follows else 0
    return [*legs, Leg(stages=len(recipe.stages), tokens=recipe.tokens, gap=gap)]
