"""`linearard preview`: prints a recipe's samples as the student gets them, and each corpus's share of them."""

import collections
import contextlib
import itertools
import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from linearard_dist.config.schema import Recipe
from linearard_dist.data.mixture import choose_corpora
from linearard_dist.data.row_parser import IGNORED_LABEL
from linearard_dist.data.samples import Sample, Sampler
from linearard_dist.errors import InputError, printable
from linearard_dist.models import hub
from linearard_dist.models.spec import read_spec
from linearard_dist.runs import token_preparation
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.token_cache import TokenCache

SHOWN_PER_CORPUS = 2
SHOWN_TOKENS = 400
LOSS_START = "⟦"
LOSS_END = "⟧"
BOUNDARY = "‖"


class _Example(NamedTuple):
    step: int
    corpus: str
    sample: Sample
    loss_mask: np.ndarray  # [T] bool


def preview(recipe: Recipe, run: RunFolder, as_json: bool, pending: Collection[str] = ()) -> Iterator[str]:
    """Yield the lines to print. Loads no weights and writes nothing.

    Args:
        recipe: what to show.
        run: its output. If the recipe would continue a run there, the samples are that run's.
        as_json: a JSON line for every sample, in place of a summary and a few examples.
        pending: synthetic corpora that have only placeholder text so far.
    """
    spec = read_spec(recipe)
    tokenizer = hub.load_tokenizer(recipe.model, recipe.trust_remote_code)
    cache = _tokens(recipe, run, tokenizer, spec.vocab_size)
    examples = _examples(recipe, cache.sampler(recipe, spec.target_length))
    if as_json:
        yield from (_json_line(example, pending) for example in examples)
    else:
        yield from _summary(recipe, examples, cache.available, tokenizer, pending)


def _tokens(recipe: Recipe, run: RunFolder, tokenizer: Any, vocab_size: int) -> TokenCache:
    if run.has_progress():
        with contextlib.suppress(InputError):
            run.check_recipe(recipe)
            return token_preparation.prepare(run, recipe, tokenizer, vocab_size, held_out_tokens=0)
    return token_preparation.build(recipe, tokenizer, vocab_size)


def _examples(recipe: Recipe, sampler: Sampler) -> Iterator[_Example]:
    """Every sample, in the order of training. Skipped positions change no token, so they are left out."""
    corpora = enumerate(choose_corpora(recipe))
    stage_of_step = (stage for stage in recipe.stages for _ in range(stage.steps))
    for step, stage in enumerate(stage_of_step, 1):
        for spec in stage.batch_specs:
            for index, corpus in itertools.islice(corpora, spec.batch):
                sample = sampler.sample(index, spec, skipped=False)
                yield _Example(step, corpus, sample, sample.weights * spec.loss.lm > 0)


def _json_line(example: _Example, pending: Collection[str]) -> str:
    row: dict[str, Any] = {"step": example.step, "corpus": example.corpus, "input_ids": [], "labels": []}
    if example.corpus not in pending:
        row["input_ids"] = example.sample.tokens.tolist()
        row["labels"] = np.where(example.loss_mask, example.sample.tokens, IGNORED_LABEL).tolist()
    return json.dumps(row, separators=(",", ":"))


def _summary(
    recipe: Recipe, examples: Iterator[_Example], available: dict[str, int], tokenizer: Any, pending: Collection[str]
) -> Iterator[str]:
    tokens = collections.Counter[str]()
    in_loss = collections.Counter[str]()
    shown = collections.defaultdict[str, list[_Example]](list)
    for example in examples:
        tokens[example.corpus] += len(example.loss_mask)
        in_loss[example.corpus] += int(example.loss_mask.sum())
        if example.corpus not in pending and len(shown[example.corpus]) < SHOWN_PER_CORPUS:
            shown[example.corpus].append(example)

    rows = []
    for name in recipe.data.corpora:
        passes = "to be generated" if name in pending else _passes(tokens[name], available.get(name))
        share = f"{tokens[name] / recipe.tokens:.1%}"
        rows.append([printable(name), share, f"{tokens[name]:,}", f"{in_loss[name]:,}", passes])
    headers = ["corpus", "share", "tokens", "in `lm`", "passes"]
    alignment = ["left", "right", "right", "right", "left"]
    yield from tabulate(rows, headers, tablefmt="plain", colalign=alignment, disable_numparse=True).splitlines()
    yield ""
    yield f"`lm` scores what is within {LOSS_START} {LOSS_END}. Attention does not cross {BOUNDARY}."
    for example in itertools.chain.from_iterable(shown.values()):
        size = f"{len(example.loss_mask):,} tokens"
        if len(example.loss_mask) > SHOWN_TOKENS:
            size = f"the first {SHOWN_TOKENS} of {size}"
        yield ""
        yield f"--- step {example.step}, {printable(example.corpus)}: {size}"
        yield from printable(_annotate(example.sample, example.loss_mask[:SHOWN_TOKENS], tokenizer)).split("\n")


def _passes(used: int, available: int | None) -> str:
    if not used:
        return "none: for evaluation only"
    if not available:
        return "not known"
    return f"{used / available:.3g}"


def _annotate(sample: Sample, loss_mask: np.ndarray, tokenizer: Any) -> str:
    """The text of the tokens that `loss_mask` covers, with the loss mask and the document boundaries marked."""
    mask_changes = (np.flatnonzero(np.diff(loss_mask)) + 1).tolist()
    document_starts = [start for start in sample.starts if start < len(loss_mask)]
    parts = []
    for start, stop in itertools.pairwise(sorted({*mask_changes, *document_starts, len(loss_mask)})):
        ids = sample.tokens[start:stop].tolist()
        text = tokenizer.decode(ids) if tokenizer else f" {' '.join(map(str, ids))} "
        if start in sample.starts[1:]:
            parts.append(BOUNDARY)
        parts.append(f"{LOSS_START}{text}{LOSS_END}" if loss_mask[start] else text)
    return "".join(parts)
