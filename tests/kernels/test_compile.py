import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
HOPPER_KERNELS = {"kl_hopper._backward", "kl_triangle._backward", "grouped_hopper._attend", "fp8._quantize_rows"}


def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for.py")
    compilers = {
        capability: subprocess.Popen([sys.executable, script, str(capability)], env=environment, stdout=subprocess.PIPE)
        for capability in SHARED_MEMORY
    }
    for capability, compiler in compilers.items():
        kernels = [json.loads(line) for line in compiler.communicate()[0].splitlines()]
        assert compiler.returncode == 0
        names = {kernel["kernel"] for kernel in kernels}
        assert {
            "kl_triton._forward",
            "kl_triton._backward",
            "grouped_attention._attend",
            "elementwise._rotate",
            "vocabulary._losses",
        } <= names
        assert (names >= HOPPER_KERNELS) == (capability == 90)
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_MEMORY[capability], kernel
            assert kernel["stack"] <= 1024, f"heavy register spills: {kernel}"
