"""The tensors that a peer averages, and how peers compare them."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import blake3
import msgspec
import numpy as np
import torch

from averaging.limits import MAX_NAME, MAX_TENSORS
from averaging.tensors.devices import copy_all

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
AVERAGED = (*FLOATS, torch.complex32, torch.complex64, torch.complex128)  # a complex number travels as two floats


class Kind(enum.Enum):
    VALUE = enum.auto()  # every trainer has it
    GRADIENT = enum.auto()  # zero on a peer that lacks it, and replaced by the average instead of merged
    STATISTIC = enum.auto()  # averaged among the peers that have it
    CHANGE = enum.auto()  # a strategy's own tensor. It counts as a gradient does, and its mean is returned by name.

    @property
    def is_step(self) -> bool:
        """Whether it belongs to one round, and does not last from round to round."""
        return self in (Kind.GRADIENT, Kind.CHANGE)


class Floor(enum.Enum):
    """Merging local progress into an average can overshoot below zero, which is fatal under a square root."""

    NONE = enum.auto()
    ALWAYS = enum.auto()
    IF_NON_NEGATIVE = enum.auto()


@dataclass(slots=True)
class Slot:
    """One tensor's place in a round. It is looked up anew each time, because training replaces tensors."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    tensor: torch.Tensor | None
    active: bool  # whether this peer wants it averaged
    kind: Kind = Kind.VALUE
    floor: Floor = Floor.NONE
    origin: torch.Tensor | None = None  # what travels is then `change_from(origin, tensor)`, in its dtype
    is_spare: bool = False  # listed only in case that a script rewrites it. It then travels exactly.

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Source(Protocol):
    """Where an averager's live tensors are."""

    def slots(self) -> list[Slot]: ...

    def template(self) -> bytes:
        """Return what a peer that lacks one of our tensors needs to know to adopt it."""

    def adopt(self, values: dict[str, torch.Tensor], templates: Sequence[bytes]) -> None:
        """Install copies of averages that this peer has no tensor for."""

    def heal(self) -> None:
        """Clear whatever would make this peer's tensors non-finite again."""


def checked_slots(source: Source) -> list[Slot]:
    """Raises if a round could not take these tensors."""
    slots = source.slots()
    if len(slots) > MAX_TENSORS:
        raise ValueError(f"There are {len(slots)} tensors to average, and the limit is {MAX_TENSORS}")
    return slots


def write_means(
    source: Source, slots: Mapping[str, Slot], means: dict[str, torch.Tensor], templates: Sequence[bytes]
) -> dict[str, torch.Tensor]:
    """Write each mean into the tensor of its name, and return those of the changes, which have no tensor."""
    changes = {name: mean for name, mean in means.items() if slots[name].kind is Kind.CHANGE}
    targets = {name: tensor for name in means if name not in changes and (tensor := slots[name].tensor) is not None}
    copy_all(list(targets.values()), [means[name] for name in targets])
    source.adopt({name: mean for name, mean in means.items() if name not in changes and name not in targets}, templates)
    return changes


def slot_for(
    name: str,
    tensor: torch.Tensor,
    *,
    active: bool = True,
    kind: Kind = Kind.VALUE,
    floor: Floor = Floor.NONE,
) -> Slot:
    """Describe a tensor that exists. Raises TypeError if it is of a kind that we cannot average."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, and only tensors can be averaged")
    dtype = tensor.dtype
    active = active and (dtype.is_floating_point or dtype.is_complex)
    if active and tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse, and only dense tensors can be averaged")
    if active and dtype not in AVERAGED:
        raise TypeError(f"{name} has dtype {dtype}, and only floats of 16 bits or more can be averaged")
    if active and tensor.is_meta:
        raise TypeError(f"{name} is on the meta device, so it has no values to average")
    if active and not tensor.is_contiguous() and repeats_elements(tensor):
        raise TypeError(f"{name} is an expanded view, so the average cannot be written to it. Pass a clone.")
    if tensor.is_conj():
        raise TypeError(f"{name} is a conjugate view, so the average cannot be written to it. Call resolve_conj().")
    tensor = as_real(tensor)
    return Slot(name, tensor.shape, tensor.dtype, tensor, active, kind, floor)


def absent_slot(name: str, like: torch.Tensor, kind: Kind) -> Slot:
    """Describe a tensor that only other peers may have."""
    shape = torch.Size([*like.shape, 2]) if like.is_complex() else like.shape
    dtype = (getattr(like, "grad_dtype", None) if kind is Kind.GRADIENT else None) or like.dtype
    return Slot(name, shape, dtype.to_real() if like.is_complex() else dtype, None, active=False, kind=kind)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() and tensor.layout == torch.strided else tensor


def strategys_name(name: str) -> str:
    """Return the name of the slot for one of a strategy's own tensors."""
    return f"the strategy's {name[-MAX_NAME * 3 // 4 :]}"


def change_from(origin: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return rounded_like(origin, tensor) - tensor


def rounded_like(origin: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return where `tensor` started from. Were that rounding counted as a change, it would undo all small ones."""
    return origin if origin.dtype is tensor.dtype else origin.to(tensor.dtype).to(origin.dtype)


def repeats_elements(tensor: torch.Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def describe(slots: Sequence[Slot]) -> tuple[tuple[str, str], ...]:
    return tuple((slot.name, f"{str(slot.dtype).removeprefix('torch.')} {tuple(slot.shape)}") for slot in slots)


def digest_of(schema: tuple[tuple[str, str], ...]) -> bytes:
    return blake3.blake3(msgspec.msgpack.encode(schema)).digest(16)


def pack_flags(flags: Sequence[bool]) -> bytes:
    return np.packbits(np.array(flags, dtype=bool)).tobytes()


def unpack_flags(packed: bytes, count: int) -> list[int]:
    """Flags past the end of `packed` are 0."""
    return list(np.unpackbits(np.frombuffer(packed or b"\0", np.uint8), count=count).tolist())
