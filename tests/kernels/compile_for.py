"""Compile every kernel for a GPU that is not here: `python compile_for.py 90`. Prints one JSON line per kernel.

The real launchers run on CPU tensors, with a Triton driver that only names the target, and stop short of the launch.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from linearard_dist.kernels import (
    elementwise,
    fp8,
    grouped_attention,
    grouped_hopper,
    kl_hopper,
    kl_stats,
    kl_triangle,
    kl_triton,
    vocabulary,
)


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def report(function, grid):
    def compile_only(*args, **kwargs):
        kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        row = {
            "kernel": f"{function.fn.__module__.rpartition('.')[2]}.{kernel.name}",
            "dtype": str(args[0].dtype),
            "width": args[0].shape[-1],
            "shared": kernel.metadata.shared,
            "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        }
        print(json.dumps(row), flush=True)
        return {(*grid, 1, 1): None}  # stands for a compiled kernel, which is indexed by its grid

    return compile_only


def launch_all(capability):
    mask = torch.ones(1, 256, dtype=torch.bool)
    for dtype, head_dim, padding in [(torch.bfloat16, 128, None), (torch.float16, 64, mask),
                                     (torch.bfloat16, 256, None), (torch.float32, 80, mask)]:  # fmt: skip
        x = torch.zeros(1, 2, 256, head_dim, dtype=dtype)
        rows, stats = kl_triton.forward(x, x, x, x, padding, True, 1.0)
        saved = ((x, x), (x, x), *kl_stats.weighted(stats, rows, padding), 1.0, padding, True, 1.0)
        kl_triton.backward(*saved, as_query=True, as_key=True)
        grouped_attention.forward(x, x, x, x, x, 64)
        if capability == 90 and kl_hopper.supports(x):
            kl_hopper.forward(x, x, x, x, padding, True, 1.0)
            kl_hopper.backward(*saved, as_query=True, as_key=True)
            if head_dim == 128:
                grouped_hopper.forward(x, x, x, x, x, 64)
                kl_triangle.backward(x, x, stats, torch.ones(()), 1.0, 1.0)
            if padding is not None:
                kl_hopper.forward(x, x.clone(), x, x.clone(), padding, True, 1.0)
                kl_hopper.backward(*saved, as_query=True, as_key=False)
                kl_hopper.backward(*saved, as_query=False, as_key=True)
    angles = torch.zeros(1, 1, 256, 40)
    elementwise.rotate(x, angles, angles, inverse=False)
    elementwise.swiglu(x, x)
    elementwise.swiglu_backward(x, x, x)
    logits, ids = torch.zeros(4, 5000, dtype=torch.bfloat16), torch.zeros(4, dtype=torch.long)
    vocabulary.losses(logits, logits, ids, torch.ones(4), torch.ones(4, dtype=torch.bool), 1, 1)
    if capability == 90:
        fp8.quantize_rows(logits)
        fp8.quantize_columns(logits, fp8.column_scales(logits))


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu(int(sys.argv[1])))
    JITFunction.__getitem__ = report
    launch_all(int(sys.argv[1]))
