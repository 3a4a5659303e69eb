"""A second device for a machine that has only CPUs. Its tensors have real values, and mix with no others."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")
SECOND = torch.device("lazy", 0)  # a type that autograd accepts in a build of PyTorch for CPUs
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class _Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        with torch.inference_mode(local.is_inference()):
            layout = {"strides": local.stride(), "storage_offset": local.storage_offset()}
            remote = cls._make_wrapper_subclass(cls, local.shape, dtype=local.dtype, device=SECOND, **layout)
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        return _run(operator, args, kwargs or {})


def _run(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_remote = any(isinstance(tensor, _Remote) for tensor in tensors)
    has_local = any(tensor.dim() and not isinstance(tensor, _Remote) for tensor in tensors)  # CUDA takes CPU scalars
    if has_remote and has_local and operator not in _COPIES:
        raise RuntimeError(f"{operator} got tensors on two devices")
    target = kwargs.get("device")
    is_remote = target.type == SECOND.type if target else has_remote
    if target and is_remote:
        kwargs = kwargs | {"device": CPU}
    local_args, local_kwargs = tree_map_only(_Remote, lambda remote: remote.local, (args, kwargs))
    result = operator(*local_args, **local_kwargs)
    if operator._schema.is_mutable and result is local_args[0]:
        return args[0]
    return tree_map_only(torch.Tensor, _Remote, result) if is_remote else result


class _Literals(TorchFunctionMode):
    """`torch.tensor` goes past a dispatch mode."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == SECOND:
            return function(*args, **kwargs | {"device": CPU}).to(SECOND)
        return function(*args, **kwargs)


@contextlib.contextmanager
def simulated():
    """Inside the block, `SECOND` can be used."""
    with (
        _Operators(),
        _Literals(),
        torch.autograd.set_multithreading_enabled(False),
        mock.patch.object(
            torch, SECOND.type, torch.cpu, create=True
        ),  # activation checkpointing looks up the device's module
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
    ):
        yield
