"""RoPE and SwiGLU: fused kernels on a GPU, plain PyTorch elsewhere."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Angles(NamedTuple):
    """fp32 [batch or 1, 1, T, rotary size / 2], already multiplied by the scaling's attention factor."""

    cos: Tensor
    sin: Tensor

    def at(self, positions: Tensor) -> "Angles":
        """Of one plain sequence -> at `positions` within it, [batch, T]."""
        return Angles(*(part[0, 0, positions].unsqueeze(1) for part in self))


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Angles) -> Tensor:
        from linearard_dist.kernels import elementwise

        ctx.angles = angles
        return elementwise.rotate(x, *angles, inverse=False)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        from linearard_dist.kernels import elementwise

        return elementwise.rotate(upstream, *ctx.angles, inverse=True), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        from linearard_dist.kernels import elementwise

        ctx.save_for_backward(gate, up)
        return elementwise.swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        from linearard_dist.kernels import elementwise

        gate, up = ctx.saved_tensors
        return elementwise.swiglu_backward(gate, up, upstream.contiguous())


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """Apply RoPE to x, [batch, heads, T, D]. Dimensions beyond the rotary size pass through."""
    if x.is_cuda:
        return _Rotate.apply(x, angles)
    cos, sin = angles
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)


def in_halves(x: Tensor, angles: Angles) -> Tensor:
    """Reorder a head whose pairs are neighbours into the two halves that `rotate` pairs. Dot products are kept."""
    size = 2 * angles.cos.shape[-1]
    return torch.cat([x[..., 0:size:2], x[..., 1:size:2], x[..., size:]], -1)


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return (logits / cap).tanh() * cap if cap else logits


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if gate.is_cuda:
        return _SwiGLU.apply(gate.contiguous(), up.contiguous())
    return torch.nn.functional.silu(gate) * up
