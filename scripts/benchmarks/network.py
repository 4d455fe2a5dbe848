"""Hosts in network namespaces, with shaped links. It needs root and iproute2."""

import contextlib
import fcntl
import heapq
import itertools
import os
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

QUEUE_SECONDS = 0.05
_TUNSETIFF = 0x400454CA
_PLAIN_TUN = 0x1001
_JUMBO = 9000  # fewer packets for the Python relay to carry


@dataclass(frozen=True)
class Host:
    address: str = "127.0.0.1"
    interface: str = "lo"
    namespace: str | None = None

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *words] if self.namespace else list(words)

    def set_rate(self, mbit: float) -> None:
        """Change both directions of a link that `switched` made."""
        run(f"tc -n {self.namespace} qdisc replace dev eth0 {shaper(mbit)}")
        run(f"tc -n {_name('switch')} qdisc replace dev port{self.address.rpartition('.')[2]} {shaper(mbit)}")


@contextlib.contextmanager
def switched(mbits: Sequence[float]) -> Iterator[list[Host]]:
    """Hosts on one bridge, each with a link of the given speed both ways."""
    with namespace("switch") as switch, _hosts(len(mbits)) as hosts:
        run(f"ip -n {switch} link add hub up type bridge")
        for number, (host, mbit) in enumerate(zip(hosts, mbits, strict=True), 1):
            run(f"ip -n {host.namespace} link add eth0 type veth peer name port{number} netns {switch}")
            run(f"ip -n {switch} link set port{number} up master hub")
            _bring_up(host)
            host.set_rate(mbit)
        yield hosts


@contextlib.contextmanager
def distant(mbits: Sequence[float], round_trip: float) -> Iterator[list[Host]]:
    """The same, far apart. A thread relays their packets, because not every kernel has netem."""
    with _hosts(len(mbits)) as hosts, contextlib.ExitStack() as cleanup:
        tunnels = []
        for host, mbit in zip(hosts, mbits, strict=True):
            tunnels.append(tunnel := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            cleanup.callback(os.close, tunnel)
            name = f"pm{os.getpid()}"
            fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH", name.encode(), _PLAIN_TUN))
            run(f"ip link set {name} netns {host.namespace}")
            run(f"ip -n {host.namespace} link set {name} name eth0 mtu {_JUMBO}")
            _bring_up(host)
            run(f"tc -n {host.namespace} qdisc add dev eth0 {shaper(mbit)}")
        stop = threading.Event()
        relay = threading.Thread(target=_relay, args=[tunnels, mbits, round_trip / 2, stop], daemon=True)
        relay.start()
        cleanup.callback(relay.join)
        cleanup.callback(stop.set)
        yield hosts


def _relay(tunnels: list[int], mbits: Sequence[float], delay: float, stop: threading.Event) -> None:
    in_flight: list[tuple[float, int, int, bytes]] = []
    order = itertools.count()
    busy_until = [0.0] * len(tunnels)
    while not stop.is_set():
        pause = max(0.001, in_flight[0][0] - time.monotonic()) if in_flight else 0.1
        for source in select.select(tunnels, [], [], pause)[0]:
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    packet = os.read(source, _JUMBO)
                    now = time.monotonic()
                    target = packet[19] - 1
                    if packet[0] >> 4 == 4 and 0 <= target < len(tunnels) and busy_until[target] < now + QUEUE_SECONDS:
                        busy_until[target] = max(now, busy_until[target]) + 8e-6 * len(packet) / mbits[target]
                        heapq.heappush(in_flight, (busy_until[target] + delay, next(order), target, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            *_, target, packet = heapq.heappop(in_flight)
            os.write(tunnels[target], packet)


@contextlib.contextmanager
def _hosts(count: int) -> Iterator[list[Host]]:
    with contextlib.ExitStack() as cleanup:
        yield [Host(f"10.99.0.{n}", "eth0", cleanup.enter_context(namespace(str(n)))) for n in range(1, count + 1)]


@contextlib.contextmanager
def namespace(label: str) -> Iterator[str]:
    run(f"ip netns add {_name(label)}")
    try:
        yield _name(label)
    finally:
        run(f"ip netns delete {_name(label)}")


def _bring_up(host: Host) -> None:
    run(f"ip -n {host.namespace} address add {host.address}/24 dev eth0")
    for interface in ("lo", "eth0"):
        run(f"ip -n {host.namespace} link set {interface} up")


def _name(label: str) -> str:
    return f"peermean{os.getpid()}-{label}"


def shaper(mbit: float) -> str:
    return f"root tbf rate {mbit}mbit burst 64k latency {QUEUE_SECONDS}s"


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)
