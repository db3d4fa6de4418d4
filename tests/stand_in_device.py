"""A device that is not the CPU. Like a GPU, it refuses the CPU's tensors and numpy. It computes on the CPU.

Installing it cannot be undone, so it is for a process of its own.
"""

import functools
from collections import Counter
from contextlib import nullcontext

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

NAME = "standin"
CALLS = Counter()
"""On the device, by operation."""
aten = torch.ops.aten
# CUDA takes these from the CPU: a source to copy, and indices.
_MAY_MIX = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, values.shape, device=torch.device(NAME, 0), **shape)
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    if func.overloadpacket is aten.to:  # Inference mode leaves it whole, with a device among its arguments.
        return func.decompose(*args, **kwargs)
    if func.overloadpacket in (aten.gru, aten.lstm):
        return _recurrent(func, *args)
    if func.overloadpacket is aten.histc:  # Only a GPU's takes whole numbers.
        args = (args[0].float(), *args[1:])
    CALLS[func.overloadpacket.__name__] += 1
    strays, given = [], {}

    def unwrap(tensor):
        if isinstance(tensor, OnDevice):
            given[id(tensor.held)] = tensor
            return tensor.held
        if tensor.ndim:
            strays.append(tensor)
        return tensor

    plain_args = _map(unwrap, args)
    plain_kwargs = {name: _map(unwrap, one) for name, one in kwargs.items()}
    may_mix = func.overloadpacket is aten.copy_ or (
        func.overloadpacket in _MAY_MIX and isinstance(args[0], OnDevice)
    )
    if given and strays and not may_mix:
        raise RuntimeError(f"{func} got a tensor of {list(strays[0].shape)} that was left on the CPU")
    device = kwargs.get("device")
    stays = device is None or device.type == NAME
    output = func(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if device and stays else {}))
    if not stays or (func.overloadpacket is aten.copy_ and not isinstance(args[0], OnDevice)):
        return output
    return _map(lambda one: given[id(one)] if id(one) in given else OnDevice(one), output)


def _map(function, value):
    """Over the tensors of an operator's argument or result. torch's `tree_map` takes longer than the operator."""
    if isinstance(value, (list, tuple)):
        return type(value)([_map(function, one) for one in value])
    return function(value) if isinstance(value, torch.Tensor) else value


class _Module(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def device(self, *_):
        return nullcontext()


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor` copies so, past `__torch_dispatch__`."""
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


def _recurrent(func, *args):
    """torch would build it from a fused cell that only GPUs have."""
    assert all(isinstance(one, OnDevice) for one in tree_leaves(args) if isinstance(one, torch.Tensor))
    return tuple(one.to(NAME) for one in func(*tree_map_only(OnDevice, OnDevice.cpu, args)))


@functools.cache  # The kernels last as long as their library.
def install():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    library = torch.library.Library("aten", "IMPL")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    for func in (aten.gru.input, aten.lstm.input):
        library.impl(func, functools.partial(_recurrent, func), "AutogradPrivateUse1")
    for func in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.start_step,
        aten.arange.default,
        aten.arange.start,
    ):
        library.impl(func, lambda *args, func=func, **kwargs: _run(func, args, kwargs), "PrivateUse1")
    return library
