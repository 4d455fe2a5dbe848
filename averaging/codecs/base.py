"""What every codec does, and the checks that let a round rely on a user's."""

import abc
from typing import ClassVar

import torch

from averaging.settings import Named

PROBE_VALUES = 1001  # odd, so that it fills no block


class Codec(Named, abc.ABC):
    """Turns values into fewer bytes and back. Pass an instance as `compression=`, the same on every peer.

    A round calls it from a background thread, with chunks of any length, on the host or on the model's device. It must
    keep no state: what its rounding loses is added to the next round for it.

    :cvar name: what peers know it by. The default is the name of its class.
    :cvar version: raise it when the bytes change their meaning, so that old and new peers are told.
    :cvar is_sparse: it drops most values. Where a mean then holds a zero, each sender takes its own value back.
    :cvar error_decay: the part of a residual that the next round repays.
    """

    is_sparse: ClassVar[bool] = False
    error_decay: float = 1.0

    @abc.abstractmethod
    def nbytes(self, count: int, dtype: torch.dtype) -> int:
        """Return the exact length of what `encode` makes of `count` values of float32 or float64."""

    @abc.abstractmethod
    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """Return a flat tensor of uint8 for flat, finite `values`, which it must leave as they are."""

    @abc.abstractmethod
    def decode(self, data: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Return `count` values of `dtype`, with the same bits on every machine. If it raises, the sender is blamed."""

    def for_second_moments(self) -> "Codec | None":
        """Return a codec that never turns a positive value into zero or less. With None, such values travel whole."""
        return None

    def for_whole_values(self) -> "Codec | None":
        """Return a codec that is fine enough for weights, and not only for their changes. Rounds in groups use it."""
        return None


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which codecs work on a tensor of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def encoded(codec: Codec, values: torch.Tensor) -> torch.Tensor:
    data = codec.encode(values)
    promised = codec.nbytes(len(values), values.dtype)
    if not isinstance(data, torch.Tensor) or (data.dtype, data.shape) != (torch.uint8, (promised,)):
        raise ValueError(
            f"{codec.name}.encode must return {promised} uint8 for {len(values)} values, as its nbytes says, "
            f"but it returned {_kind_of(data)}"
        )
    is_view = not data.is_cpu or data.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
    return data.clone() if is_view else data.contiguous()


def decoded(codec: Codec, data: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    values = codec.decode(data, count, dtype)
    if not isinstance(values, torch.Tensor) or (values.dtype, values.shape) != (dtype, (count,)):
        raise ValueError(f"{codec.name}.decode must return {count} values of {dtype}, not {_kind_of(values)}")
    return values


def check(codec: Codec) -> None:
    """Raise ValueError now for a mistake that would otherwise spoil rounds once a second peer has come."""
    probe = torch.linspace(-1, 1, PROBE_VALUES, dtype=torch.float32, device="cpu")
    values = probe.clone()
    decoded(codec, encoded(codec, values), len(values), values.dtype)
    if not torch.equal(values, probe):
        raise ValueError(f"{codec.name}.encode must not change the values that it is given")


def _kind_of(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
