"""Exact KL between a teacher's and a student's attention distributions, in memory linear in the length."""

import functools
import math
import os
from typing import Literal

import torch
from torch import Tensor

from linearard_dist.kernels import kl_chunked
from linearard_dist.ops.kl_rows import RowKl

Reduction = Literal["mean", "sum", "none"]
Backend = Literal["auto", "triton", "chunked"]

TRITON_MAX_HEAD_DIM = 256


def relation_kl(
    student: Tensor,
    teacher: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """KL(teacher ‖ student) of the rows of softmax(scale · X Xᵀ).

    Args:
        student: [batch, heads, T, D], with any strides. The gradient reaches only this tensor.
        teacher: the same shape.
        mask: [batch, T], true for real tokens. Padding counts neither as a row nor as a column. A floating-point mask
            is read back from its device, to refuse an additive one.
        causal: whether row i sees only columns j ≤ i.
        scale: a constant, 1/√D unless given.
        reduction: "mean" over real tokens and heads, "sum", or "none" for [batch, heads, T] with zeros at padding.
        backend: "triton", "chunked" (plain PyTorch, any device), or "auto": Triton on a GPU and chunked elsewhere.

    Returns:
        The loss in fp32 (fp64 for fp64 input), with the same bits on every run. On Hopper, its gradient may vary in
        the last bits, except under `torch.use_deterministic_algorithms`. It has no second derivative.
    """
    return _kl(student, None, teacher, None, mask, causal, scale, reduction, backend)


def attention_kl(
    q_student: Tensor,
    k_student: Tensor,
    q_teacher: Tensor,
    k_teacher: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """KL(teacher ‖ student) of the rows of softmax(scale · Q Kᵀ), with the options of `relation_kl`.

    Queries are [batch, heads, T, D]. Keys are [batch, kv_heads, T, D], where `kv_heads` divides `heads`.
    """
    _check_pair(q_student, q_teacher)
    _check_pair(k_student, k_teacher)
    batch, heads, length, head_dim = q_student.shape
    kv_heads = k_student.shape[1]
    sizes_match = k_student.shape == (batch, kv_heads, length, head_dim)
    heads_divide = kv_heads > 0 and heads % kv_heads == 0
    if not (sizes_match and heads_divide and k_student.device == q_student.device):
        raise ValueError(
            f"keys {tuple(k_student.shape)} do not fit queries {tuple(q_student.shape)}: they need the same device, "
            "batch, length and head size, and a head count that divides the queries'"
        )
    if k_student is q_student:  # torch.compile refuses to hand an autograd function one tensor twice
        k_student = k_student.view_as(k_student)
    return _kl(q_student, k_student, q_teacher, k_teacher, mask, causal, scale, reduction, backend)


def _check_pair(student: Tensor, teacher: Tensor) -> None:
    if student.dim() != 4 or student.shape != teacher.shape or student.shape[-1] == 0:
        shapes = f"{tuple(student.shape)} and {tuple(teacher.shape)}"
        raise ValueError(f"student and teacher need one shape [batch, heads, T, D], got {shapes}")
    if not (student.is_floating_point() and teacher.is_floating_point()):
        raise ValueError(f"student and teacher must be floating point, got {student.dtype} and {teacher.dtype}")
    if student.device != teacher.device:
        raise ValueError(f"student and teacher must share a device, got {student.device} and {teacher.device}")


@torch.library.custom_op("linearard::kl_mask", mutates_args=())
def _bool_mask(mask: Tensor) -> Tensor:
    """Convert a floating-point mask to bool, and refuse an additive one, which is all zeros if nothing is padded.

    This is a custom operator so that compiled code checks the values too.
    """
    real = mask == 1
    if mask.numel() and not real.any() & (real == mask).all():
        raise ValueError(
            "a floating-point mask must hold 1 for real tokens and 0 for padding, and at least one 1. "
            "For an additive mask, pass `mask == 0`"
        )
    return real


_bool_mask.register_fake(lambda mask: mask == 1)


def _checked_scale(scale: float) -> float:
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale gets no gradient: pass a number, and multiply the student by what is to be learned")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, got {scale}")
    return float(scale)


def _savable(x: Tensor) -> Tensor:
    """Copy a tensor that was made in inference mode, which autograd would refuse to save."""
    if not torch.compiler.is_compiling() and x.is_inference() and torch.is_grad_enabled():
        return x.clone()
    return x


def _uses_triton(backend: str, x: Tensor, dtype: torch.dtype) -> bool:
    if backend not in ("auto", "triton", "chunked"):
        raise ValueError(f"backend must be 'auto', 'triton' or 'chunked', got {backend!r}")
    if backend == "chunked" or (backend == "auto" and not x.is_cuda):
        return False
    if dtype == torch.float64 or x.shape[-1] > TRITON_MAX_HEAD_DIM:
        raise ValueError(
            f"the Triton back end takes bf16, fp16 or fp32 and head sizes up to {TRITON_MAX_HEAD_DIM}, "
            f"got {dtype} and {x.shape[-1]}; use backend='chunked'"
        )
    if not x.is_cuda and (os.environ.get("TRITON_INTERPRET") != "1" or dtype == torch.bfloat16):
        raise ValueError("the Triton back end needs a GPU, or TRITON_INTERPRET=1 with fp16 or fp32")
    return True


def _kl(
    qs: Tensor,
    ks: Tensor | None,
    qt: Tensor,
    kt: Tensor | None,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    reduction: str,
    backend: str,
) -> Tensor:
    """Check and prepare the arguments of both public functions. `ks` and `kt` are None for a self-relation."""
    _check_pair(qs, qt)
    batch, heads, length, head_dim = qs.shape
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    scale = head_dim**-0.5 if scale is None else _checked_scale(scale)
    if mask is not None:
        if mask.shape != (batch, length):
            raise ValueError(f"mask must be [batch, T] = {(batch, length)}, got {tuple(mask.shape)}")
        if mask.is_floating_point():
            mask = _bool_mask(mask.detach())
        mask = _savable(mask.to(qs.device, torch.bool).contiguous())
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in (qs, ks, qt, kt) if x is not None])
    triton = _uses_triton(backend, qs, dtype)

    def prepared(x: Tensor | None) -> Tensor | None:
        """Cast to the common dtype, and zero the padding so that its values cannot reach a product."""
        if x is None:
            return None
        if x.dtype != dtype:
            x = x.to(dtype)
        if mask is None:
            return _savable(x)
        return torch.where(mask[:, None, :, None], x, 0)

    if qs.numel() == 0:
        rows = qs.sum(-1, dtype=kl_chunked.working_dtype(qs))
        return rows if reduction == "none" else rows.sum()
    if kt is not None:
        kt = kt.detach()
    tensors = map(prepared, (qs, ks, qt.detach(), kt))
    if mask is None or reduction != "mean":
        return RowKl.apply(*tensors, mask, causal, scale, reduction, triton)
    total = RowKl.apply(*tensors, mask, causal, scale, "sum", triton)  # RowKl's own mean would count the padding
    return total / (mask.sum() * heads).clamp_min(1)
