"""The same random numbers for one step on every peer, for optimizers that round or project at random."""

import contextlib
import random
import threading
from collections.abc import Iterable, Iterator

import torch

from averaging.replica import portable

_generators_lock = threading.RLock()  # peers that share a process share its generators


def step_scope(seed: bytes, optimizer: torch.optim.Optimizer) -> contextlib.AbstractContextManager[None]:
    may_draw = seed and portable.package_of(optimizer)  # torch's own never do
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return _seeded(seed, parameters) if may_draw else contextlib.nullcontext()


@contextlib.contextmanager
def _seeded(seed: bytes, parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """The user's own streams go on afterwards as if nothing had been drawn."""
    number = int.from_bytes(seed[:7], "little")
    devices = {each.device.index for each in parameters if each.is_cuda}
    generators = [torch.default_generator, *(torch.cuda.default_generators[index] for index in devices)]
    with _generators_lock, contextlib.ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        random.seed(number)
        for generator in generators:
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(number)
        yield
