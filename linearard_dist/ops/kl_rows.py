"""The KL of the rows as one differentiable operation, on the kernel that suits the input.

Keys of None mean a self-relation. All tensors have one dtype, and are zero at padding. The reduction is part of the
operation, which spares the backward pass two autograd nodes and a launch. Its mean counts padded rows too.
"""

import contextlib
import functools
import importlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from linearard_dist.kernels import kl_chunked, kl_stats


@functools.cache
def _modules(device: torch.device) -> tuple[Any, Any]:
    """The portable kernels, and Hopper's or None. Triton is imported only when it is asked for."""
    hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    portable = importlib.import_module("linearard_dist.kernels.kl_triton")
    return portable, importlib.import_module("linearard_dist.kernels.kl_hopper") if hopper else None


def _kernels(qs: Tensor, ks: Tensor | None, qt: Tensor, kt: Tensor | None, causal: bool) -> Any:
    portable, hopper = _modules(qs.device)
    tensors = (qs, qt) if ks is None else (qs, ks, qt, kt)
    return hopper if hopper and causal and all(map(hopper.supports, tensors)) else portable


def _context(x: Tensor, triton: bool) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and autocast would round the chunked products."""
    return torch.cuda.device_of(x) if triton else torch.autocast(x.device.type, enabled=False)


def _forward(
    qs: Tensor,
    ks: Tensor | None,
    qt: Tensor,
    kt: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    reduction: str,
    triton: bool,
) -> tuple[Tensor, Tensor]:
    """The KL, and what the backward pass needs besides the inputs."""
    arguments = (qs, qs if ks is None else ks, qt, qt if kt is None else kt, mask, causal, scale)
    with _context(qs, triton):
        if triton:
            rows, stats = _kernels(qs, ks, qt, kt, causal).forward(*arguments)
        else:
            rows, stats = kl_chunked.forward(*arguments), qs.new_empty(0)
    return rows if reduction == "none" else rows.sum() if reduction == "sum" else rows.mean(), stats


def _backward(
    upstream: Tensor,
    stats: Tensor,
    qs: Tensor,
    ks: Tensor | None,
    qt: Tensor,
    kt: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    reduction: str,
    triton: bool,
) -> list[Tensor]:
    """The gradient of the student's queries, then of its keys if they are a tensor of their own."""
    queries = (qs, qt)
    keys = queries if ks is None or kt is None else (ks, kt)
    gain = qs.shape[-1] / qs.numel() if reduction == "mean" else 1.0
    with _context(qs, triton):
        if not triton:
            upstream = (upstream * gain).expand(qs.shape[:3])
            dq, dk = kl_chunked.backward(upstream, qs, keys[0], qt, keys[1], mask, causal, scale)
            return [grad.to(qs.dtype) for grad in ([dq.add_(dk)] if ks is None else [dq, dk])]
        kernels = _kernels(qs, ks, qt, kt, causal)
        shared = (*kl_stats.weighted(stats, upstream, mask), gain, mask, causal, scale)
        grads = [kernels.backward(queries, keys, *shared, as_query=True, as_key=ks is None)]
        if ks is not None:
            grads.append(kernels.backward(keys, queries, *shared, as_query=False, as_key=True))
        return grads


# torch.compile sees these as opaque operators. Eager calls skip them: at 4,096 tokens their dispatch would show.
_forward_op = torch.library.custom_op("linearard::kl_forward", _forward, mutates_args=())
_backward_op = torch.library.custom_op("linearard::kl_backward", _backward, mutates_args=())


@_forward_op.register_fake
def _forward_shapes(qs: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    *_, reduction, triton = options
    stats = kl_stats.new_stats(qs) if triton else qs.new_empty(0)
    return qs.new_empty(qs.shape[:3] if reduction == "none" else (), dtype=kl_chunked.working_dtype(qs)), stats


@_backward_op.register_fake
def _backward_shapes(upstream: Tensor, stats: Tensor, qs: Tensor, ks: Tensor | None, *options: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (qs, ks) if x is not None]


class _FinalGradient(torch.autograd.Function):
    """Under `create_graph`, ties the gradient to its inputs. `once_differentiable` would let it pass for a constant."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise NotImplementedError("relation_kl and attention_kl have no second derivative")


class RowKl(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        kl, stats = (_forward_op if torch.compiler.is_compiling() else _forward)(*arguments)
        ctx.save_for_backward(stats, *arguments[:5])
        ctx.options = arguments[5:]
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        eager = _FinalGradient.apply if torch.is_grad_enabled() else _backward
        grads = (_backward_op if torch.compiler.is_compiling() else eager)(upstream, *ctx.saved_tensors, *ctx.options)
        return *grads, *[None] * (9 - len(grads))
