"""Causal attention in linear memory. Q is [batch, heads, T, D]; K and V may have fewer heads."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from linearard_dist.errors import InputError
from linearard_dist.ops.documents import Documents
from linearard_dist.ops.elementwise import soft_cap

BLOCK_ROWS = 1024
BLOCK_ELEMENTS = 1 << 22
GPU_BLOCK_ELEMENTS = 1 << 26
FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_ORDERED = ContextVar("ordered", default=False)


@contextlib.contextmanager
def fastest_first() -> Iterator[None]:
    """Orders SDPA's kernels. That is slow on the host but free within itself, so a forward pass pays for it once."""
    if _ORDERED.get():
        yield
        return
    outside = _ORDERED.set(True)
    try:
        with sdpa_kernel(FASTEST_FIRST, set_priority=True):
            yield
    finally:
        _ORDERED.reset(outside)


@functools.cache
def find_flash() -> Callable[..., Any] | None:
    """flash-attn 4's entry point, else flash-attn 2's, else None."""
    for module in ("flash_attn.cute", "flash_attn"):
        try:
            return importlib.import_module(module).flash_attn_func
        except (ImportError, AttributeError):
            continue
    return None


def choose_backend(wanted: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve `auto`: flash-attn 4 beats cuDNN on Hopper. A rule, not a timing, so that runs repeat."""
    usable = device.type == "cuda" and dtype != torch.float32
    if wanted == "flash" and not (usable and find_flash()):
        raise InputError("attention: flash needs a GPU, bf16 and the `flash` extra: install it, or set attention=sdpa")
    if wanted != "auto":
        return wanted
    flash = find_flash() if usable and torch.cuda.get_device_capability(device)[0] == 9 else None
    return "flash" if flash and flash.__module__.startswith("flash_attn.cute") else "sdpa"


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int | None, backend: str, cap: float | None = None
) -> Tensor:
    """Each query sees itself and the keys before it: all of them, or the last `window` in total."""
    length = q.shape[2]
    window = window if window and window < length else None
    if cap:
        return _capped_attention(q, k, v, window or length, cap)
    if backend == "flash":
        flash = find_flash()
        assert flash is not None
        options = {"window_size": (window - 1, 0)} if window else {}
        out = flash(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, **options)
        return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)
    if q.is_cuda and (window or q.dtype == torch.float32):  # the kernel that serves these takes no grouped heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=k.shape[1] < q.shape[1])
    with fastest_first():
        if window is None:
            return attend(q, k, v, is_causal=True)
        blocks = []
        for start in range(0, length, BLOCK_ROWS):
            rows = slice(start, min(start + BLOCK_ROWS, length))
            cols = slice(max(start - window, 0), rows.stop)
            distance = _distances(rows, cols, q.device)
            blocks.append(attend(q[:, :, rows], k[:, :, cols], v[:, :, cols], (distance >= 0) & (distance < window)))
        return torch.cat(blocks, 2)


def _capped_attention(q: Tensor, k: Tensor, v: Tensor, window: int, cap: float) -> Tensor:
    """PyTorch's kernels cannot cap logits. So they are made a block of rows at a time, and again for the gradient."""

    def block(q: Tensor, k: Tensor, v: Tensor, rows: slice, cols: slice) -> Tensor:
        distance = _distances(rows, cols, q.device)
        logits = soft_cap((q @ k.mT).float() * q.shape[-1] ** -0.5, cap)
        return logits.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1).to(v.dtype) @ v

    length, step, blocks = q.shape[2], _block_rows(q), []
    q, k, v = q.unflatten(1, (k.shape[1], -1)), k.unsqueeze(2), v.unsqueeze(2)
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        cols = slice(max(start - window, 0), rows.stop)
        parts = q[..., rows, :], k[..., cols, :], v[..., cols, :]
        blocks.append(checkpoint(block, *parts, rows, cols, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(blocks, -2).flatten(1, 2)


def _block_rows(q: Tensor) -> int:
    return max(16, (GPU_BLOCK_ELEMENTS if q.is_cuda else BLOCK_ELEMENTS) // q.shape[:3].numel())


def within_documents(attend: Callable[..., Tensor], documents: Documents, tensors: Sequence[Tensor]) -> Tensor:
    """`attend(*tensors)` on each document by itself. The first tensor is Q."""
    batch, heads, length, _ = tensors[0].shape
    alone = [attend(*map(span.of, tensors))[0] for span in documents.spans]
    return torch.cat(alone, 1).view(heads, batch, length, -1).transpose(0, 1)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, *, window: int | None, documents: Documents) -> Tensor:
    """`causal_attention` within each document, in one kernel. It needs a GPU and 16 bits."""
    from torch.nn.attention.varlen import varlen_attn

    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))  # torch 2.11 takes no grouped heads
    flat_q, flat_k, flat_v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    sizes = documents.offsets, documents.offsets, documents.longest, documents.longest
    out: Any = varlen_attn(flat_q, flat_k, flat_v, *sizes, window_size=(window - 1 if window else -1, 0))
    return out.unflatten(0, (len(q), -1)).transpose(1, 2)


def _distances(rows: slice, cols: slice, device: torch.device) -> Tensor:
    arange = functools.partial(torch.arange, device=device, dtype=torch.int32)
    return arange(rows.start, rows.stop)[:, None] - arange(cols.start, cols.stop)


@torch.no_grad()
def grouped_attention(
    q_near: Tensor, q_far: Tensor, k_near: Tensor, k_far: Tensor, v: Tensor, *, near: int, cap: float | None = None
) -> Tensor:
    """One softmax over the `near` closest keys, scored by the near Q and K, and the rest, scored by the far ones."""
    if v.is_cuda and not cap:
        from linearard_dist.kernels import grouped_attention as kernel

        return kernel.forward(q_near, k_near, q_far, k_far, v, near)
    (length, head_dim), step = q_near.shape[2:], _block_rows(q_near)
    q_near, q_far = (q.float().unflatten(1, (v.shape[1], -1)) * head_dim**-0.5 for q in (q_near, q_far))
    k_near, k_far, values = (x.float().unsqueeze(2) for x in (k_near, k_far, v))
    out = torch.empty_like(q_near)
    for start in reversed(range(0, length, step)):
        rows = slice(start, min(start + step, length))
        band = slice(max(start - near + 1, 0), rows.stop)
        logits = q_far[..., rows, :] @ k_far[..., : rows.stop, :].mT
        distance = _distances(rows, band, v.device)
        mixed = torch.where(distance < near, q_near[..., rows, :] @ k_near[..., band, :].mT, logits[..., band])
        logits[..., band] = mixed
        logits = soft_cap(logits, cap)
        logits[..., band].masked_fill_(distance < 0, float("-inf"))
        out[..., rows, :] = logits.softmax(-1) @ values[..., : rows.stop, :]
    return out.flatten(1, 2).to(v.dtype)
