"""A run's current weights, as a safetensors file."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from averaging.engine.state.download import NoStateError
from averaging.engine.state.image import State
from averaging.watching.observer import Observer
from peers.text import printable

FORMAT_VERSION = "1"


@dataclass(frozen=True)
class Weights:
    run: str
    step: int
    tensors: dict[str, torch.Tensor]

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a crash leaves either the old one or the new one."""
        path = path.resolve()
        draft = path.with_name(f".peermean-{os.urandom(4).hex()}.part")
        metadata = {"format": "pt", "peermean_version": FORMAT_VERSION, "run": self.run, "step": str(self.step)}
        try:
            safetensors.torch.save_file(self.tensors, draft, metadata)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(path)
        except safetensors.SafetensorError as error:
            raise OSError(printable(error)) from error
        finally:
            draft.unlink(missing_ok=True)


async def fetch(observer: Observer, run: str, max_bytes: int) -> Weights:
    """Raises NoStateError with the reason."""
    if not observer.watched:
        await observer.roster.refresh()
    if observer.obstacle:
        raise NoStateError(f"a peer of that run is listed, but {observer.obstacle}")
    reported = [report.step or 0 for report in (await observer.poll()).values() if report]
    state = await observer.download(_validate, max_bytes, None, None)
    step = state[0].get("step") if isinstance(state[0], dict) else None
    return Weights(run, step if type(step) is int else max(reported, default=0), _named(state))


def saved_step(path: Path, run: str) -> int:
    """Return the step of this run's checkpoint at `path`, or -1 if that is not one."""
    with contextlib.suppress(OSError, ValueError, KeyError, safetensors.SafetensorError):
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if metadata["run"] == run:
            return int(metadata["step"])
    return -1


def _named(state: State) -> dict[str, torch.Tensor]:
    metadata, tensors = state
    names = metadata.get("full_names", metadata.get("names")) if isinstance(metadata, dict) else None
    if isinstance(names, list) and all(isinstance(name, str) and name != "__metadata__" for name in names):
        with contextlib.suppress(ValueError):
            if len(named := dict(zip(names, tensors, strict=True))) == len(tensors):
                return named
    return {f"tensor {index}": tensor for index, tensor in enumerate(tensors)}


def _validate(state: State) -> None:
    for name, tensor in _named(state).items():
        if not tensor.is_meta and tensor.is_floating_point() and tensor.isnan().any():
            raise ValueError(f"its {name} holds NaN")
