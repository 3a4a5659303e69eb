"""Joins the trainable weights into a few flat parameters, so that ZeRO-3 has few parameters to manage.

ZeRO-3's hooks take the host about a millisecond a weight in every micro-batch, and with a small model the GPU waits
for that. Where every student keeps full weights anyway, ZeRO-3 does not need to tell them apart.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

MAX_FLAT_ELEMENTS = 50_000_000  # a larger weight gets a flat parameter to itself


@dataclass(frozen=True)
class FlatParameter:
    """A parameter as ZeRO-3 sees it, and the one or more model weights that it holds."""

    parameter: nn.Parameter
    shapes: dict[str, torch.Size]  # of its weights, by name and in order

    def split(self, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Split the parameter's full value, or any tensor of that size, into a named view for each weight."""
        parts = tensor.flatten().split([shape.numel() for shape in self.shapes.values()])
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            yield name, part.view(shape)

    def join(self, tensor_of: Callable[[str], Tensor]) -> Tensor:
        """Undo `split`: concatenate `tensor_of(name)` for each weight into one flat tensor."""
        return torch.cat([tensor_of(name).flatten() for name in self.shapes])


class FlatWeights(nn.Module):
    """Removes the trainable weights from their modules, and sets views of its flat parameters there during a pass.

    Args:
        owners: the modules that directly hold parameters.
        weights: the trainable parameters, by name. They are emptied.
    """

    def __init__(self, owners: list[nn.Module], weights: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        locations = defaultdict(list)  # a tied weight has several
        for owner in owners:
            for attribute, weight in owner.named_parameters(recurse=False, remove_duplicate=False):
                locations[id(weight)].append((owner, attribute))
        self._locations = {name: locations[id(weight)] for name, weight in weights.items()}
        self.flat_parameters: list[FlatParameter] = []
        for index, names in enumerate(_group_by_size(weights)):
            flat = nn.Parameter(torch.cat([weights[name].detach().flatten() for name in names]))
            self.register_parameter(f"flat{index}", flat)
            self.flat_parameters.append(FlatParameter(flat, {name: weights[name].shape for name in names}))
            for name in names:
                weights[name].data = flat.new_empty(0)  # the caller may still hold a reference
        self.release_views()

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        """Set the views in the model, and return `compute()`."""
        for flat in self.flat_parameters:
            for name, view in flat.split(flat.parameter):
                for owner, attribute in self._locations[name]:
                    setattr(owner, attribute, view)
        return compute()

    def release_views(self) -> None:
        """Call this after the backward pass, or the views would keep the values from before the update in memory."""
        for owner, attribute in itertools.chain.from_iterable(self._locations.values()):
            delattr(owner, attribute)


def _group_by_size(weights: Mapping[str, nn.Parameter]) -> list[list[str]]:
    groups: list[list[str]] = []
    remaining = 0
    for name, weight in weights.items():
        if weight.numel() > remaining:
            groups.append([])
            remaining = MAX_FLAT_ELEMENTS
        groups[-1].append(name)
        remaining -= weight.numel()
    return groups
