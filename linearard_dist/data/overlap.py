"""Decontamination: removes from held-out text the n-grams that also occur in a run's training tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from linearard_dist.data.packed import NO_LOSS, Packed

# Only every STRIDE-th n-gram of the training tokens is hashed. That still finds each shared run of N + STRIDE - 1.
N = 21
STRIDE = 4
BLOCK_NGRAMS = 1 << 18  # hashed at once, which bounds the memory
_MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=N, dtype=np.uint64) | np.uint64(1)


def drop_overlap(documents: Sequence[Packed], training_ids: np.ndarray) -> list[Packed]:
    """Return each document without what was trained on, which may leave it empty.

    Plain text loses the shared passages, and is dropped if they are most of it. A chat is kept whole, since many share
    a system prompt or a short reply. It is dropped if it is a copy, or if most of its replies' own text was trained on.
    """
    if not documents:
        return []
    whole = [document.ids for document in documents]
    replies = [_without_prompt(document) for document in documents]
    is_seen = seen_in_training(np.concatenate(whole + replies), training_ids)
    masks = np.split(is_seen, np.cumsum([len(ids) for ids in whole + replies]))
    return [_unseen_part(document, masks[n], masks[len(whole) + n]) for n, document in enumerate(documents)]


def seen_in_training(ids: np.ndarray, training_ids: np.ndarray) -> np.ndarray:
    """Return a mask, [len(ids)], of the tokens that lie in an n-gram of `training_ids`."""
    if len(ids) < N or len(training_ids) < N:
        return np.zeros(len(ids), bool)
    hashes = np.concatenate([_hash(block) for block in _blocks(ids, stride=1)])
    distinct, distinct_index = np.unique(hashes, return_inverse=True)
    is_shared = np.zeros(len(distinct), bool)
    for block in _blocks(training_ids, STRIDE):
        trained = np.sort(_hash(block))  # `np.isin` takes ten times as long
        places = trained.searchsorted(distinct).clip(max=len(trained) - 1)
        is_shared |= trained[places] == distinct
    return np.convolve(is_shared[distinct_index], np.ones(N, int)) > 0


def _blocks(ids: np.ndarray, stride: int) -> list[np.ndarray]:
    ngrams = sliding_window_view(ids, N)[::stride]
    return [ngrams[start : start + BLOCK_NGRAMS] for start in range(0, len(ngrams), BLOCK_NGRAMS)]


def _hash(ngrams: np.ndarray) -> np.ndarray:
    return ngrams.astype(np.uint64) @ _MULTIPLIERS


def _has_prompt(document: Packed) -> bool:
    return bool(document.chats) or bool((document.flags & NO_LOSS).any())


def _without_prompt(document: Packed) -> np.ndarray:
    """A chat's ids, with one that matches nothing in place of each token of a prompt. For plain text, no ids."""
    if not _has_prompt(document):
        return document.ids[:0]
    return np.where(document.flags & NO_LOSS, -1, document.ids)


def _unseen_part(document: Packed, is_seen: np.ndarray, is_seen_in_replies: np.ndarray) -> Packed:
    if not _has_prompt(document):
        if 2 * is_seen.sum() > len(document):
            return Packed.of([])
        return Packed(document.ids[~is_seen], document.flags[~is_seen])
    is_copy = is_seen.any() and is_seen[STRIDE:-STRIDE].all()  # the stride can miss a few tokens at either end
    reply_tokens = (document.flags & NO_LOSS == 0).sum()
    if is_copy or 2 * is_seen_in_replies.sum() > reply_tokens:
        return Packed.of([])
    return document
