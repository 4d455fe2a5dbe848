"""A device that keeps its data in CPU tensors, refuses to mix with them, and counts what crosses. It shows no speed.

It changes torch for the whole process, so only a process of its own may import it.
"""

import collections
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")

DEVICE = torch.device("standin:0")
traffic = collections.Counter()  # bytes "up" and "down", and "waits"
memory = collections.Counter()  # bytes held "now", and at the "peak"

_storages = weakref.WeakSet()
_ANSWERS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default, torch.ops.aten.nonzero.default}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype is torch.float64:
            raise TypeError("like MPS, the stand-in has no float64")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=DEVICE, **layout)
        tensor.held = held
        _note(held.untyped_storage())
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        leaves = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
        if operation is torch.ops.aten.copy_.default and type(args[0]) is not type(args[1]) and not _both_here(args):
            _count("up" if isinstance(args[0], cls) else "down", args[1].nbytes)
        elif operation is torch.ops.aten._to_copy.default and leaves:
            _count("down", args[0].nbytes)
        elif any(each.ndim and not isinstance(each, cls) for each in tensors):
            raise RuntimeError(f"{operation} got tensors on two devices")
        elif operation in _ANSWERS:
            _count("down", 0)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        result = operation(*tree_map(_held, args), **tree_map(_held, kwargs))
        given = {id(_held(each)): each for each in tensors} if operation._schema.is_mutable else {}

        def wrapped(value):
            return given[id(value)] if id(value) in given else cls(value) if isinstance(value, torch.Tensor) else value

        return result if leaves else tree_map(wrapped, result)


def _note(storage):
    if storage not in _storages:
        _storages.add(storage)
        memory.update(now=storage.nbytes())
        memory["peak"] = max(memory["peak"], memory["now"])
        weakref.finalize(storage, memory.subtract, now=storage.nbytes())


def _both_here(args):
    return all(isinstance(each, OnDevice) for each in args[:2])


def _held(value):
    return value.held if isinstance(value, OnDevice) else value


def _count(direction, nbytes):
    traffic.update({direction: nbytes, "waits": 1})


_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty.memory_format", lambda size, dtype=None, **_: OnDevice(torch.empty(size, dtype=dtype)), "PrivateUse1"
)
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: OnDevice(torch.empty_strided(size, stride, dtype=dtype)),
    "PrivateUse1",
)
