"""Spreads a model's layers over several devices of one process, so that it can still be patched and trained.

transformers' device map cannot serve for that: its hooks keep each layer's `forward` from before `patch_model`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn

from linearard_dist.models.spec import ModelSpec


def spread_layers(model: Any, devices: Sequence[torch.device]) -> None:
    """Move a causal LM in place: an even share of its layers to each device, and all other weights to the first.

    Each layer takes its inputs to its own device and returns its output to the first. So to a caller, the model behaves
    as if all of it were there.
    """
    first = devices[0]
    if len(devices) == 1:
        model.to(first)
        return
    layers = model.base_model.layers
    model.base_model.layers = nn.ModuleList()
    model.to(first)
    model.base_model.layers = layers
    for index, layer in enumerate(layers):
        _run_on(layer, devices[index * len(devices) // len(layers)], output_device=first)


def first_device_share(spec: ModelSpec, devices: int) -> float:
    """Return the share of the weights that `spread_layers` puts on the first of so many devices, which has the most."""
    embeddings = min(2 * spec.vocab_size * spec.width / spec.parameters, 1)  # as if the head were never tied
    return 1 - (1 - embeddings) * (1 - layer_share(spec, devices))


def layer_share(spec: ModelSpec, devices: int) -> float:
    """Return the share of the layers that `spread_layers` puts on the first of so many devices."""
    return math.ceil(spec.layers / devices) / spec.layers


def _run_on(layer: nn.Module, device: torch.device, output_device: torch.device) -> None:
    layer.to(device)
    layer.register_forward_pre_hook(lambda _, args, kwargs: send_to_device((args, kwargs), device), with_kwargs=True)
    layer.register_forward_hook(lambda _layer, _args, output: send_to_device(output, output_device))
