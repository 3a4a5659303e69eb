"""Time the two KLs, forward and backward in bf16, beside causal attention of the same shape and dense PyTorch."""

import argparse
import functools
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import RESULTS, as_graph, require_gpu, save, time_in_turn
from linearard_dist import attention_kl, relation_kl
from linearard_dist.ops.attention import causal_attention, find_flash

SWEEP = [(32, 2**power, 128) for power in range(11, 18)]
SHAPES = [(8, 32768, 128), (32, 32768, 64), (9, 32768, 64), (32, 32768, 256)]
QUICK = [(32, 2048, 128), (32, 32768, 128), (32, 32768, 256)]
DENSE_ELEMENTS = 2**31

Shape = tuple[int, int, int]  # heads, tokens, head size


def dense_kl(student: Tensor, teacher: Tensor) -> Tensor:
    future = torch.ones(student.shape[2], student.shape[2], dtype=torch.bool, device="cuda").triu_(1)
    log_s, log_t = (
        (x @ x.mT * x.shape[-1] ** -0.5).float().masked_fill_(future, -1e30).log_softmax(-1) for x in (student, teacher)
    )
    return (log_t.exp() * (log_t - log_s)).sum(-1).mean()


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def random(heads: int, length: int, dim: int) -> Tensor:
    """Scaled so that a row's attention is spread out, and not all on the diagonal."""
    return torch.randn(1, heads, length, dim, device="cuda", dtype=torch.bfloat16).mul_(0.5)


def loss_step(loss: Callable[..., Tensor], shape: Shape, tensors: int = 1) -> Callable[[], object]:
    student = [random(*shape).requires_grad_() for _ in range(tensors)]
    teacher = [x.detach() + 0.3 * random(*shape) for x in student]
    return lambda: torch.autograd.grad(loss(*student, *teacher), student)


def attention_step(attend: Callable[..., Tensor], shape: Shape) -> Callable[[], object]:
    qkv, upstream = [random(*shape).requires_grad_() for _ in range(3)], random(*shape)
    return lambda: torch.autograd.grad(attend(*qkv), qkv, upstream)


def contenders(
    shape: Shape, others: dict[str, Any], dense: bool, quick: bool
) -> Iterator[tuple[str, Callable[[], object]]]:
    heads, length, dim = shape
    yield "cuDNN attention", attention_step(cudnn_attention, shape)
    yield "relation_kl", loss_step(relation_kl, shape)
    if shape == (32, 32768, 128):
        yield "attention_kl", loss_step(attention_kl, shape, tensors=2)
    for name, loss in others.items():
        yield name, loss_step(loss, shape)
    if quick:
        return
    if dense and heads * length**2 <= DENSE_ELEMENTS:
        yield "dense PyTorch", loss_step(dense_kl, shape)
    if length in (4096, 32768) and dim <= 128:
        at = torch.arange(length, device="cuda")[None]
        for side, mask in (("left", at >= length // 10), ("right", at < length - length // 10)):
            yield f"relation_kl, {side} padding", loss_step(functools.partial(relation_kl, mask=mask), shape)
        yield "relation_kl, ragged", loss_step(relation_kl, (heads, length - 37, dim))
        if find_flash():
            yield "flash-attn", attention_step(functools.partial(causal_attention, window=None, backend="flash"), shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", action="append", default=[], metavar="MODULE:FUNCTION", help="f(student, teacher)")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs: device time alone")
    parser.add_argument("--quick", action="store_true", help="only 2K, 32K, head size 256 and attention_kl")
    parser.add_argument("--max-length", type=int, default=131072)
    parser.add_argument("--output", type=Path, help="default: results/kernel.json, or kernel-quick.json")
    arguments = parser.parse_args()
    require_gpu()
    others = {
        name: getattr(importlib.import_module(name.split(":")[0]), name.split(":")[1]) for name in arguments.other
    }
    results = []
    shapes = QUICK if arguments.quick else SWEEP + SHAPES
    for shape in (shape for shape in shapes if shape[1] <= arguments.max_length):
        steps = contenders(shape, others, dense=not arguments.graphs, quick=arguments.quick)
        rows = time_in_turn({name: as_graph(step) if arguments.graphs else step for name, step in steps})
        for name, row in rows.items():
            ratio = round(row["ms"] / rows["cuDNN attention"]["ms"], 3)
            results.append({"name": name, "shape": shape, "over_cudnn": ratio, **row})
            print(
                f"{shape!s:<20}{name:<30}{row['ms']:>10.2f} ms{ratio:>8.2f}×{row['peak_mib']:>10,.0f} MiB", flush=True
            )
    save(arguments.output or RESULTS / ("kernel-quick.json" if arguments.quick else "kernel.json"), results)


if __name__ == "__main__":
    main()
