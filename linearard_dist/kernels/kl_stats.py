"""The per-row numbers that the GPU KL kernels hand from the forward pass to the backward pass.

`stats` is fp32 [4, batch, heads, padded T]. Planes 0 and 1 are the student's and the teacher's largest logit, in base
2. Planes 2 and 3 are their weights: HEADROOM over the softmax sum. All four are 0 for padding. A single log-sum-exp
would not do, since at 1e6 its rounding error is a tenth of a nat.
"""

import torch
from torch import Tensor

ROW_ALIGNMENT = 128
HEADROOM = 2.0**14  # lifts small probabilities clear of fp16's underflow


def padded_length(length: int) -> int:
    return (length + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT


def new_stats(q: Tensor) -> Tensor:
    batch, heads, length, _ = q.shape
    return q.new_empty((4, batch, heads, padded_length(length)), dtype=torch.float32)


def weighted(stats: Tensor, upstream: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The upstream gradient as a factor per row, folded into the statistics' weights, and one for the whole result."""
    if not any(upstream.stride()):  # one number for all rows, as after a mean or a sum
        return stats, upstream
    upstream = upstream if mask is None else torch.where(mask[:, None], upstream, 0)
    peak = torch.linalg.vector_norm(upstream, float("inf")).clamp_min(1e-30)
    stats = stats.clone()
    stats[2:, ..., : upstream.shape[-1]] *= upstream / peak
    return stats, peak
