"""Causal attention in memory linear in the length: plain, windowed, soft-capped, packed and grouped.

Throughout, Q and the result are [batch, heads, T, D], and K and V are [batch, kv_heads, T, D].
"""

import contextlib
import functools
import importlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from linearard_dist.errors import InputError, first_line
from linearard_dist.kernels.devices import is_hopper, kernel_module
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
_PRIORITY_IS_SET = ContextVar("priority_is_set", default=False)

log = logging.getLogger(__name__)


@contextlib.contextmanager
def fastest_first() -> Iterator[None]:
    """Make SDPA try its fastest kernels first.

    Setting the priority is slow on the host. Nested uses cost nothing, so wrap a whole forward pass to pay only once.
    """
    if _PRIORITY_IS_SET.get():
        yield
        return
    token = _PRIORITY_IS_SET.set(True)
    try:
        with sdpa_kernel(FASTEST_FIRST, set_priority=True):
            yield
    finally:
        _PRIORITY_IS_SET.reset(token)


@functools.cache
def find_flash() -> Callable[..., Any] | None:
    """Return `flash_attn_func` of flash-attn 4, or else of flash-attn 2, or None if neither is installed."""
    for module in ("flash_attn.cute", "flash_attn"):
        try:
            return importlib.import_module(module).flash_attn_func
        except (ImportError, AttributeError) as error:
            is_absent = isinstance(error, AttributeError) or error.name in ("flash_attn", module)
            if not is_absent:
                log.warning("%s is installed, but fails to import, so it is not used: %s", module, first_line(error))
    return None


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve the recipe's `attention` to "flash" or "sdpa".

    "auto" picks flash-attn 4 on Hopper, where it beats cuDNN. This is a rule and not a timing, so that runs repeat.

    Raises:
        InputError: if "flash" is requested and cannot run.
    """
    supports_flash = device.type == "cuda" and dtype != torch.float32
    if requested == "flash" and not (supports_flash and find_flash()):
        raise InputError("attention: flash needs a GPU, bf16 and the `flash` extra: install it, or set attention=sdpa")
    if requested != "auto":
        return requested
    if supports_flash and torch.cuda.get_device_capability(device)[0] == 9:
        flash = find_flash()
        if flash and flash.__module__.startswith("flash_attn.cute"):
            return "flash"
    return "sdpa"


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, *, window: int | None, backend: str, cap: float | None = None
) -> Tensor:
    """Attend from each query to its own key and the earlier ones.

    Args:
        window: how many keys a query sees, its own included. None means all.
        backend: "flash" or "sdpa".
        cap: the soft cap on the attention logits, if the model has one. Neither backend is used then.
    """
    length = q.shape[2]
    if not window or window >= length:
        window = None
    if cap:
        return _capped_attention(q, k, v, window or length, cap)
    if backend == "flash":
        return _flash_attention(q, k, v, window)
    return _sdpa_attention(q, k, v, window)


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    flash = find_flash()
    assert flash is not None
    options = {"window_size": (window - 1, 0)} if window else {}
    out = flash(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True, **options)
    if isinstance(out, tuple):
        out = out[0]
    return out.transpose(1, 2)


def _sdpa_attention(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    _, heads, length, _ = q.shape
    if q.is_cuda and (window or q.dtype == torch.float32):  # the kernel for these cases does not support GQA
        k = _repeat_kv(k, heads)
        v = _repeat_kv(v, heads)
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=k.shape[1] < heads)
    with fastest_first():
        if window is None:
            return attend(q, k, v, is_causal=True)
        blocks = []
        for rows, cols in _window_blocks(length, BLOCK_ROWS, window):
            distance = _distances(rows, cols, q.device)
            blocks.append(attend(q[:, :, rows], k[:, :, cols], v[:, :, cols], (distance >= 0) & (distance < window)))
        return torch.cat(blocks, 2)


def _capped_attention(q: Tensor, k: Tensor, v: Tensor, window: int, cap: float) -> Tensor:
    """PyTorch's kernels cannot cap logits, so compute them a block of rows at a time, and again for the gradient."""

    def attend_block(q: Tensor, k: Tensor, v: Tensor, rows: slice, cols: slice) -> Tensor:
        distance = _distances(rows, cols, q.device)
        logits = soft_cap((q @ k.mT).float() * q.shape[-1] ** -0.5, cap)
        return logits.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1).to(v.dtype) @ v

    length = q.shape[2]
    block_rows = _block_rows(q)
    q = q.unflatten(1, (k.shape[1], -1))  # [batch, kv_heads, group, T, D]
    k = k.unsqueeze(2)
    v = v.unsqueeze(2)
    blocks = []
    for rows, cols in _window_blocks(length, block_rows, window):
        inputs = (q[..., rows, :], k[..., cols, :], v[..., cols, :])
        blocks.append(checkpoint(attend_block, *inputs, rows, cols, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(blocks, -2).flatten(1, 2)


def within_documents(attend: Callable[..., Tensor], documents: Documents, tensors: Sequence[Tensor]) -> Tensor:
    """Call `attend(*tensors)` on each document separately, and join the results. The first tensor is Q."""
    batch, heads, length, _ = tensors[0].shape
    outputs = [attend(*map(span.select, tensors))[0] for span in documents.spans]
    return torch.cat(outputs, 1).view(heads, batch, length, -1).transpose(0, 1)


def packed_attention(q: Tensor, k: Tensor, v: Tensor, *, window: int | None, documents: Documents) -> Tensor:
    """Compute `causal_attention` within each document, in one kernel. It needs a GPU and a 16-bit dtype."""
    from torch.nn.attention.varlen import varlen_attn

    batch, heads, _, _ = q.shape
    k = _repeat_kv(k, heads)  # torch 2.11's kernel does not support GQA
    v = _repeat_kv(v, heads)
    flat_q, flat_k, flat_v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    sizes = (documents.cu_seqlens, documents.cu_seqlens, documents.max_length, documents.max_length)
    keys_before = window - 1 if window else -1
    out: Any = varlen_attn(flat_q, flat_k, flat_v, *sizes, window_size=(keys_before, 0))
    return out.unflatten(0, (batch, -1)).transpose(1, 2)


@torch.no_grad()
def grouped_attention(
    q_near: Tensor, q_far: Tensor, k_near: Tensor, k_far: Tensor, v: Tensor, *, near: int, cap: float | None = None
) -> Tensor:
    """Compute the grouped teacher's causal attention, as in SelfExtend. It has no gradient.

    The `near` closest keys are scored by `q_near` and `k_near`, and all earlier keys by `q_far` and `k_far`. One
    softmax covers both. `cap` is the soft cap on the logits, if the model has one.
    """
    if v.is_cuda and not cap:
        inputs = (q_near, k_near, q_far, k_far, v)
        if is_hopper(v.device) and kernel_module("grouped_hopper").supports(*inputs):
            return kernel_module("grouped_hopper").forward(*inputs, near)
        return kernel_module("grouped_attention").forward(*inputs, near)

    _, _, length, head_dim = q_near.shape
    block_rows = _block_rows(q_near)
    q_near, q_far = (q.float().unflatten(1, (v.shape[1], -1)) * head_dim**-0.5 for q in (q_near, q_far))
    k_near, k_far, values = (x.float().unsqueeze(2) for x in (k_near, k_far, v))
    out = torch.empty_like(q_near)
    for start in reversed(range(0, length, block_rows)):
        rows = slice(start, min(start + block_rows, length))
        band = slice(max(start - near + 1, 0), rows.stop)  # the keys that are near to any of these rows
        logits = q_far[..., rows, :] @ k_far[..., : rows.stop, :].mT
        distance = _distances(rows, band, v.device)
        mixed = torch.where(distance < near, q_near[..., rows, :] @ k_near[..., band, :].mT, logits[..., band])
        logits[..., band] = mixed
        logits = soft_cap(logits, cap)
        logits[..., band].masked_fill_(distance < 0, float("-inf"))
        out[..., rows, :] = logits.softmax(-1) @ values[..., : rows.stop, :]
    return out.flatten(1, 2).to(v.dtype)


def _repeat_kv(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], 1)


def _block_rows(q: Tensor) -> int:
    """Return how many query rows one block of explicit logits may have."""
    elements = GPU_BLOCK_ELEMENTS if q.is_cuda else BLOCK_ELEMENTS
    return max(16, elements // q.shape[:3].numel())


def _window_blocks(length: int, block_rows: int, window: int) -> Iterator[tuple[slice, slice]]:
    """Yield each block of query rows, with the key columns that cover their windows."""
    for start in range(0, length, block_rows):
        stop = min(start + block_rows, length)
        yield slice(start, stop), slice(max(start - window, 0), stop)


def _distances(rows: slice, cols: slice, device: torch.device) -> Tensor:
    """Return query position minus key position, [rows, cols]."""
    arange = functools.partial(torch.arange, device=device, dtype=torch.int32)
    return arange(rows.start, rows.stop)[:, None] - arange(cols.start, cols.stop)
