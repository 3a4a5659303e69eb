"""Finds the kernels for a device. Triton is imported only when one is needed."""

import functools
import importlib
from typing import Any

import torch


@functools.cache
def kernel_module(name: str) -> Any:
    """Return the module of this package with that name."""
    return importlib.import_module(f"linearard_dist.kernels.{name}")


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Return whether `device` is a GPU that the Gluon kernels run on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
