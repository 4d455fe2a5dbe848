"""Nested Python values as MessagePack. Unlike pickle, reading them cannot run code."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import msgspec
import numpy as np
import torch

from averaging.limits import MAX_TUPLE_DEPTH

_TUPLE = 1
_TENSOR = 2


def pack(value: object, tensors: list[torch.Tensor] | None = None) -> bytes:
    """Tensors are appended to `tensors` and stand as references. With no such list, only scalars are allowed."""

    def simplify(item: object) -> object:
        if isinstance(item, torch.Tensor) and tensors is not None:
            tensors.append(item)
            return msgpack.ExtType(_TENSOR, (len(tensors) - 1).to_bytes(4, "big"))
        if isinstance(item, torch.Tensor | np.ndarray | np.generic) and item.ndim == 0:
            return item.item()
        if isinstance(item, tuple):
            return msgpack.ExtType(_TUPLE, pack(list(item), tensors))
        if isinstance(item, Mapping):
            return dict(item)
        plain: Any
        for plain in (list, str, bytes, float):
            if isinstance(item, plain):
                return plain(item)
        if isinstance(item, int) and type(item) is not int:
            return int(item)
        raise TypeError(f"a {type(item).__name__} cannot be sent: use numbers, strings, bytes, lists, tuples and dicts")

    return bytes(msgpack.packb(value, default=simplify, strict_types=True))


def unpack(data: bytes, tensors: Sequence[torch.Tensor] = (), _depth: int = 0) -> Any:
    """Raises ValueError if `data` is malformed."""
    try:
        # This pass allocates nothing, and proves that every length in there is backed by bytes.
        msgspec.msgpack.decode(data, type=msgspec.Raw)
        return msgpack.unpackb(data, ext_hook=functools.partial(_restore, tensors, _depth), strict_map_key=False)
    except (msgspec.DecodeError, ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"malformed MessagePack ({type(error).__name__})") from None


def _restore(tensors: Sequence[torch.Tensor], depth: int, code: int, data: bytes) -> object:
    if code == _TUPLE and depth < MAX_TUPLE_DEPTH and isinstance(items := unpack(data, tensors, depth + 1), list):
        return tuple(items)
    if code == _TENSOR:
        return tensors[int.from_bytes(data, "big")]
    raise ValueError(code)
