"""A state as one run of bytes, with a hash for each chunk."""

import math
from collections.abc import Sequence
from typing import Any, Self

import blake3
import torch

from averaging.background import finished_before_exit
from averaging.limits import MAX_METADATA_BYTES, MAX_STATE_CHUNKS, MAX_STATE_TENSORS
from averaging.protocol.state_messages import HASH_BYTES, STATE_CHUNK_BYTES, Manifest
from averaging.tensors import trees
from averaging.tensors.buffers import Buffer, aligned

State = tuple[Any, list[torch.Tensor]]

_ALIGNMENT = 16  # complex128
_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _NAMES.split()}


class Image:
    def __init__(self, manifest: Manifest, max_bytes: float = math.inf) -> None:
        """Make room for the state that `manifest` describes. Raises ValueError if it is unsound or too large."""
        self.manifest = manifest
        self._places: list[tuple[int, torch.dtype, tuple[int, ...]]] = []
        self.nbytes = 0
        for dtype, shape in manifest.tensors:
            if dtype not in _DTYPES or math.prod(filter(None, shape)) >= 1 << 48:
                raise ValueError(f"a tensor of dtype {dtype} and shape {shape} cannot be shared")
            self._places.append((self.nbytes, _DTYPES[dtype], shape))
            self.nbytes = aligned(self.nbytes + math.prod(shape) * _DTYPES[dtype].itemsize, _ALIGNMENT)
        self.pieces = aligned(self.nbytes, STATE_CHUNK_BYTES) // STATE_CHUNK_BYTES
        if self.nbytes > (most := min(max_bytes, MAX_STATE_CHUNKS * STATE_CHUNK_BYTES)):
            raise ValueError(f"the state has {self.nbytes} bytes, and the limit (max_state_bytes) is {most}")
        self._buffer = Buffer(self.nbytes)

    @classmethod
    @finished_before_exit()
    @torch.no_grad()
    def of(cls, metadata: object, tensors: Sequence[torch.Tensor]) -> Self:
        """Copy a state. Call `seal` next, which needs no lock."""
        everything = list(tensors)
        packed = trees.pack([metadata, len(everything)], everything)
        if len(packed) > MAX_METADATA_BYTES or len(everything) > MAX_STATE_TENSORS:
            raise ValueError(f"its {len(packed)} bytes of metadata or its {len(everything)} tensors are too many")
        kinds = tuple((str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)) for tensor in everything)
        image = cls(Manifest(packed, kinds, b""))
        for device in {tensor.device for tensor in everything if tensor.is_cuda}:
            torch.cuda.synchronize(device)  # the trainer may be on a stream of its own
        for tensor, place in zip(everything, image._places, strict=True):
            copy = image._buffer.tensor(*place).copy_(tensor.to_dense())
            end = place[0] + copy.nbytes
            image._buffer.bytes[end : aligned(end, _ALIGNMENT)] = bytes(-end % _ALIGNMENT)  # or old memory would leak
        return image

    def seal(self) -> None:
        hashes = b"".join(blake3.blake3(self.piece(index)).digest() for index in range(self.pieces))
        self.manifest = Manifest(self.manifest.metadata, self.manifest.tensors, hashes)

    def piece(self, index: int) -> memoryview:
        return self._buffer.bytes[index * STATE_CHUNK_BYTES : min(self.nbytes, (index + 1) * STATE_CHUNK_BYTES)]

    def fill(self, index: int, data: memoryview) -> bool:
        """Store one piece, and return whether it is the one that the manifest promised."""
        promised = self.manifest.hashes[index * HASH_BYTES : (index + 1) * HASH_BYTES]
        if len(data) != len(self.piece(index)) or blake3.blake3(bytes(data)).digest() != promised:
            return False
        self.piece(index)[:] = data
        return True

    def preview(self) -> State:
        """Return the state with tensors on the meta device, to check it before it is downloaded."""
        return self._state([torch.empty(shape, dtype=dtype, device="meta") for _, dtype, shape in self._places])

    def state(self) -> State:
        # Copies, because torch.save refuses views of one storage that differ in dtype.
        return self._state([self._buffer.tensor(*place).clone() for place in self._places])

    def _state(self, everything: list[torch.Tensor]) -> State:
        match trees.unpack(self.manifest.metadata, everything):
            case [metadata, int(count)]:
                return metadata, everything[:count]
        raise ValueError("the state's metadata is malformed")
