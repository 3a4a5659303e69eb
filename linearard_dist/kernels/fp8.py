"""Triton kernels that round a matrix to FP8 (E4M3), laid out as `torch._scaled_mm` wants its operands."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from linearard_dist.kernels.launch import Launcher, pointer_traits

FP8 = torch.float8_e4m3fn
LARGEST = tl.constexpr(torch.finfo(FP8).max)
MIN_SCALE = tl.constexpr(1e-30)  # that of a row of zeros
ROW_BLOCK = 4096
TILE = 128


@triton.jit
def _quantize_rows(x, values, scales, columns, BLOCK: tl.constexpr):
    """A program reads its row twice, the second time from the cache."""
    row = tl.program_id(0).to(tl.int64)
    x += row * columns
    values += row * columns
    top = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        index = start + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.abs(tl.load(x + index, mask=index < columns, other=0.0).to(tl.float32)))
    scale = tl.maximum(tl.max(top) / LARGEST, MIN_SCALE)
    tl.store(scales + row, scale)
    for start in range(0, columns, BLOCK):
        index = start + tl.arange(0, BLOCK)
        scaled = tl.load(x + index, mask=index < columns).to(tl.float32) * (1 / scale)
        tl.store(values + index, scaled.to(values.dtype.element_ty), mask=index < columns)


@triton.jit
def _quantize_columns(x, scales, values, rows, columns, TILE: tl.constexpr):
    across = tl.cdiv(columns, TILE)
    row = (tl.program_id(0) // across * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    inverse = 1 / tl.load(scales + column, mask=column < columns, other=1.0)
    scaled = tl.load(x + row * columns + column, mask=inside).to(tl.float32) * inverse
    tl.store(values + column * rows + row, scaled.to(values.dtype.element_ty), mask=inside)


_launch_rows = Launcher(_quantize_rows, num_warps=8)
_launch_columns = Launcher(_quantize_columns, num_warps=8)


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a contiguous matrix in FP8, and the fp32 scale of each row, [rows, 1]."""
    rows, columns = x.shape
    values = torch.empty_like(x, dtype=FP8)
    scales = x.new_empty((rows, 1), dtype=torch.float32)
    _launch_rows(rows, (x, values, scales), (columns, ROW_BLOCK), pointer_traits(x))
    return values, scales


def column_scales(x: Tensor) -> Tensor:
    """Return the fp32 scale of each column of a matrix, [1, columns]."""
    top = torch.linalg.vector_norm(x, math.inf, dim=0, keepdim=True).float()
    return (top / LARGEST.value).clamp_min(MIN_SCALE.value)


def quantize_columns(x: Tensor, scales: Tensor) -> Tensor:
    """Return a contiguous matrix in FP8, over its `column_scales`, and stored column by column."""
    rows, columns = x.shape
    values = x.new_empty((columns, rows), dtype=FP8)
    programs = math.ceil(rows / TILE) * math.ceil(columns / TILE)
    _launch_columns(programs, (x, scales, values), (rows, columns, TILE), pointer_traits(x))
    return values.T
