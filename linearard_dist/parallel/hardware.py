"""The device and the memory that each rank has, either measured or assumed for a plan."""

import gc
import math
from typing import NamedTuple

import psutil
import torch

GIB = 2**30


class Hardware(NamedTuple):
    """What each rank of a job has."""

    device_type: str  # "cuda" or "cpu"
    gib: float  # one rank's device memory
    bf16: bool  # whether the device supports it
    nodes: tuple[int, ...] = ()  # the number of ranks on each node. Empty if one node has them all
    host_gib: float = math.inf  # one node's CPU memory
    sees_node_devices: bool = True  # whether each rank can use the devices of the other ranks on its node

    def dtype(self, precision: str) -> torch.dtype:
        """Return the type of the weights on this device, for a recipe's `precision`."""
        if precision == "bf16" or (precision == "auto" and self.bf16):
            return torch.bfloat16
        return torch.float32

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        """Measure a device of this machine."""
        host_gib = psutil.virtual_memory().total / GIB
        if device.type != "cuda":
            return cls("cpu", gib=host_gib, bf16=False, host_gib=host_gib)
        properties = torch.cuda.get_device_properties(device)
        return cls("cuda", gib=properties.total_memory / GIB, bf16=properties.major >= 8, host_gib=host_gib)

    @classmethod
    def planned(cls, size: int, gpus: int, per_node: int, gib: float) -> "Hardware":
        """Return what `size` ranks would find on `gpus` GPUs of `gib` GiB each, with `per_node` GPUs in a node.

        With more ranks than GPUs, ranks share them.
        """
        ranks_per_gpu = math.ceil(size / gpus)
        ranks_per_node = per_node * ranks_per_gpu
        nodes = tuple(min(ranks_per_node, size - first) for first in range(0, size, ranks_per_node))
        return cls("cuda", gib=gib / ranks_per_gpu, bf16=True, nodes=nodes)


def release_memory() -> None:
    """Give the device memory of models that are no longer referenced back, so that other processes can use it."""
    gc.collect()
    torch.cuda.empty_cache()
