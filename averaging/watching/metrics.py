"""The status of runs, for Prometheus."""

from collections.abc import Callable, Iterator, Sequence

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from averaging.watching.records import PeerStatus, RunStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_OF_RUNS: dict[str, tuple[str, Callable[[RunStatus], float | None]]] = {
    "peers": ("Peers in the run", lambda run: len(run.peers)),
    "step": ("Step of the most advanced peer", lambda run: run.step),
    "loss": ("Mean loss in the latest round", lambda run: run.loss),
    "samples_per_second": ("Throughput of all peers together", lambda run: run.samples_per_second),
}
_OF_PEERS: dict[str, tuple[str, Callable[[PeerStatus], float | None]]] = {
    "step": ("Step of the peer", lambda peer: peer.step),
    "lag_steps": ("Steps behind the most advanced peer", lambda peer: peer.lag),
    "samples_per_second": ("Throughput of the peer", lambda peer: peer.samples_per_second),
    "bandwidth_bytes_per_second": ("Measured speed of its link", lambda peer: peer.bytes_per_second),
    "last_round_seconds": (
        "Duration of its last round",
        lambda peer: peer.last_round.seconds if peer.last_round else None,
    ),
    "last_round_age_seconds": (
        "Time since its last round",
        lambda peer: peer.last_round.seconds_ago if peer.last_round else None,
    ),
    "rounds_total": ("Rounds that committed", lambda peer: peer.rounds),
    "failures_total": ("Rounds that aborted, and steps that failed", lambda peer: peer.failures),
}


def exposition(runs: Sequence[RunStatus]) -> bytes:
    return prometheus_client.generate_latest(_Runs(runs))


class _Runs(Collector):
    def __init__(self, runs: Sequence[RunStatus]) -> None:
        self._runs = runs

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, of_run) in _OF_RUNS.items():
            values = [([run.name], of_run(run)) for run in self._runs]
            yield _family(f"peermean_{name}", meaning, ["run"], values)
        for name, (meaning, of_peer) in _OF_PEERS.items():
            values = [([run.name, peer.id, peer.role], of_peer(peer)) for run in self._runs for peer in run.peers]
            yield _family(f"peermean_peer_{name}", meaning, ["run", "peer", "role"], values)


def _family(name: str, meaning: str, labels: list[str], values: list[tuple[list[str], float | None]]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning, labels=labels)
    for label_values, value in values:
        if value is not None:
            family.add_metric(label_values, value)
    return family
