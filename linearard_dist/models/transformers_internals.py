"""Every reach into transformers' private parts. The forward pass's tests fail if one of them stops working."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

ROTATION = "apply_rotary_pos_emb"  # the function that an attention module calls, between its projections and its kernel


def rotation_of(attention: type[Any]) -> Callable[..., tuple[Tensor, Tensor]] | None:
    forward = inspect.unwrap(attention.forward)
    return forward.__globals__.get(ROTATION) if ROTATION in forward.__code__.co_names else None


@functools.cache
def without_rotation(attention: type[Any]) -> type:
    """A subclass whose `forward` is the same code, but leaves Q and K as they are. The class itself is not touched.

    Angles of zero would do as much through public means, at the price of ten kernels a layer and their gradients.
    """
    own = inspect.unwrap(attention.forward)
    names = own.__globals__ | {ROTATION: lambda q, k, *_, **__: (q, k)}
    forward = types.FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return type(attention.__name__, (attention,), {"forward": forward})


def use_attention(model: Any, name: str) -> None:
    """`set_attn_implementation` searches the model's source file, and passes over a model that inherits its layers."""
    model.config._attn_implementation = name
