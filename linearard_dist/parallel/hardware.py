"""What a rank has to work with."""

from typing import NamedTuple

import psutil
import torch

GIB = 2**30


class Hardware(NamedTuple):
    device_type: str
    gib: float
    bf16: bool

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls("cpu", psutil.virtual_memory().total / GIB, False)
        properties = torch.cuda.get_device_properties(device)
        return cls("cuda", properties.total_memory / GIB, properties.major >= 8)
