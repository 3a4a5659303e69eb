"""The forward pass of teacher and student: the model's own code, run only as far as the loss needs.

Attention is replaced, in order to tap (capture) Q, K and V, to exchange heads between sequence-parallel ranks, and to
rotate Q and K in more than one way. No attention mask is built, so a gap in the positions is never mistaken for the
start of a new document.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearard_dist.errors import InputError
from linearard_dist.models.patch import AROUND_LAYER, ATTENTION, Forward, call_with
from linearard_dist.models.positions import Positions
from linearard_dist.models.recompute import Context, Recompute, checkpoint_layer
from linearard_dist.models.spec import ModelSpec
from linearard_dist.ops.attention import (
    causal_attention,
    fastest_first,
    grouped_attention,
    packed_attention,
    within_documents,
)
from linearard_dist.ops.elementwise import deinterleave, rotate
from linearard_dist.parallel.shard import Shard, Tap
from linearard_dist.parallel.ulysses import gather_heads, gather_tokens


class _StopForward(Exception):
    """Leaves the model's code once all taps are captured. It never crosses the boundary of a checkpointed layer."""


@dataclass(frozen=True)
class Decoder:
    """Runs a patched model and returns the activations that a loss asks for."""

    model: Any  # after `patch_model`. Its layers may lie on several devices, by `spread_layers`
    spec: ModelSpec
    backend: str  # of attention: "sdpa" or "flash"
    group: Any = None  # the sequence-parallel process group

    def __call__(
        self,
        tokens: Tensor,
        positions: Positions,
        taps: Collection[Tap],
        shard: Shard,
        recompute: Recompute | None = None,
    ) -> dict[Tap, Tensor]:
        """Run the model up to the last layer that is tapped.

        Args:
            tokens: whole sequences, [batch, T], the same on every rank of the sequence-parallel group.
            positions: the RoPE angles and document boundaries of those sequences.
            taps: the activations to return.
            shard: this rank's share of the tokens and of the heads.
            recompute: which layers use activation checkpointing, and how. None means none.

        Returns:
            This rank's part of each tap: [batch, its heads, T, D] for Q, K and V, and [batch, its tokens, width] for
            a hidden state. All are on the device of `tokens`.
        """
        last_layer = max(tap.layer for tap in taps)
        final_hidden = Tap("hidden", self.spec.layers - 1)  # taken after the final norm
        activations: dict[Tap, Tensor] = {}

        def around_layer(index: int, forward: Forward, hidden: Tensor) -> Tensor:
            kinds = {tap.kind for tap in taps if tap.layer == index}
            runs_to_end = index < last_layer or "hidden" in kinds
            run = functools.partial(self._run_layer, index, forward, positions, shard, kinds, runs_to_end)
            if recompute and index < recompute.layers:
                outputs = checkpoint_layer(run, hidden, recompute, runs_to_end)
            else:
                outputs = run(hidden, contextlib.nullcontext())
            activations.update({Tap(kind, index): outputs[kind].to(tokens.device) for kind in kinds})
            if index == last_layer and final_hidden not in taps:
                raise _StopForward
            return outputs["hidden"]

        with contextlib.suppress(_StopForward), fastest_first():
            local_tokens = tokens[:, shard.tokens]
            activations[final_hidden] = call_with(AROUND_LAYER, around_layer, self._run_base_model, local_tokens)
        return activations

    def _run_base_model(self, tokens: Tensor) -> Tensor:
        return self.model.base_model(tokens, use_cache=False)[0]

    def _run_layer(
        self,
        index: int,
        forward: Forward,
        positions: Positions,
        shard: Shard,
        kinds: set[str],
        runs_to_end: bool,
        hidden: Tensor,
        kernel_context: Context,
    ) -> dict[str, Tensor]:
        """Run one layer with our attention. Return its tapped `kinds`, and "hidden" if it runs to its end."""
        spec = self.spec
        window = spec.windows[index]
        rope = positions.for_layer(spec.rope_kinds[index])
        if rope:
            rope = rope.with_angles_on(hidden.device)
        outputs: dict[str, Tensor] = {}

        def attention(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
            if options.get("sliding_window", window) != window:
                raise InputError(f"the sliding window of layer {index} is not the one that the config states")
            if shard.ranks > 1:
                exchanged = gather_tokens(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), shard, self.group)
                q, k, v = (x.transpose(1, 2) for x in exchanged)
            if rope and spec.architecture.interleaved:
                q = deinterleave(q, rope.angles)
                k = deinterleave(k, rope.angles)
            rotated_q = rotate(q, rope.angles) if rope else q
            rotated_k = rotate(k, rope.angles) if rope else k

            if kinds - {"hidden"}:
                tap_angles = rope.tap_angles if rope else None
                tapped_q = rotate(q, tap_angles) if tap_angles else rotated_q
                tapped_k = rotate(k, tap_angles) if tap_angles else rotated_k
                owned = slice(shard.owned_keys.start - shard.keys.start, None)
                tapped = {"q": tapped_q, "k": tapped_k[:, owned], "v": v[:, owned]}
                outputs.update({kind: value for kind, value in tapped.items() if kind in kinds})
            if not runs_to_end:
                raise _StopForward

            window_is_in_range = window and window <= spec.native_length  # then the teacher needs no grouping
            if rope and rope.far and not window_is_in_range:
                queries = [rotated_q, rotate(q, rope.far.queries)]
                keys_and_values = [rotated_k, rotate(k, rope.far.keys), v]
            else:
                queries = [rotated_q]
                keys_and_values = [rotated_k, v]
            scale = options.get("scaling") or spec.head_dim**-0.5
            extra_scale = scale * spec.head_dim**0.5  # the kernels apply 1 / √D themselves
            if not math.isclose(extra_scale, 1):
                queries = [x * extra_scale for x in queries]
            attend = functools.partial(self._attend, positions, window, options.get("softcap"))
            with kernel_context:
                attended = _attend_by_segment(attend, queries, keys_and_values, shard)
            return gather_heads(attended, shard, self.group)

        try:
            with torch.cuda.device_of(hidden):  # Triton launches on the current device
                layer_output = call_with(ATTENTION, attention, forward, hidden)
        except _StopForward:
            return outputs
        return outputs | {"hidden": layer_output}

    def _attend(self, positions: Positions, window: int | None, cap: float | None, *tensors: Tensor) -> Tensor:
        """Pick the attention op. `tensors` are (q, k, v), or a grouped teacher's (q_near, q_far, k_near, k_far, v)."""
        documents = positions.documents
        is_grouped = len(tensors) == 5

        def attend(*inputs: Tensor) -> Tensor:
            if positions.far and is_grouped and inputs[0].shape[2] > self.spec.native_length:
                return grouped_attention(*inputs, near=positions.far.near, cap=cap)
            if is_grouped:  # a document within the teacher's native length keeps its true positions
                inputs = inputs[::2]
            return causal_attention(*inputs, window=window, backend=self.backend, cap=cap)

        if documents is None:
            return attend(*tensors)
        q = tensors[0]
        if q.is_cuda and q.itemsize == 2 and not is_grouped and not cap:
            return packed_attention(*tensors, window=window, documents=documents)
        return within_documents(attend, documents, tensors)


def _attend_by_segment(
    attend: Callable[..., Tensor], queries: list[Tensor], keys_and_values: list[Tensor], shard: Shard
) -> Tensor:
    """Call `attend` on each of the shard's segments of heads, and return [batch, T, heads, D].

    Attention kernels need the same number of query heads for every KV head, which a whole shard may not have.
    """
    query_counts, key_counts = zip(*shard.segments(), strict=True)
    if len(query_counts) == 1:
        return attend(*queries, *keys_and_values).transpose(1, 2)
    splits = [x.split(query_counts, 1) for x in queries] + [x.split(key_counts, 1) for x in keys_and_values]
    return torch.cat([attend(*segment).transpose(1, 2) for segment in zip(*splits, strict=True)], 2)
