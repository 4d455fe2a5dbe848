"""Takes back the clipping that a loop has applied to its own gradients, so that their mean can be clipped instead."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
import torch
from torch.nn.utils import clip_grad

from averaging.limits import MAX_CLIPS_BYTES
from averaging.tensors.slots import pack_flags, unpack_flags

Parameters = Sequence[torch.Tensor]

_NORM_EPSILON = 1e-6  # torch's


class Clip(msgspec.Struct, frozen=True, array_like=True):
    limit: float
    norm_type: float | None  # None clips each value
    parameters: bytes  # a bit for each, or empty for all


class _Call(NamedTuple):
    parameters: Parameters
    limit: float
    norm_type: float | None
    undo: Callable[[], None]


class Clipping:
    """It sees torch's clipping functions called on `parameters`, until it is closed."""

    def __init__(self, parameters: Callable[[], Parameters]) -> None:
        self._parameters = parameters
        self._calls: list[_Call] = []
        self._marks: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], int]] = {}  # of gradients, once clipped
        self._undone = b""
        _tap.add(self)

    def close(self) -> None:
        _tap.remove(self)

    def undo(self) -> None:
        """Gradients that the loop has changed since, as by adding noise, were meant to be clipped first."""
        self.drop_stale_calls()
        calls, self._calls = self._calls, []
        with torch.no_grad():
            for call in reversed(calls):
                call.undo()
        if calls:
            self._undone = msgspec.msgpack.encode([Clip(*call[1:3], self._flags(call.parameters)) for call in calls])
        if len(self._undone) > MAX_CLIPS_BYTES:
            raise ValueError(
                f"The loop clips {len(calls)} sets of gradients, which is too many. Use LocalSGD or DiLoCo."
            )

    def take(self) -> bytes:
        """Return what has been undone, for `clip`."""
        undone, self._undone = self._undone, b""
        return undone

    def covers(self, parameters: Parameters) -> bool:
        clipped = {each for each in parameters if each.grad is not None}
        return bool(clipped) and clipped <= set(self._parameters())

    def drop_stale_calls(self) -> None:
        changed = {each for each, mark in self._marks.items() if not _is_as_marked(each.grad, *mark)}
        self._calls = [call for call in self._calls if changed.isdisjoint(call.parameters)]
        self._marks = self._marks if self._calls else {}

    def note(self, call: _Call) -> None:
        self._calls.append(call)
        gradients = ((each, each.grad) for each in call.parameters)
        self._marks |= {each: (weakref.ref(grad), grad._version) for each, grad in gradients if grad is not None}

    def _flags(self, parameters: Parameters) -> bytes:
        clipped = set(parameters)
        flags = [each in clipped for each in self._parameters()]
        return b"" if all(flags) else pack_flags(flags)


def clip(parameters: Parameters, packed: bytes) -> None:
    """Do to the gradients what a loop had done to its own. What is malformed is passed over, on every peer alike."""
    try:
        clips = msgspec.msgpack.decode(packed, type=list[Clip]) if packed else []
    except msgspec.DecodeError:
        return
    with _tap.bypassed:
        for each in clips:
            flags = unpack_flags(each.parameters, len(parameters)) if each.parameters else [1] * len(parameters)
            chosen = [one for one, flag in zip(parameters, flags, strict=True) if flag and one.grad is not None]
            if not (chosen and each.limit >= 0):
                continue
            if each.norm_type is None:
                clip_grad.clip_grad_value_(chosen, each.limit)
            elif each.norm_type > 0:
                clip_grad.clip_grad_norm_(chosen, each.limit, each.norm_type)


class _Bypass(threading.local):
    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class _Tap:
    """torch has no hook here. Its decorator holds each function in a cell, which every way of importing it shares."""

    def __init__(self) -> None:
        self.bypassed = _Bypass()
        self._watchers: tuple[Clipping, ...] = ()
        self._real: list[tuple[Any, Callable[..., Any]]] = []
        self._lock = threading.Lock()

    def add(self, watcher: Clipping) -> None:
        with self._lock:
            for name, handler in _HANDLERS.items() if not self._watchers else ():
                (cell,) = getattr(clip_grad, name).__closure__
                self._real.append((cell, cell.cell_contents))
                tapped = functools.partial(torch.compiler.disable(self._on_call), cell.cell_contents, handler)
                cell.cell_contents = tapped
            self._watchers += (watcher,)

    def remove(self, watcher: Clipping) -> None:
        with self._lock:
            self._watchers = tuple(each for each in self._watchers if each is not watcher)
            while self._real and not self._watchers:
                cell, real = self._real.pop()
                cell.cell_contents = real

    def _on_call(
        self, real: Callable[..., Any], handler: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any
    ) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        watcher = None if self.bypassed.depth else next((each for each in self._watchers if each.covers(listed)), None)
        if watcher is None:
            return real(listed, *args, **kwargs)
        watcher.drop_stale_calls()
        with self.bypassed:
            result, call = handler(functools.partial(real, listed, *args, **kwargs), listed, *args, **kwargs)
        watcher.note(call)
        return result


def _by_norm(
    real: Callable[[], Any], parameters: Parameters, max_norm: float, norm_type: float = 2.0, *_: Any, **__: Any
) -> tuple[Any, _Call]:
    total = real()
    return total, _scaled(parameters, float(max_norm), float(norm_type), total)


def _by_given_norm(
    real: Callable[[], Any], parameters: Parameters, max_norm: float, total_norm: torch.Tensor, *_: Any, **__: Any
) -> tuple[Any, _Call]:
    return real(), _scaled(parameters, float(max_norm), 2.0, total_norm)


def _by_value(
    real: Callable[[], Any], parameters: Parameters, clip_value: float, *_: Any, **__: Any
) -> tuple[Any, _Call]:
    copies = [(each, each.clone()) for each in _gradients(parameters)]

    def undo() -> None:
        for gradient, copy in copies:
            gradient.copy_(copy)

    return real(), _Call(parameters, float(clip_value), None, undo)


def _scaled(parameters: Parameters, limit: float, norm_type: float, total: torch.Tensor) -> _Call:
    factor = (limit / (total + _NORM_EPSILON)).clamp(max=1.0)

    def undo() -> None:
        whole = factor.full_tensor() if hasattr(factor, "full_tensor") else factor
        if 0 < limit < math.inf and (number := float(whole)) < 1:
            for gradient in _gradients(parameters):
                gradient.div_(number)

    return _Call(parameters, limit, norm_type, undo)


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [each.grad for each in parameters if each.grad is not None]


def _is_as_marked(gradient: torch.Tensor | None, reference: weakref.ref[torch.Tensor], version: int) -> bool:
    return gradient is not None and reference() is gradient and gradient._version == version


_HANDLERS: dict[str, Callable[..., Any]] = {
    "clip_grad_norm_": _by_norm,
    "_clip_grads_with_norm_": _by_given_norm,
    "clip_grad_value_": _by_value,
}
_tap = _Tap()
