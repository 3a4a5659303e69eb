"""How much of a model lies on one device, when transformers' device map spreads its layers over several."""

from collections import Counter
from typing import Any

import torch

from linearard_dist.models.spec import ModelSpec

BALANCE_SLACK = 1.25  # a balanced map lets a device exceed its even share by so many of the largest module


def expected_device_share(spec: ModelSpec, devices: int) -> float:
    """Return the most that one of so many devices gets from a balanced map, as a share of the weights."""
    largest_module = max(spec.parameters / spec.layers, spec.vocab_size * spec.width)
    return min(1 / devices + BALANCE_SLACK * largest_module / spec.parameters, 1)


def largest_device_share(model: Any) -> float:
    """Return the share of a loaded model's weights that its fullest device holds. Its share of the cache is alike.

    It is 1 if any layer is offloaded, since all of those run on one device and keep their cache there.
    """
    sizes = Counter[torch.device]()
    for parameter in model.parameters():
        sizes[parameter.device] += parameter.nbytes
    if torch.device("meta") in sizes:
        return 1
    return max(sizes.values()) / sizes.total()
