"""A state as pieces of bytes, each with a hash. A piece never spans two tensors, so equal tensors have equal hashes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import blake3
import msgspec
import torch

from averaging.background import finished_before_exit
from averaging.limits import MAX_METADATA_BYTES, MAX_STATE_CHUNKS, MAX_STATE_TENSORS
from averaging.protocol.wire.state_messages import HASH_BYTES, STATE_CHUNK_BYTES, Manifest
from averaging.tensors import trees
from averaging.tensors.buffers import bytes_to_read, copy_bytes, tensor_in, unshared_bytes
from averaging.tensors.devices import HOST, copy_all, moved

Contents = tuple[Any, list[torch.Tensor]]  # metadata, which may hold more tensors, and then the main ones

_NAMES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
"""
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split() if hasattr(torch, name)}


class Piece(NamedTuple):
    tensor: int
    start: int  # within the tensor
    nbytes: int
    offset: int  # within the whole state


class Image:
    """This one is in memory. A tensor gets its room when its first piece comes."""

    def __init__(self, manifest: Manifest, max_bytes: float = math.inf) -> None:
        """Raises ValueError if `manifest` is unsound, or describes too much."""
        self.manifest = manifest
        self.kinds: list[tuple[torch.dtype, tuple[int, ...]]] = []
        for dtype, shape in manifest.tensors:
            if dtype not in DTYPES or math.prod(filter(None, shape)) >= 1 << 48:
                raise ValueError(f"a tensor of dtype {dtype} and shape {shape} cannot be shared")
            self.kinds.append((DTYPES[dtype], shape))
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in self.kinds]
        self.nbytes = sum(sizes)
        if self.nbytes > (most := min(max_bytes, MAX_STATE_CHUNKS * STATE_CHUNK_BYTES)):
            raise ValueError(f"the state has {self.nbytes} bytes, and the limit (max_state_bytes) is {most}")
        self.pieces: list[Piece] = []
        offset = 0
        for index, size in enumerate(sizes):
            for start in range(0, size, STATE_CHUNK_BYTES):
                self.pieces.append(Piece(index, start, min(STATE_CHUNK_BYTES, size - start), offset + start))
            offset += size
        self.missing = set(range(len(self.pieces)))
        self._sizes = sizes
        self._memory: dict[int, memoryview] = {}

    @staticmethod
    @finished_before_exit()
    @torch.no_grad()
    def of(metadata: object, tensors: Sequence[torch.Tensor]) -> "Image":
        """Copy a state, on the caller's streams. Call `hash_pieces` next, which needs no lock."""
        manifest, everything = manifest_of(metadata, tensors)
        return Image(manifest).holding(everything)

    def holding(self, tensors: Sequence[torch.Tensor]) -> Self:
        copy_all(self._tensors(), (each if each.layout is torch.strided else each.to_dense() for each in tensors))
        self.missing.clear()
        return self

    def hash_pieces(self) -> None:
        hashes = b"".join(_hash(self.piece(index)) for index in range(len(self.pieces)))
        self.manifest = Manifest(self.manifest.metadata, self.manifest.tensors, hashes)

    @property
    def digest(self) -> bytes:
        return blake3.blake3(msgspec.msgpack.encode(self.manifest)).digest(16)

    def piece(self, index: int) -> memoryview:
        piece = self.pieces[index]
        return self._memory_of(piece.tensor)[piece.start : piece.start + piece.nbytes]

    def hash_of(self, index: int) -> bytes:
        return self.manifest.hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]

    def is_promised(self, index: int, data: memoryview) -> bool:
        return len(data) == self.pieces[index].nbytes and _hash(data) == self.hash_of(index)

    def fill(self, index: int, data: memoryview) -> bool:
        """Store one piece, and return whether it is the one that the manifest promised."""
        if not self.is_promised(index, data):
            return False
        self._write(index, data)
        self.missing.discard(index)
        return True

    def reuse(self, earlier: Iterable["Image"], tensors: Iterable[torch.Tensor]) -> None:
        """Fill in the pieces that an earlier download or one of our own tensors has too."""
        wanted: dict[bytes, list[int]] = {}
        for index in self.missing:
            wanted.setdefault(self.hash_of(index), []).append(index)
        for image in earlier:
            for theirs in set(range(len(image.pieces))) - image.missing:
                for index in wanted.pop(image.hash_of(theirs), ()):
                    self.fill(index, image.piece(theirs))
        kinds = {self.kinds[self.pieces[index].tensor] for index in self.missing}
        alike = (each for each in tensors if (each.dtype, tuple(each.shape)) in kinds)
        for tensor in moved((each for each in alike if each.layout == torch.strided and not each.is_meta), HOST):
            for data in _pieces_of(tensor):
                for index in wanted.pop(_hash(data), ()):
                    self.fill(index, data)

    def preview(self) -> Contents:
        """Return the state with tensors on the meta device, to check it before it is downloaded."""
        blanks = {(dtype, shape): torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in set(self.kinds)}
        return self._contents([blanks[kind] for kind in self.kinds])

    def restated(self, change: Callable[[Contents], Contents]) -> Manifest:
        """Return the manifest of a state with other metadata and the same tensors, which need not be read for it."""
        blanks = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in self.kinds]
        metadata, everything = change(self._contents(blanks))
        packed = trees.pack([metadata, len(everything)], everything)
        places = {id(each): index for index, each in enumerate(blanks)}
        order = [places[id(each)] for each in everything]
        hashes = [b""] * len(blanks)
        for index, piece in enumerate(self.pieces):
            hashes[piece.tensor] += self.hash_of(index)
        return Manifest(packed, tuple(self.manifest.tensors[i] for i in order), b"".join(hashes[i] for i in order))

    def outline(self) -> tuple[Any, list[Any]]:
        """Return the state with `hash_of_tensor` in place of each tensor. That needs only the manifest."""
        hashers = [_hasher_for(*kind) for kind in self.kinds]
        for index, piece in enumerate(self.pieces):
            hashers[piece.tensor].update(self.hash_of(index))
        return self._contents([hasher.digest(HASH_BYTES) for hasher in hashers])

    def contents(self) -> Contents:
        return self._contents(self._tensors())

    def contents_in(
        self, room_for: Callable[[torch.Size, torch.dtype], torch.Tensor], choose: Callable[[Contents], list[Any]]
    ) -> Contents:
        """Return the state with copies of the tensors that `choose` picks from a preview, and blanks for the rest."""
        tensors = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in self.kinds]
        chosen = set(map(id, choose(self._contents(tensors))))
        tensors = [room_for(each.shape, each.dtype) if id(each) in chosen else each for each in tensors]
        for index, piece in enumerate(self.pieces):
            if not (tensor := tensors[piece.tensor]).is_meta:
                place = tensor.view(-1).view(torch.uint8)[piece.start : piece.start + piece.nbytes]
                copy_bytes(place.numpy().data, self.piece(index))
        return self._contents(tensors)

    def _write(self, index: int, data: memoryview) -> None:
        copy_bytes(self.piece(index), data)

    def _memory_of(self, index: int) -> memoryview:
        if index not in self._memory:
            self._memory[index] = unshared_bytes(self._sizes[index])
        return self._memory[index]

    @torch.inference_mode(False)  # it outlives the caller's mode
    def _tensor(self, index: int) -> torch.Tensor:
        dtype, shape = self.kinds[index]
        return tensor_in(self._memory_of(index), shape, dtype)

    def _tensors(self) -> list[torch.Tensor]:
        return list(map(self._tensor, range(len(self.kinds))))

    def _contents(self, everything: list[Any]) -> Contents:
        match trees.unpack(self.manifest.metadata, everything):
            case [metadata, int(count)]:
                return metadata, everything[:count]
        raise ValueError("the state's metadata is malformed")


