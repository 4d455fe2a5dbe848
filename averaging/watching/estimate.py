"""What each strategy would cost a run, for float32 parameters under AdamW, on peers that are all alike."""

import math
from typing import NamedTuple

import msgspec
import torch

from averaging.codecs.base import Codec
from averaging.codecs.builtin import CODECS
from averaging.protocol.round import topology
from averaging.strategies import SparseLoCo

LINK_SHARE = 0.92  # of its speed, that a round gets
FIXED_BYTES = 115e6  # of imports and network buffers
JOIN_OVERHEAD = 1.8  # seconds, to link, to learn where the others stand, and to replay
WANTED_SHARE = 0.9  # of the time, for computing
LEAST_EVERY = 30  # steps. More rounds than that gain little.
MOST_EVERY = 500  # steps. Published runs go no further.
DAY = 86_400


class _Method(NamedTuple):
    """Figures are for each parameter. Those of the processor and of memory are measured, on one core."""

    name: str
    codec: Codec | None
    values: int  # that a round averages
    nanoseconds: float  # of the processor, in a round
    host_bytes: int
    state_bytes: int
    compression: str = ""


_METHODS = (
    _Method("SyncGradients", None, 1, 13, 4, 12),
    _Method("LocalSGD", None, 2, 32, 16, 12),
    _Method("DiLoCo", CODECS["int2"], 1, 40, 20, 8, "int2"),
    _Method("SparseLoCo", SparseLoCo(1).codec(), 1, 130, 16, 4),
)
_SERIAL_SHARE = 0.2  # of the processor's time, which comes before or after the transfer


class Estimate(msgspec.Struct):
    strategy: str
    settings: str  # as arguments of `attach`
    every: int  # steps
    round_seconds: float
    compute_share: float
    bytes_a_day: float  # that a peer sends, and as many again that it receives
    host_bytes: float
    join_seconds: float


class Forecast(msgspec.Struct):
    strategies: list[Estimate]
    recommended: str
    advice: list[str]


def forecast(parameters: int, step_seconds: float, mbit: float, peers: int) -> Forecast:
    estimates = [_estimate(method, parameters, step_seconds, mbit * 1e6 / 8 * LINK_SHARE, peers) for method in _METHODS]
    sync, _, diloco, _ = estimates
    advice = []
    if sync.compute_share >= WANTED_SHARE:
        best = sync
        advice.append("If the peers differ in speed, add target_batch_size.")
    else:
        best = diloco  # for the same bytes, SparseLoCo learns less
        advice.append(
            f"If the peers differ in speed, use every=timedelta(seconds={math.ceil(best.every * step_seconds)})."
        )
    if best.every > MOST_EVERY:
        advice.append(
            f"Rounds {best.every} steps apart may harm the loss. To hold them sooner, train during each with "
            f"delay={math.ceil(best.round_seconds / step_seconds)}, or train fewer parameters."
        )
    if peers > (count := topology.count_for(4 * parameters)):
        advice.append(f"{count} of the peers reduce for the rest, so faster links on those few shorten every round.")
    return Forecast(estimates, best.settings, advice)


def _estimate(method: _Method, parameters: int, step_seconds: float, rate: float, peers: int) -> Estimate:
    payload = method.codec.nbytes(parameters, torch.float32) if method.codec else 4 * parameters * method.values
    reducers = min(peers, topology.count_for(4 * parameters))
    computing = parameters * method.nanoseconds * 1e-9
    serial = computing * _SERIAL_SHARE
    round_seconds = serial + max(computing - serial, payload * (1 + (peers - 2) / reducers) / rate)
    is_in_background = method.name == "LocalSGD"
    pause = serial if is_in_background else round_seconds
    wanted_seconds = max(round_seconds, pause * WANTED_SHARE / (1 - WANTED_SHARE))
    every = 1 if method.name == "SyncGradients" else max(LEAST_EVERY, math.ceil(wanted_seconds / step_seconds))
    period = every * step_seconds + pause
    settings = f"strategy={method.name}(every={every})" if every > 1 else f"strategy={method.name}()"
    if method.compression:
        settings += f', compression="{method.compression}"'
    return Estimate(
        method.name,
        settings,
        every,
        round_seconds,
        every * step_seconds / period,
        2 * (peers - 1) / peers * payload * DAY / period,
        FIXED_BYTES + parameters * method.host_bytes,
        JOIN_OVERHEAD + parameters * method.state_bytes / rate,
    )
