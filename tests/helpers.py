import concurrent.futures
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from averaging.transfer.stored import read_folder
from averaging.transfer.weights import Weights
from peers.roles import Role

COMMAND = Path(sys.executable).with_name("peermean")
PATIENCE = 60  # seconds; only a hang takes this long


def start_steps(averagers, weights=None, **options):
    weights = weights or [None] * len(averagers)
    options = {"timeout": PATIENCE, **options}
    return [each.step(wait=False, weight=weight, **options) for each, weight in zip(averagers, weights, strict=True)]


def step_all(averagers, weights=None, **options):
    return [future.result() for future in start_steps(averagers, weights, **options)]


def together(function, items):
    """Call `function` on every item at once, each on a thread that cannot block exit."""
    outcomes = [concurrent.futures.Future() for _ in items]

    def call(item, outcome):
        try:
            outcome.set_result(function(item))
        except BaseException as error:
            outcome.set_exception(error)

    for pair in zip(items, outcomes, strict=True):
        threading.Thread(target=call, args=pair, daemon=True).start()
    done, _ = concurrent.futures.wait(outcomes, 2 * PATIENCE, concurrent.futures.FIRST_EXCEPTION)
    for outcome in done:
        outcome.result()
    return [outcome.result(0) for outcome in outcomes]


def finished(futures):
    """Wait for the rounds without applying them."""
    assert not concurrent.futures.wait(futures, PATIENCE).not_done
    return futures


def weighted_mean(tensors, weights=None):
    weights = weights or [1] * len(tensors)
    return (sum(each.detach().double() * (w / sum(weights)) for each, w in zip(tensors, weights, strict=True))).to(
        tensors[0].dtype
    )


def same_bits(one, other):
    return (one.dtype, one.shape) == (other.dtype, other.shape) and _bytes(one) == _bytes(other)


def _bytes(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def all_same(tensor_lists):
    first, *rest = [list(tensors) for tensors in tensor_lists]
    return all(same_bits(one, other) for tensors in rest for one, other in zip(first, tensors, strict=True))


def copies(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def random(*shape, seed, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def small_model(seed):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = random(*parameter.shape, seed=100 * seed + index) / 2
    return model


def loss_of(model, seed):
    return (model(random(5, 6, seed=seed)) - 1).square().mean()


def train_step(model, optimizer, seed):
    optimizer.zero_grad()
    loss_of(model, seed).backward()
    optimizer.step()


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def session_of(averager):
    return averager._trainer.session if hasattr(averager, "_trainer") else averager._session


def history_of(attachment):
    return attachment._trainer.historian._history


def driver_of(averager):
    return session_of(averager).check_open().driver


def roster_of(averager):
    return session_of(averager).roster


def wait_for_links(averagers, count=None):
    count = len(averagers) - 1 if count is None else count
    eventually(lambda: all(len(roster_of(averager).links) == count for averager in averagers))


def wait_for_company(averagers):
    """Each must have a way to all the others: a link, or a relay."""
    eventually(lambda: all(len(roster_of(each).peers(Role.MEMBER)) >= len(averagers) - 1 for each in averagers))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_script(source, *arguments, **options):
    command = [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def output_of(process, seconds=120):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def copies_in(folder):
    """A keeper's files there, all of which must be readable."""
    found, unreadable = read_folder(folder) if folder.exists() else ([], {})
    assert not unreadable
    return found


def saved_step(path):
    """Of a file of `peermean checkpoint`, or None while there is none."""
    return Weights.header_of(path).step if path.exists() else None


def rot(path):
    """Flip its last bit in place, under whoever has it open."""
    last = path.read_bytes()[-1]
    with path.open("r+b") as file:
        file.seek(-1, 2), file.write(bytes([last ^ 1]))
