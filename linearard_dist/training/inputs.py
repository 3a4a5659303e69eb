"""Samples as tensors."""

import numpy as np
import torch
from torch import Tensor


def stacked(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    """On the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.stack(arrays))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
