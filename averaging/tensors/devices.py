"""Copies between the host and a device: in buckets, with one wait each, and through a little pinned memory."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

HOST = torch.device("cpu")
BUCKET_BYTES = 16 << 20  # a power of two, because torch rounds pinned sizes up to one

_pinned: collections.deque[torch.Tensor] = collections.deque(maxlen=2)  # for the training thread and the worker


def moved(tensors: Iterable[torch.Tensor], devices: torch.device | Iterable[torch.device]) -> Iterator[torch.Tensor]:
    """Yield each tensor on its wanted device. One that is there already is not copied."""
    wanted = itertools.repeat(devices) if isinstance(devices, torch.device) else devices
    bucket: list[tuple[torch.Tensor, torch.device]] = []
    nbytes = 0
    for tensor, device in zip(tensors, wanted, strict=False):
        if tensor.device == device and not bucket:
            yield tensor
            continue
        if nbytes + tensor.nbytes > BUCKET_BYTES:
            yield from _moved_together(bucket)
            bucket = []
            nbytes = 0
        bucket.append((tensor, device))
        nbytes += tensor.nbytes
    yield from _moved_together(bucket)


@torch.no_grad()
def copy_all(targets: Sequence[torch.Tensor], values: Iterable[torch.Tensor]) -> None:
    for target, value in zip(targets, moved(values, (each.device for each in targets)), strict=True):
        with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
            target.copy_(value)


def common_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    devices = {each.device for each in tensors}
    return devices.pop() if len(devices) == 1 else HOST


class SideStream:
    """A round's work on a GPU. It follows what the caller has queued so far, and holds up nothing that comes later."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _side_stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def entered(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def join(self) -> None:
        """Have the caller's stream wait for that work."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@torch.no_grad()
def _moved_together(bucket: list[tuple[torch.Tensor, torch.device]]) -> list[torch.Tensor]:
    results = [tensor for tensor, _ in bucket]
    routes = collections.defaultdict(list)
    for index, (tensor, device) in enumerate(bucket):
        if tensor.device != device:
            routes[tensor.device, device, tensor.dtype].append(index)
    for (_, device, _), indices in routes.items():
        parts = [dense(results[index]).reshape(-1) for index in indices]
        joined = _crossed(parts[0] if len(parts) == 1 else torch.cat(parts), device)
        for index, part in zip(indices, joined.split([len(each) for each in parts]), strict=True):
            results[index] = part.view(results[index].shape)
    return results


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A copy turns 8-bit statistics into floats."""
    if hasattr(tensor, "__tensor_flatten__"):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return tensor.detach()


def _crossed(flat: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Each copy blocks until its stream has done it, so the staging memory is free again at once."""
    staging = _take_pinned() if {flat.device.type, device.type} == {"cpu", "cuda"} else None
    if staging is None:
        return flat.to(device)
    result = torch.empty_like(flat, device=device)
    typed = staging.view(flat.dtype)
    for target, source in zip(result.split(len(typed)), flat.split(len(typed)), strict=True):
        target.copy_(typed[: len(source)].copy_(source))
    _pinned.append(staging)
    return result


def _take_pinned() -> torch.Tensor | None:
    with contextlib.suppress(IndexError):
        return _pinned.pop()
    with contextlib.suppress(RuntimeError), torch.inference_mode(False):  # WSL2 can refuse it
        return torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    return None
