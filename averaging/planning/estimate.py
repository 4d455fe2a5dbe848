"""What each strategy would cost a run, for float32 parameters under AdamW, on peers that are all alike."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import torch

from averaging.codecs.base import Codec
from averaging.codecs.builtin import CODECS
from averaging.limits import KEPT_COPIES, MAX_ASSISTED_BYTES, MAX_DONORS, MAX_LENDERS
from averaging.planning.links import EVENING, Links, download_seconds, exchange
from averaging.protocol.round import topology
from averaging.strategies import SparseLoCo
from averaging.timeouts import KEEP_SECONDS

ADAMW_BYTES = 16  # for each parameter: itself, its gradient and two moments
FIXED_BYTES = 115e6  # of imports and network buffers
PROCESS_BYTES = 360e6  # of Python, torch and the daemon, and as much for a server
SERVER_BYTES = 0.4e6  # for each volunteer
CONTROL_RATE = 2000  # bytes a second between a volunteer and the server, without tensors
WIRE_SHARE = 1.08  # bytes on the wire for each of a payload, with headers and the acknowledgements of what comes in
LARGEST_GPU = 80e9  # where none is given
COMMIT_OVERHEAD = 0.2  # seconds, for five round trips between homes
JOIN_OVERHEAD = 1.8  # seconds, to link, to learn where the others stand, and to replay
WANTED_SHARE = 0.9  # of the time, for computing
LEAST_SHARE = 0.5  # below which two volunteers do less than one alone
LEAST_EVERY = 30  # steps. More rounds than that gain little.
MOST_EVERY = 500  # steps. Published runs go no further.
LONGEST = EVENING / 4  # for a period, and for a join. A volunteer who leaves loses the work of its last period.
DAY = 86_400


class _Method(NamedTuple):
    """Figures are for each parameter. Those of the processor and of memory are measured, on one core."""

    name: str
    codec: Codec | None
    values: int  # that a round averages
    nanoseconds: float  # of the processor, in a round
    host_bytes: float
    device_bytes: float
    state_bytes: int
    sources: int  # that a joiner can draw from at once
    compression: str = ""


_METHODS = (
    _Method("SyncGradients", None, 1, 13, 12.5, 0.5, 12, MAX_DONORS),
    _Method("LocalSGD", None, 2, 32, 22, 8.7, 12, 1),
    _Method("DiLoCo", CODECS["int2"], 1, 40, 26, 0.5, 8, MAX_LENDERS, "int2"),
    _Method("SparseLoCo", SparseLoCo(1).codec(), 1, 130, 22, 0.5, 4, MAX_LENDERS),
)
_SERIAL_SHARE = 0.2  # of the processor's time, which comes before or after the transfer


@dataclass(frozen=True)
class Plan:
    parameters: int
    step_seconds: float
    links: Links
    gpu_bytes: float | None = None  # 0 if the volunteers train on their processors
    ram_bytes: float | None = None


class Estimate(msgspec.Struct):
    strategy: str
    settings: str  # as arguments of `attach`
    every: int  # steps
    round_seconds: float
    compute_share: float
    bytes_a_day: float  # that a peer sends, and as many again that it receives
    host_bytes: float  # that peermean adds
    join_seconds: float
    period_seconds: float
    gpu_bytes: float  # without activations
    ram_bytes: float  # in all
    server_bytes_a_day: float
    limit: str  # what sets the round's time
    obstacles: list[str] = []  # why it does not fit


class Forecast(msgspec.Struct):
    strategies: list[Estimate]
    recommended: str | None
    advice: list[str]


def forecast(plan: Plan) -> Forecast:
    estimates = [_estimate(method, plan) for method in _METHODS]
    sync, local, diloco, _ = estimates  # for the same bytes, SparseLoCo learns less
    choices = [sync] * (sync.compute_share >= WANTED_SHARE) + [diloco, local, sync]
    best = next((each for each in choices if not each.obstacles), None)
    nearest = best or diloco
    advice = [f"Under {nearest.strategy}, a round is limited by {nearest.limit}."]
    advice += (
        _tuning(best, plan) if best else [f"{nearest.strategy} does not fit: {each}" for each in nearest.obstacles]
    )
    return Forecast(estimates, best.settings if best else None, advice + _assumptions(nearest, plan))


def _estimate(method: _Method, plan: Plan) -> Estimate:
    parameters, step_seconds, links = plan.parameters, plan.step_seconds, plan.links
    payload = method.codec.nbytes(parameters, torch.float32) if method.codec else 4 * parameters * method.values
    transfer = exchange(links, payload, 4 * parameters)
    computing = parameters * method.nanoseconds * 1e-9
    serial = computing * _SERIAL_SHARE
    round_seconds = serial + max(computing - serial, transfer.seconds) + COMMIT_OVERHEAD * (links.server is not None)
    is_in_background = method.name == "LocalSGD"
    pause = serial if is_in_background else round_seconds
    wanted_seconds = max(round_seconds, pause * WANTED_SHARE / (1 - WANTED_SHARE))
    every = max(LEAST_EVERY, math.ceil(wanted_seconds / step_seconds))
    if (shortened := int((LONGEST - pause) / step_seconds)) * step_seconds >= max(round_seconds, step_seconds):
        every = min(every, shortened)
    every = 1 if method.name == "SyncGradients" else every
    period = every * step_seconds + pause
    settings = f"strategy={method.name}({'' if method.name == 'SyncGradients' else f'every={every}'})"
    if method.compression:
        settings += f', compression="{method.compression}"'
    control = CONTROL_RATE * DAY * (links.server is not None)
    daily = WIRE_SHARE * payload * DAY / period
    is_copied = links.server is not None and method.sources < MAX_LENDERS  # otherwise the keeper follows the rounds
    copies = is_copied * DAY * min(links.up, parameters * method.state_bytes / max(period, KEEP_SECONDS))
    added = FIXED_BYTES + parameters * method.host_bytes
    is_on_cpu = plan.gpu_bytes == 0
    estimate = Estimate(
        method.name,
        settings,
        every,
        round_seconds,
        every * step_seconds / period,
        transfer.sent * daily + control + copies / links.peers,
        added,
        JOIN_OVERHEAD + download_seconds(links, parameters * method.state_bytes, method.sources),
        period,
        0.0 if is_on_cpu else parameters * (ADAMW_BYTES + method.device_bytes),
        PROCESS_BYTES + added + parameters * ADAMW_BYTES * is_on_cpu,
        transfer.sent_by_server * daily + control * links.peers,
        "the processor" if computing - serial > transfer.seconds else transfer.limit,
    )
    estimate.obstacles = _obstacles(estimate, plan, 4 * parameters * method.values)
    return estimate


def _obstacles(estimate: Estimate, plan: Plan, tensor_bytes: int) -> list[str]:
    found = []
    if estimate.gpu_bytes > (gpu := LARGEST_GPU if plan.gpu_bytes is None else plan.gpu_bytes):
        whose = "a GPU has" if plan.gpu_bytes else "even a large GPU has"
        adamw = _gigabytes(plan.parameters * ADAMW_BYTES)
        found.append(
            f"AdamW needs {adamw} for the weights, gradients and moments, and {estimate.strategy} makes that "
            f"{_gigabytes(estimate.gpu_bytes)}, but {whose} {_gigabytes(gpu)}. Train fewer parameters, as with LoRA."
        )
    if plan.ram_bytes is not None and estimate.ram_bytes > plan.ram_bytes:
        found.append(
            f"it needs {_gigabytes(estimate.ram_bytes)} of host memory, and there is {_gigabytes(plan.ram_bytes)}."
        )
    if tensor_bytes > MAX_ASSISTED_BYTES and plan.links.server is not None:
        found.append(f"{_TOO_MUCH_TO_ASSIST}, and this has {tensor_bytes / 2**30:.3g} GiB.")
    evening = f"a volunteer who stays for an evening of {duration(EVENING)}"
    if estimate.period_seconds > LONGEST:
        found.append(f"its period of {duration(estimate.period_seconds)} is too long for {evening}.")
    elif estimate.compute_share < LEAST_SHARE:
        found.append(f"the volunteers would compute only {estimate.compute_share:.0%} of the time.")
    if estimate.join_seconds > LONGEST:
        found.append(f"joining takes {duration(estimate.join_seconds)}, which is too long for {evening}.")
    return found


_TOO_MUCH_TO_ASSIST = f"an assistant takes at most {MAX_ASSISTED_BYTES >> 30} GiB of tensors"


def _tuning(best: Estimate, plan: Plan) -> list[str]:
    if best.strategy == "SyncGradients":
        return ["If the peers differ in speed, add target_batch_size."]
    advice = [
        f"If the peers differ in speed, use every=timedelta(seconds={math.ceil(best.every * plan.step_seconds)})."
    ]
    if best.every > MOST_EVERY and best.strategy == "DiLoCo":
        advice.append(
            f"Rounds {best.every} steps apart may harm the loss. To hold them sooner, train during each with "
            f"delay={math.ceil(best.round_seconds / plan.step_seconds)}, or train fewer parameters."
        )
    return advice


def _assumptions(nearest: Estimate, plan: Plan) -> list[str]:
    links, parameters = plan.links, plan.parameters
    on_gpu = f"{_gigabytes(nearest.gpu_bytes)} on its GPU and " * bool(nearest.gpu_bytes)
    needs = f"A volunteer needs {on_gpu}{_gigabytes(nearest.ram_bytes)} of host memory, and room for the activations."
    if links.server is None:
        reducers = min(links.peers, topology.count_for(4 * parameters))
        other = f"A server cannot stand in for them, because {_TOO_MUCH_TO_ASSIST}."
        other = other if 4 * parameters > MAX_ASSISTED_BYTES else "For volunteers behind routers, give --server-mbit."
        return [needs, f"This counts on {reducers} volunteers with open ports, who reduce. {other}"]
    memory, disk = PROCESS_BYTES + SERVER_BYTES * links.peers, (KEPT_COPIES + 1) * parameters * (ADAMW_BYTES + 4)
    return [
        needs,
        f"The server sends {_gigabytes(nearest.server_bytes_a_day)} a day, and needs {_gigabytes(memory)} of memory "
        f"and up to {_gigabytes(disk)} of disk for its copies.",
    ]


def _gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.0f} GB" if nbytes >= 1e11 else f"{nbytes / 1e9:.3g} GB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 6000 else f"{seconds / 3600:.3g} h"
