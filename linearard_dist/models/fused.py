"""Faster modules in place of those that are recognised. They hold the same parameters under the same names."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from linearard_dist.ops.elementwise import swiglu

_SILU = (nn.SiLU, type(ACT2FN["silu"]))
_SWIGLU_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class RMSNorm(nn.Module):
    """PyTorch's is one kernel, and keeps no fp32 copy of its input."""

    def __init__(self, norm: Any, offset: int) -> None:
        super().__init__()
        self.weight, self.eps, self.offset = norm.weight, _epsilon(norm), offset

    def forward(self, x: Tensor) -> Tensor:
        if not self.offset:
            return torch.rms_norm(x, x.shape[-1:], self.weight, self.eps)
        normed = torch.rms_norm(x, x.shape[-1:], None, self.eps)
        return torch.addcmul(normed, normed, self.weight)  # 1 + weight would lose its last bits in bf16


class SwiGLU(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = mlp.gate_proj, mlp.up_proj, mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def _epsilon(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def is_swiglu(module: nn.Module) -> bool:
    parts = dict(module.named_children())
    own_code = not type(module).__module__.startswith("transformers.")
    return parts.keys() == _SWIGLU_PARTS and isinstance(parts["act_fn"], _SILU) and not own_code


def recognise_norms(model: nn.Module) -> dict[type, int]:
    """The classes that compute an RMSNorm, by trial, and what each adds to its weight: Gemma's add 1."""
    found = {}
    for kind, norm in {
        type(module): module for module in model.modules() if "RMSNorm" in type(module).__name__
    }.items():
        weights = dict(norm.named_parameters())
        if weights.keys() != {"weight"} or weights["weight"].dim() != 1 or _epsilon(norm) is None:
            continue
        x = torch.linspace(1, 2, len(weights["weight"]))
        result = torch.func.functional_call(norm, {"weight": x}, x[None, None])
        for offset in (0, 1):
            if torch.allclose(result, torch.rms_norm(x, x.shape, x + offset, _epsilon(norm))):
                found[kind] = offset
    return found


def fuse(model: nn.Module, norms: dict[type, int]) -> None:
    for name, module in list(model.named_modules()):
        if type(module) in norms:
            model.set_submodule(name, RMSNorm(module, norms[type(module)]))
        elif is_swiglu(module):
            model.set_submodule(name, SwiGLU(module))
