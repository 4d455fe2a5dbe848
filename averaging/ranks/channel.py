"""A socket between two ranks of one peer.

The user's process group is used only to meet. A collective there could cross one of the user's own, would time out
while the peer waits for others, and under NCCL would put whole tensors on a device.
"""

import contextlib
import io
import os
import pickle
import select
import socket
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from averaging.errors import RankError
from averaging.tensors.buffers import bytes_to_read, tensor_in, unshared_bytes
from averaging.timeouts import RANK_WAIT_SECONDS

_LENGTH_BYTES = 8


class Channel:
    """Both ends are one user's processes, so messages are pickled. Tensors follow as bytes, and land on the host."""

    def __init__(self, connection: socket.socket, rank: int) -> None:
        self.rank = rank  # of the other end
        self._socket = connection
        self._process = os.getpid()
        connection.settimeout(RANK_WAIT_SECONDS)

    def send(self, message: object) -> None:
        packed = io.BytesIO()
        pickler = _Pickler(packed)
        pickler.tensors = []
        pickler.dump(message)
        try:
            self._socket.sendall(packed.tell().to_bytes(_LENGTH_BYTES) + packed.getvalue())
            for tensor in pickler.tensors:
                self._socket.sendall(bytes_to_read(tensor) if tensor.numel() else b"")
        except OSError as error:
            raise self._failure(error) from None

    def receive(self, *, is_patient: bool = False) -> Any:
        """With `is_patient`, wait for as long as the other end lives."""
        if is_patient:
            self._has_news(None)
        packed = self._read(int.from_bytes(self._read(_LENGTH_BYTES)))
        unpickler = _Unpickler(io.BytesIO(packed))
        unpickler.channel = self
        return unpickler.load()

    def check(self) -> None:
        """Raise if the other end has gone, where it has no reason to speak."""
        if self._has_news(0):
            raise self._failure(EOFError())

    def close(self) -> None:
        if self._process == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # a DataLoader's workers hold copies
        self._socket.close()

    def read_tensor(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        return tensor_in(self._read(shape.numel() * dtype.itemsize), shape, dtype)

    def _has_news(self, milliseconds: int | None) -> bool:
        if self._socket.fileno() < 0:
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(milliseconds))

    def _read(self, nbytes: int) -> memoryview:
        rest = data = unshared_bytes(nbytes)
        try:
            while rest:
                if not (count := self._socket.recv_into(rest)):
                    raise EOFError
                rest = rest[count:]
        except (OSError, EOFError) as error:
            raise self._failure(error) from None
        return data

    def _failure(self, error: Exception) -> RankError:
        if isinstance(error, TimeoutError):
            return RankError(
                f"Rank {self.rank} did not make the same call as this one within {RANK_WAIT_SECONDS:.0f} s."
            )
        return RankError(f"Rank {self.rank} of this peer has died, raised or shut down. Its log says why.")


class _Pickler(pickle.Pickler):
    tensors: list[torch.Tensor]

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, torch.Tensor):
            return None
        self.tensors.append(value.resolve_conj().to_dense())
        return value.shape, value.dtype


class _Unpickler(pickle.Unpickler):
    channel: Channel

    def persistent_load(self, kind: Any) -> torch.Tensor:
        return self.channel.read_tensor(*kind)


class Link(NamedTuple):
    """Between rank 0 and one other. Each channel has one thread at each end."""

    orders: Channel  # between the training threads, while both are in a call
    shards: Channel  # rank 0 asks for tensors, at any time
    indices: Channel  # the other's sampler asks for indices

    def close(self) -> None:
        for channel in self:
            channel.close()


def connect(group: dist.ProcessGroup, tensors: object, device: torch.device) -> list[Link]:
    """Return rank 0's links to the others, or the one link to rank 0. The ranks must agree on `tensors`."""
    rank = dist.get_rank(group)
    size = dist.get_world_size(group)
    # Only this user can enter the folder. TMPDIR can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="peermean-", dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as server:
        path = str(Path(folder, "ranks"))
        server.bind(path)
        server.listen(size * len(Link._fields))
        server.settimeout(RANK_WAIT_SECONDS)
        everyone: list[Any] = [None] * size
        # NCCL sends objects from the current device, which is GPU 0 on every rank unless the script has set it.
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(everyone, (path, socket.gethostname(), tensors), group)
        if len({host for _, host, _ in everyone}) > 1:
            raise ValueError("The ranks of one peer must be on one machine. Give each machine its own process group.")
        if any(theirs != tensors for *_, theirs in everyone):
            raise ValueError(
                "The ranks hold different parameters, as under pipeline or expert parallelism. "
                "Only DDP and FSDP2 are supported."
            )
        if rank:
            return [Link(*(_dial(everyone[0][0], (rank, name)) for name in Link._fields))]
        channels = dict(_accept(server) for _ in range((size - 1) * len(Link._fields)))
        return [Link(*(channels[other, name] for name in Link._fields)) for other in range(1, size)]


def _dial(path: str, name: tuple[int, str]) -> Channel:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    channel = Channel(connection, 0)
    channel.send(name)
    return channel


def _accept(server: socket.socket) -> tuple[tuple[int, str], Channel]:
    channel = Channel(server.accept()[0], -1)
    name = channel.receive()
    channel.rank = name[0]
    return name, channel
