"""Lets another thread read a trainer's GPU tensors without waiting for the whole device.

That wait would break a CUDA graph capture. Under FSDP2 it would include the next all-gather, which waits for rank 0.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch


class Fence:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._devices = {each.device for each in tensors if each.is_cuda}
        self._marks: list[tuple[torch.cuda.Stream, torch.cuda.Event]] = []
        self.mark()

    def mark(self) -> None:
        """The training thread has queued all that it writes to the tensors, up to here."""
        streams = map(torch.cuda.current_stream, self._devices)
        self._marks = [(stream, stream.record_event()) for stream in streams]

    @contextlib.contextmanager
    def passed(self, *, with_later_work: bool) -> Iterator[None]:
        """Work on streams of our own, which wait for the last mark, or for all that the trainer has queued by now."""
        with contextlib.ExitStack() as stack:
            for stream, event in self._marks:
                own = _reading_stream(stream.device)
                own.wait_event(stream.record_event() if with_later_work else event)
                stack.enter_context(torch.cuda.stream(own))
            yield


@functools.cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
