"""The forward pass of both roles: transformers' layers, run only as far as the loss needs.

The loop is ours so that it can stop after a layer's Q/K/V, exchange heads between ranks and rotate Q and K more than
one way. It builds no attention mask, so a gap in the positions is never mistaken for the start of a new document.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearard_dist.models.positions import Positions
from linearard_dist.models.recompute import recomputed
from linearard_dist.models.spec import ModelSpec
from linearard_dist.ops.attention import causal_attention, grouped_attention, packed_attention, within_documents
from linearard_dist.ops.elementwise import rotate
from linearard_dist.parallel.exchange import gather_heads, gather_tokens
from linearard_dist.parallel.shard import Shard, Tap


@dataclass(frozen=True)
class Decoder:
    model: Any
    spec: ModelSpec
    backend: str
    group: Any = None  # the sequence-parallel process group

    def __call__(
        self, tokens: Tensor, positions: Positions, taps: Collection[Tap], shard: Shard, recompute: int = 0
    ) -> dict[Tap, Tensor]:
        """This rank's part of each tap.

        Args:
            tokens: whole sequences, [batch, T].
            recompute: how many layers, from the first, keep only their input for the backward pass.
        """
        hidden = self.model.get_input_embeddings()(tokens[:, shard.tokens])
        last = max(tap.layer for tap in taps)
        found: dict[Tap, Tensor] = {}
        for index in range(last + 1):
            kinds = {tap.kind for tap in taps if tap.layer == index}
            run = functools.partial(self._layer, index, positions, shard, kinds, index < last or "hidden" in kinds)
            out = recomputed(run, hidden) if index < recompute else run(hidden)
            found |= {Tap(kind, index): out[kind] for kind in kinds}
            hidden = out.get("hidden")
        return found

    def _layer(
        self, index: int, positions: Positions, shard: Shard, kinds: set[str], whole: bool, hidden: Tensor
    ) -> dict[str, Tensor]:
        family, layer = self.spec.family, self.model.base_model.layers[index]
        projected = gather_tokens(*family.qkv(layer, hidden, self.spec.head_dim), shard, self.group)
        q, k, v = (x.transpose(1, 2) for x in projected)
        rotated = rotate(q, positions.angles), rotate(k, positions.angles)
        out = {}
        if kinds - {"hidden"}:
            tapped_q, tapped_k = (rotate(x, positions.tapped) for x in (q, k)) if positions.tapped else rotated
            owned = slice(shard.owned_keys.start - shard.keys.start, None)
            tapped = {"q": tapped_q, "k": tapped_k[:, owned], "v": v[:, owned]}
            out = {kind: value for kind, value in tapped.items() if kind in kinds}
        if not whole:
            return out

        window, far = self.spec.windows[index], positions.far
        queries, keys = [rotated[0]], [rotated[1], v]
        if far and not (window and window <= self.spec.native_length):  # a short window keeps the teacher in range
            queries, keys = [rotated[0], rotate(q, far.queries)], [rotated[1], rotate(k, far.keys), v]
        attended = _by_segment(functools.partial(self._attend, positions, window), queries, keys, shard)
        hidden = family.finish(layer, hidden, gather_heads(attended, shard, self.group).flatten(2))
        return out | {"hidden": family.final_norm(self.model, hidden) if index == self.spec.layers - 1 else hidden}

    def _attend(self, positions: Positions, window: int | None, *tensors: Tensor) -> Tensor:
        """`tensors` are Q, K and V, and for a grouped teacher the near and far Q, the near and far K, and V."""
        documents, q = positions.documents, tensors[0]

        def attend(*tensors: Tensor) -> Tensor:
            if len(tensors) == 3:
                return causal_attention(*tensors, window=window, backend=self.backend)
            if positions.far and tensors[0].shape[2] > self.spec.native_length:
                return grouped_attention(*tensors, near=positions.far.near)
            return attend(*tensors[::2])  # a document that the teacher takes as it is

        if documents and len(tensors) == 3 and q.is_cuda and q.itemsize == 2:
            return packed_attention(*tensors, window=window, documents=documents)
        return within_documents(attend, documents, tensors) if documents else attend(*tensors)


def _by_segment(attend: Any, queries: list[Tensor], keys: list[Tensor], shard: Shard) -> Tensor:
    """Attention kernels want equally many queries per KV head, which a shard may lack. Gives [batch, T, heads, D]."""
    query_counts, key_counts = zip(*shard.segments(), strict=True)
    if len(query_counts) == 1:
        return attend(*queries, *keys).transpose(1, 2)
    pieces = [x.split(query_counts, 1) for x in queries] + [x.split(key_counts, 1) for x in keys]
    return torch.cat([attend(*segment).transpose(1, 2) for segment in zip(*pieces, strict=True)], 2)
