"""Launching with little work on the host, which is what a small model, or a KL of few tokens, waits for."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

REMEMBERED = 256


class Descriptor(TensorDescriptor):
    """For a tensor that is already known to suit the copy engine."""

    def __post_init__(self) -> None:
        pass


def traits(*tensors: Tensor) -> Hashable:
    """What Triton specialises a pointer on."""
    return tuple((x.dtype, x.data_ptr() % 16) for x in tensors)


class Launcher:
    """Calls a compiled kernel directly, once Triton has chosen it for the same grid, sizes, dtype and device."""

    def __init__(self, kernel: Any, **options: int) -> None:
        self._kernel, self._options = kernel, options
        self._chosen: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, programs: int, data: tuple[Any, ...], sizes: tuple[Any, ...], variant: Hashable = None) -> None:
        """The kernel's arguments are `data` (tensors, descriptors and floats) and then `sizes` (integers, constants).

        `sizes`, `variant` and the first tensor's dtype must settle all that Triton specialises `data` on: types, tile
        shapes, which items are None, and alignment to 16 bytes.
        """
        key = (programs, sizes, variant, data[0].dtype, data[0].get_device())
        if chosen := self._chosen.get(key):
            chosen(*data, *sizes)
            return
        if len(self._chosen) == REMEMBERED:
            self._chosen.clear()
        if compiled := self._kernel[(programs,)](*data, *sizes, **self._options):  # the interpreter compiles nothing
            self._chosen[key] = compiled[programs, 1, 1]
