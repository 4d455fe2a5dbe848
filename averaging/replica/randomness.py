"""Random numbers: each peer's own for its data and dropout, and the same on all for an optimizer that draws."""

import contextlib
import os
import pickle
import random
import threading
from collections.abc import Iterable, Iterator

import blake3
import numpy as np
import torch
from torch.utils import data

from averaging.objects import instances_of
from averaging.replica import portable

MARK_BYTES = 4

_generators_lock = threading.RLock()  # peers that share a process share its generators
_TOKEN = os.urandom(16)


def stream_marks() -> tuple[bytes, ...]:
    """Return a short hash of this process, and then of how each library is seeded."""
    parts = [(_TOKEN, os.getpid()), torch.initial_seed(), np.random.get_state(), random.getstate()]
    return tuple(blake3.blake3(pickle.dumps(each)).digest(MARK_BYTES) for each in parts)


def reseed(salt: bytes) -> None:
    """Move this process's streams to a place that depends on where they are, and on `salt`."""

    def derived(state: object) -> int:
        raw = state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
        return int.from_bytes(blake3.blake3(salt + raw).digest(4))

    with _generators_lock:
        torch.manual_seed(derived(torch.get_rng_state()))
        np.random.seed(derived(np.random.get_state()))
        random.seed(derived(random.getstate()))
        readers: list[object] = instances_of(data.Sampler, data.DataLoader)
        for generator in {vars(each).get("generator") for each in readers} - {torch.default_generator}:
            if isinstance(generator, torch.Generator):
                generator.manual_seed(derived(generator.get_state()))
        for each in readers:
            if isinstance(each, data.DistributedSampler):
                each.seed = derived(each.seed)


def generator_of(optimizer: torch.optim.Optimizer, device: torch.device) -> str:
    """Name what a step's random numbers depend on. One seed gives other numbers on another model of GPU."""
    may_draw = device.type == "cuda" and portable.package_of(optimizer)
    return torch.cuda.get_device_name(device) if may_draw else device.type


def step_scope(seed: bytes, optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    may_draw = seed and portable.package_of(optimizer)  # torch's own never do
    devices = (each.device for group in optimizer.param_groups for each in group["params"])
    return _seeded(seed, devices) if may_draw else contextlib.nullcontext()


@contextlib.contextmanager
def _seeded(seed: bytes, devices: Iterable[torch.device]) -> Iterator[None]:
    """The user's own streams go on afterwards as if nothing had been drawn."""
    number = int.from_bytes(seed[:7], "little")
    generators = {torch.default_generator, *map(_default_generator, set(devices))}
    with _generators_lock, contextlib.ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        random.seed(number)
        restoring.callback(np.random.set_state, np.random.get_state())
        np.random.seed(number % (1 << 32))
        for generator in generators:
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(number)
        yield


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()  # noqa: SLF001
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
