"""The autograd function behind `relation_kl` and `attention_kl`, which picks the kernel that suits the input.

`qs` and `ks` are the student's queries and keys, and `qt` and `kt` the teacher's. The keys are None for a
self-relation. All tensors have one dtype, and are zero at padding. The reduction is part of the operation, which saves
the backward pass two autograd nodes and a launch. Its mean counts padded rows too.
"""

import contextlib
from typing import Any, NoReturn

import torch
from torch import Tensor

from linearard_dist.kernels import kl_chunked, kl_stats
from linearard_dist.kernels.devices import is_hopper, kernel_module


def _kernels(qs: Tensor, ks: Tensor | None, qt: Tensor, kt: Tensor | None, causal: bool) -> Any:
    tensors = (qs, qt) if ks is None else (qs, ks, qt, kt)
    if causal and is_hopper(qs.device) and all(map(kernel_module("kl_hopper").supports, tensors)):
        return kernel_module("kl_hopper")
    return kernel_module("kl_triton")


def _takes_triangle(kernels: Any, qs: Tensor, ks: Tensor | None) -> bool:
    if ks is not None or kernels is kernel_module("kl_triton") or torch.are_deterministic_algorithms_enabled():
        return False
    return kernel_module("kl_triangle").is_faster(qs)


def _context(x: Tensor, triton: bool) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and autocast would round the chunked products."""
    if triton:
        return torch.cuda.device_of(x)
    return torch.autocast(x.device.type, enabled=False)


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
    """Return the reduced KL, and the row statistics that a Triton backward pass needs."""
    student_keys = qs if ks is None else ks
    teacher_keys = qt if kt is None else kt
    arguments = (qs, student_keys, qt, teacher_keys, mask, causal, scale)
    with _context(qs, triton):
        if triton:
            rows, stats = _kernels(qs, ks, qt, kt, causal).forward(*arguments)
        else:
            rows = kl_chunked.forward(*arguments)
            stats = qs.new_empty(0)
    if reduction == "none":
        return rows, stats
    if reduction == "sum":
        return rows.sum(), stats
    return rows.mean(), stats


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
    """Return the gradient of the student's queries, and then that of its keys if they are a separate tensor."""
    queries = (qs, qt)
    keys = queries if ks is None or kt is None else (ks, kt)
    gain = qs.shape[-1] / qs.numel() if reduction == "mean" else 1.0  # 1 / the number of rows
    with _context(qs, triton):
        if not triton:
            upstream = (upstream * gain).expand(qs.shape[:3])
            dq, dk = kl_chunked.backward(upstream, qs, keys[0], qt, keys[1], mask, causal, scale)
            if ks is None:
                return [dq.add_(dk).to(qs.dtype)]
            return [dq.to(qs.dtype), dk.to(qs.dtype)]
        kernels = _kernels(qs, ks, qt, kt, causal)
        stats, factor = kl_stats.weighted(stats, upstream, mask)
        if _takes_triangle(kernels, qs, ks):
            return [kernel_module("kl_triangle").backward(qs, qt, stats, factor, gain, scale)]
        shared = (stats, factor, gain, mask, causal, scale)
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
    shape = qs.shape[:3] if reduction == "none" else ()
    return qs.new_empty(shape, dtype=kl_chunked.working_dtype(qs)), stats


@_backward_op.register_fake
def _backward_shapes(upstream: Tensor, stats: Tensor, qs: Tensor, ks: Tensor | None, *options: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (qs, ks) if x is not None]


class _FinalGradient(torch.autograd.Function):
    """The backward pass under `create_graph`: it ties the gradient to its inputs, so that a second derivative raises.

    With `once_differentiable`, the gradient would silently be treated as a constant.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise NotImplementedError("relation_kl and attention_kl have no second derivative")


class RowKl(torch.autograd.Function):
    """`apply` takes the nine arguments of `_forward`, of which the first five are tensors or None."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        if torch.compiler.is_compiling():
            kl, stats = _forward_op(*arguments)
        else:
            kl, stats = _forward(*arguments)
        ctx.save_for_backward(stats, *arguments[:5])
        ctx.options = arguments[5:]
        return kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        arguments: tuple[Any, ...] = (upstream, *ctx.saved_tensors, *ctx.options)
        if torch.compiler.is_compiling():
            grads = _backward_op(*arguments)
        elif torch.is_grad_enabled():
            grads = _FinalGradient.apply(*arguments)
        else:
            grads = _backward(*arguments)
        return *grads, *[None] * (9 - len(grads))
