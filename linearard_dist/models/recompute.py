"""Activation checkpointing that is safe under ZeRO-3."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

Context = contextlib.AbstractContextManager[Any]
Layer = Callable[[Tensor, Context], dict[str, Tensor]]  # (its input, a context for its attention kernels) -> outputs


@dataclass(frozen=True)
class Recompute:
    layers: int = 0  # how many, from the first, keep only their input for the backward pass
    keep_attention: bool = False  # and attention's output, which is small for what it costs to compute
    offload: bool = False  # in the host's memory
    resident: bool = False  # whether ZeRO-3 leaves the frozen weights alone


class _RecomputeFirst(Function):
    """An identity whose backward pass sets off the recomputation, before any module's backward pass has begun.

    Otherwise the first module to need a saved tensor would set it off, and that module's own repeated forward pass
    would make ZeRO-3 free the weight that it had just gathered for the gradient.
    """

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(outputs[0].new_empty(0))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        _ = ctx.saved_tensors
        return upstream


def _is_attention(_: Any, operator: Any, *__: Any, **___: Any) -> bool:
    return any(word in operator.name() for word in ("scaled_dot_product", "varlen_attn"))


def recomputed(layer: Layer, hidden: Tensor, how: Recompute, whole: bool) -> dict[str, Tensor]:
    """`whole` says that the layer runs to its end."""
    # Around attention alone: PyTorch wants the same operators both times, and ZeRO-3's differ.
    passes = itertools.cycle(
        create_selective_checkpoint_contexts(_is_attention) if how.keep_attention else [contextlib.nullcontext()]
    )
    # Stopping at the last tensor that is needed saves the MLP's last product, but would skip ZeRO-3's hooks there.
    early = how.resident and whole

    def run(hidden: Tensor) -> dict[str, Tensor]:
        outputs = layer(hidden, next(passes))
        return outputs if early else dict(zip(outputs, _RecomputeFirst.apply(*outputs.values()), strict=True))

    with torch.autograd.graph.save_on_cpu(pin_memory=True) if how.offload else contextlib.nullcontext():
        # ZeRO-3 empties the weights whose shapes the check compares.
        return checkpoint(run, hidden, use_reentrant=False, early_stop=early, determinism_check="none")
