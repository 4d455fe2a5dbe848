"""A round's means as a joiner gets them. What travelled in a codec's bytes stays in those bytes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch

from averaging.codecs.base import Codec, decoded, wide
from averaging.protocol.wire.fields import Count, Name
from averaging.rounds.layout import MAX_CHUNK, Chunk, Layout
from averaging.tensors.buffers import Buffer, unshared_empty
from averaging.tensors.devices import copy_all
from averaging.tensors.slots import Slot
from averaging.tensors.snapshot import is_finite


class _Part(msgspec.Struct, array_like=True):
    """The next values of one or more tensors."""

    counts: list[tuple[Name, Count]]
    is_coded: bool
    is_second_moment: bool
    data: Any


def record(
    slots: Sequence[Slot], layout: Layout, result: Buffer, coded: Mapping[int, torch.Tensor], codec: Codec | None
) -> list[Any]:
    """`coded` has the chunks that can be decoded with no reference to an earlier round."""

    plain = [chunk for index, chunk in enumerate(layout.chunks) if index not in coded]
    copies = _host_copies([result.tensor(chunk.start, chunk.dtype, chunk.shape) for chunk in plain])

    def part(index: int, chunk: Chunk) -> list[Any]:
        counts = [[slots[slot].name, (stop - start) // chunk.dtype.itemsize] for slot, start, stop in chunk.pieces]
        if index in coded:
            return [counts, True, chunk.codec is not codec, coded[index]]
        return [counts, False, False, next(copies)]

    return [part(index, chunk) for index, chunk in enumerate(layout.chunks)]


def record_whole(means: Mapping[str, torch.Tensor]) -> list[Any]:
    copies = zip(means, _host_copies(list(means.values())), strict=True)
    return [[[[name, each.numel()]], False, False, each.view(-1)] for name, each in copies]


def _host_copies(tensors: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    copies = [unshared_empty(each.shape, each.dtype) for each in tensors]
    copy_all(copies, tensors)
    return iter(copies)


def recorded_bytes(parts: Sequence[Any]) -> int:
    return sum(data.nbytes for *_, data in parts)


def means_in(recording: object, known: Mapping[str, Slot], codec: Codec | None) -> dict[str, torch.Tensor]:
    """Raises ValueError unless they fit the `known` slots, and are finite."""
    means: dict[str, torch.Tensor] = {}
    filled: dict[str, int] = {}
    for part in msgspec.convert(recording, list[_Part]):
        names = [name for name, _ in part.counts]
        if not names or not known.keys() >= set(names):
            raise ValueError("a round averaged tensors that this peer does not have")
        counts = [count for _, count in part.counts]
        values = _values_of(part, sum(counts), known[names[0]].dtype, codec)
        for name, piece in zip(names, values.split(counts), strict=True):
            if name not in means:
                means[name] = unshared_empty(known[name].shape, known[name].dtype)
            start = filled.get(name, 0)
            filled[name] = start + len(piece)
            if filled[name] > means[name].numel():
                raise ValueError(f"a round's mean does not fit {name}")
            means[name].view(-1)[start : filled[name]] = piece
    if any(filled[name] != mean.numel() or not is_finite(mean) for name, mean in means.items()):
        raise ValueError("a round's mean is incomplete, or holds NaN or infinity")
    return means


def rounded(values: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Write decoded values as every member does: within the type's range, and with no -0.0."""
    limit = torch.finfo(out.dtype).max
    return torch.add(values.clamp_(-limit, limit).to(out.dtype), 0.0, out=out)


def _values_of(part: _Part, count: int, dtype: torch.dtype, codec: Codec | None) -> torch.Tensor:
    if not part.is_coded:
        if not isinstance(part.data, torch.Tensor) or part.data.shape != (count,):
            raise ValueError("a round's mean is malformed")
        return part.data
    codec = codec.for_second_moments() if codec and part.is_second_moment else codec
    if codec is None or count > MAX_CHUNK or getattr(part.data, "shape", None) != (codec.nbytes(count, wide(dtype)),):
        raise ValueError("a round was compressed in another way than this peer's")
    return rounded(decoded(codec, part.data, count, wide(dtype)), torch.empty(count, dtype=dtype, device="cpu"))
