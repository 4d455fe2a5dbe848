"""What an optimizer's state holds besides its averaged statistics.

An optimizer sets up a parameter's state only while that is empty. So a peer that takes one statistic from others
must fill in the rest: the donor's scalars, such as Adam's `step`, and zeros for everything else.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import torch

from averaging.limits import MAX_NAME, MAX_TEMPLATE_BYTES
from averaging.protocol.wire.fields import Count, Name
from averaging.tensors.slots import AVERAGED

_DTYPES = {str(dtype): dtype for dtype in (*AVERAGED, torch.int32, torch.int64, torch.uint8, torch.bool)}


class _Tensor(msgspec.Struct, frozen=True, array_like=True):
    dtype: Name
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=16)] | None  # None for the parameter's own
    fill: float = 0.0


_Entries = Annotated[tuple[tuple[Name, _Tensor | bool | int | float | None], ...], msgspec.Meta(max_length=64)]


class _Template(msgspec.Struct, array_like=True):
    variants: list[_Entries]
    choices: list[Count]  # each parameter's variant


def template_of(parameters: Sequence[torch.Tensor], state: dict[torch.Tensor, Any]) -> bytes:
    variants: dict[_Entries, int] = {}
    choices = [variants.setdefault(_entries(each, state.get(each, {})), len(variants)) for each in parameters]
    packed = msgspec.msgpack.encode(_Template(list(variants), choices))
    return packed if len(packed) <= MAX_TEMPLATE_BYTES else b""


class StateTemplates:
    def __init__(self, packed: Sequence[bytes]) -> None:
        self._templates = []
        for data in packed:
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):  # another member's may do
                self._templates.append(msgspec.msgpack.decode(data, type=_Template))

    def blank_state(self, index: int, parameter: torch.Tensor, scalars_on: torch.device) -> dict[str, Any] | None:
        for template in self._templates:
            with contextlib.suppress(LookupError, ValueError, RuntimeError):
                if entries := template.variants[template.choices[index]]:
                    return {key: _blank(key, entry, parameter, scalars_on) for key, entry in entries}
        return None


def _entries(parameter: torch.Tensor, state: dict[Any, Any]) -> _Entries:
    entries: list[tuple[str, _Tensor | bool | int | float | None]] = []
    for key, value in state.items():
        if not isinstance(key, str) or len(key) > MAX_NAME or hasattr(value, "__tensor_flatten__"):
            return ()
        if isinstance(value, torch.Tensor) and value.ndim == 0 and (parameter.ndim or key == "step"):
            entries.append((key, _Tensor(str(value.dtype), (), float(value.item()))))
        elif isinstance(value, torch.Tensor):
            shape = None if value.shape == parameter.shape else tuple(value.shape)
            entries.append((key, _Tensor(str(value.dtype), shape)))
        elif value is None or type(value) in (bool, int, float):
            entries.append((key, value))
        else:
            return ()  # half a state would crash the optimizer
    return tuple(entries)


def _blank(key: str, entry: object, parameter: torch.Tensor, scalars_on: torch.device) -> object:
    if not isinstance(entry, _Tensor):
        return entry
    if entry.shape is None:
        return torch.zeros_like(parameter, dtype=_DTYPES[entry.dtype])
    if math.prod(entry.shape) > max(1, parameter.numel()) or not math.isfinite(entry.fill):
        raise ValueError(key)
    device = parameter.device if entry.shape else scalars_on
    return torch.full(entry.shape, entry.fill, dtype=_DTYPES[entry.dtype], device=device)
