"""Faster linear layers for a student whose frozen weights are resident. They keep their parameters and names."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from linearard_dist.kernels.devices import kernel_module

# Rounding a gradient to FP8 costs what the product saves at about 1,200 input features, and rounding a weight at about
# as many tokens.
FP8_MIN_FEATURES = 2048
FP8_MIN_TOKENS = 2048
FP8_ALIGNMENT = 16  # of both sizes of a weight


class _Fp8Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: "Fp8GradientLinear") -> Tensor:
        ctx.layer = layer  # not a saved tensor, so activation checkpointing can stop short of this product
        return nn.functional.linear(rows, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        fp8 = kernel_module("fp8")
        layer = ctx.layer
        values, scales = fp8.quantize_rows(upstream.contiguous())
        weight = fp8.quantize_columns(layer.weight, layer.scales)  # anew each time, so that it takes no memory
        # The fast accumulation's error is a tenth of the rounding's.
        gradient = torch._scaled_mm(values, weight, scales, layer.scales, out_dtype=upstream.dtype, use_fast_accum=True)
        return gradient, None


class Fp8GradientLinear(nn.Linear):
    """A frozen layer whose input's gradient is computed in FP8. Its output, and so every loss, stays as it is."""

    @functools.cached_property
    def scales(self) -> Tensor:
        return kernel_module("fp8").column_scales(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad or x.numel() < FP8_MIN_TOKENS * self.in_features:
            return super().forward(x)
        if x.dim() == 2:  # the result must be no view, since LoRA adds to it in place
            return _Fp8Gradient.apply(x, self)
        return _Fp8Gradient.apply(x.flatten(0, -2), self).unflatten(0, x.shape[:-1])


def use_fp8_gradients(model: Any) -> None:
    """Turn the large frozen projections of the decoder layers into `Fp8GradientLinear`, in place."""
    for module in model.base_model.layers.modules():
        if type(module) is not nn.Linear or any(weight.requires_grad for weight in module.parameters()):
            continue
        is_aligned = all(size % FP8_ALIGNMENT == 0 for size in module.weight.shape)
        if is_aligned and module.weight.is_contiguous() and module.in_features >= FP8_MIN_FEATURES:
            module.__class__ = Fp8GradientLinear


def _lora_forward(layer: Any, x: Tensor) -> Tensor:
    """The product with B adds itself to the output, which saves three passes over that."""
    (adapter,) = layer.active_adapters
    rows = x.flatten(0, -2)
    low_rank = layer.lora_A[adapter](layer.lora_dropout[adapter](rows))
    weight = layer.lora_B[adapter].weight.to(low_rank.dtype)  # autocast leaves a product in place alone
    output = layer.base_layer(rows).addmm_(low_rank, weight.T, alpha=layer.scaling[adapter])
    return output.unflatten(0, x.shape[:-1])


@functools.cache
def _fused_lora_class(layer_class: type[Any]) -> type:
    return type(layer_class.__name__, (layer_class,), {"forward": _lora_forward})


def fuse_lora(model: Any) -> None:
    """Speed up any LoRA layers, in place. They then read B's weight without calling B, so ZeRO-3 must not shard it."""
    for module in model.modules():
        if hasattr(module, "lora_B"):
            module.__class__ = _fused_lora_class(module.__class__)
