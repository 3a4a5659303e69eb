"""Every use of Triton's private parts: kernel launches with little host overhead, and TMA's reduction.

With a small model, or a KL of few tokens, the GPU would otherwise wait for Triton's Python dispatch.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

MAX_CACHED = 256


class Descriptor(TensorDescriptor):
    """A TMA descriptor that skips Triton's validation, for a tensor that is already known to suit TMA."""

    def __post_init__(self) -> None:
        pass


@builtin
def tma_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """In a kernel: add a tile in shared memory to global memory, atomically. Gluon has only the plain store."""
    indices = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, indices, source.handle)


def pointer_traits(*tensors: Tensor) -> Hashable:
    """Return what Triton specialises each pointer on: its dtype and its alignment."""
    return tuple((x.dtype, x.data_ptr() % 16) for x in tensors)


class Launcher:
    """Calls a compiled kernel directly, once Triton has chosen it for the same grid, sizes, dtype and device."""

    def __init__(self, kernel: Any, **options: int) -> None:
        self._kernel = kernel
        self._options = options
        self._cache: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, programs: int, data: tuple[Any, ...], sizes: tuple[Any, ...], variant: Hashable = None) -> None:
        """Launch the kernel.

        `sizes`, `variant` and the first tensor's dtype must determine all that Triton specialises `data` on: types,
        tile shapes, which items are None, and alignment to 16 bytes.

        Args:
            programs: the size of the one-dimensional grid.
            data: the kernel's first arguments: tensors, descriptors and floats. The first is a tensor.
            sizes: its remaining arguments: integers and constants.
            variant: a further part of the cache key, such as `pointer_traits`.
        """
        key = (programs, sizes, variant, data[0].dtype, data[0].get_device())
        if launch := self._cache.get(key):
            launch(*data, *sizes)
            return
        if len(self._cache) == MAX_CACHED:
            self._cache.clear()
        compiled = self._kernel[(programs,)](*data, *sizes, **self._options)
        if compiled:  # the interpreter compiles nothing
            self._cache[key] = compiled[programs, 1, 1]
