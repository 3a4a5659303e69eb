"""Try FP8 for the products with frozen weights.

    python -m benchmarks.fp8 step --case 8b-auto                       # the arguments of benchmarks.step
    python -m benchmarks.fp8 train RUN/recipe.yaml output=OTHER_RUN    # those of `linearard train`, on one GPU

The MLPs and the attention's output projection take FP8 in both directions, in teacher and student, with a scale for
each token and each row of a weight. The gates judge the exported model, which is in bf16 as always.
"""

import argparse
import os
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks import step
from benchmarks.common import RESULTS
from linearard_dist.launchers.external import run_rank
from linearard_dist.models import tuning

FP8 = torch.float8_e4m3fn


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix in FP8, and each row's scale."""
    scale = x.abs().amax(1, keepdim=True).float().clamp_min(1e-30) / torch.finfo(FP8).max
    return (x / scale).to(FP8), scale


quantize_activations = torch.compile(quantize, dynamic=True)


def product(x: Tensor, weight: tuple[Tensor, Tensor]) -> Tensor:
    """Return `x` times the transpose of a quantized weight."""
    values, scale = quantize_activations(x.detach().flatten(0, -2))
    weight_values, weight_scale = weight
    result = torch._scaled_mm(values, weight_values.T, scale, weight_scale.T, out_dtype=x.dtype, use_fast_accum=True)
    return result.unflatten(0, x.shape[:-1])


class Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "Fp8Linear") -> Tensor:
        ctx.layer = layer
        return product(x, layer.by_output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return product(upstream, ctx.layer.by_input), None


class Fp8Linear(nn.Module):
    """Two FP8 copies of a frozen weight, one for each direction. Together they are as large as it was."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.by_output = quantize(linear.weight)
        self.by_input = quantize(linear.weight.T.contiguous())

    def __deepcopy__(self, memo: Any) -> "Fp8Linear":
        return self  # the teacher shares it

    def forward(self, x: Tensor) -> Tensor:
        return Fp8Product.apply(x, self)


def convert(model: Any) -> None:
    """Replace the frozen products of a Llama."""
    names = [
        name for name, _ in model.named_modules() if name.endswith(("o_proj", "gate_proj", "up_proj", "down_proj"))
    ]
    for name in names:
        model.set_submodule(name, Fp8Linear(model.get_submodule(name)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=("step", "train"))
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    unfreeze = tuning.unfreeze

    def unfreeze_and_convert(model: Any, *arguments: Any) -> None:
        unfreeze(model, *arguments)
        convert(model)

    with mock.patch.object(tuning, "unfreeze", unfreeze_and_convert):
        if given.work == "step":
            step.main(["--no-baseline", "--output", str(RESULTS / "step-fp8.json"), *given.arguments])
        else:
            recipe, *overrides = given.arguments
            os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            run_rank(recipe, overrides)


if __name__ == "__main__":
    main()