def manifest_of(metadata: object, tensors: Sequence[torch.Tensor]) -> tuple[Manifest, list[torch.Tensor]]:
    """Return one with no hashes yet, and all its tensors."""
    everything = list(tensors)
    packed = trees.pack([metadata, len(everything)], everything)
    if len(packed) > MAX_METADATA_BYTES or len(everything) > MAX_STATE_TENSORS:
        raise ValueError(f"its {len(packed)} bytes of metadata or its {len(everything)} tensors are too many")
    kinds = tuple((str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)) for tensor in everything)
    return Manifest(packed, kinds, b""), everything


def hash_of_tensor(tensor: torch.Tensor) -> bytes:
    hasher = _hasher_for(tensor.dtype, tuple(tensor.shape))
    dense = tensor.detach() if tensor.layout is torch.strided else tensor.to_dense()
    for data in _pieces_of(next(moved([dense], HOST))):
        hasher.update(_hash(data))
    return hasher.digest(HASH_BYTES)


def _hasher_for(dtype: torch.dtype, shape: tuple[int, ...]) -> blake3.blake3:
    return blake3.blake3(f"{dtype} {shape}".encode())


def _hash(data: memoryview) -> bytes:
    return blake3.blake3(data.cast("B")).digest(HASH_BYTES)


def _pieces_of(tensor: torch.Tensor) -> Iterator[memoryview]:
    data = bytes_to_read(tensor)
    return (data[start : start + STATE_CHUNK_BYTES] for start in range(0, len(data), STATE_CHUNK_BYTES))
