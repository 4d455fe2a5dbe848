"""A machine's place in the swarm."""

import os
from pathlib import Path
from typing import Self

from peers import addresses, loop
from peers.addresses import Addresses
from peers.errors import NodeError
from peers.host import Host
from peers.transport.dhts import OwnNetwork
from peers.transport.hivemind_parts import HivemindDHT, Multiaddr, PeerID
from peers.transport.identity import Identity
from peers.transport.network import MakeNetwork, Settings


class Node:
    """A peer of the DHT. It stands in for `hivemind.DHT`, and runs on a background thread instead of forking.

    :param initial_peers: multiaddresses of peers to join. One that answers is enough. With none, a new swarm starts.
    :param host_maddrs: where to listen. The default is loopback, or every interface if an initial peer is remote.
    :param announce_maddrs: the addresses to tell others, where they differ from those listened on.
    :param identity_path: a file that keeps the peer id across restarts. It is created if it is missing.
    :param client_mode: only dial out, and punch no holes. The default asks a peer to dial back.
    :param nat_port_map: ask the local router to forward a port.
    :param auto_nat: let libp2p probe whether this machine can be reached.
    :param direct: carry tensors over TLS sockets where they connect. With False they take the slower libp2p route.
    :param grpc_port: the TCP port for those sockets. The default is any free one.
    :param listed: let the DHT hand out this node's id and addresses, so that it stores a share of the entries.
    :param start: start now. Otherwise call `run_in_background`.
    :param network: for tests, a machine of `averaging.testing.Internet` to use in place of the real network.
    :raises NodeError: if the daemon does not start, no initial peer answers, or the identity is in use.
    """

    def __init__(
        self,
        initial_peers: Addresses = None,
        *,
        host_maddrs: Addresses = None,
        announce_maddrs: Addresses = None,
        identity_path: str | os.PathLike[str] | None = None,
        client_mode: bool | None = None,
        nat_port_map: bool = False,
        auto_nat: bool = False,
        direct: bool = True,
        grpc_port: int = 0,
        listed: bool = True,
        start: bool = True,
        network: MakeNetwork = OwnNetwork,
    ) -> None:
        self.initial_peers = addresses.parse_peers(initial_peers)
        announced = addresses.parse(announce_maddrs, "announce_maddrs")
        if any(address.endswith(("/tcp/0", "/udp/0")) for address in announced):
            raise ValueError("announce_maddrs: nobody can dial port 0. Give the port that host_maddrs listens on.")
        if not isinstance(grpc_port, int) or not 0 <= grpc_port <= 65535:
            raise ValueError(f"grpc_port must be a number from 0 to 65535, not {grpc_port!r}")
        hosts = addresses.parse(host_maddrs, "host_maddrs") or addresses.default_hosts(self.initial_peers)
        if announced:  # the daemon would then keep its real ports to itself, and we need them if those are wrong
            hosts = [addresses.with_free_port(address) for address in hosts]
        identity = (
            Identity.temporary() if identity_path is None else Identity.kept_at(Path(os.path.expanduser(identity_path)))
        )
        settings = Settings(
            self.initial_peers,
            hosts,
            identity,
            tuple(announced),
            client_mode,
            nat_port_map,
            auto_nat,
            direct,
            grpc_port,
            listed,
        )
        self.host = Host(network(settings), has_lasting_identity=identity_path is not None)
        self._peer_id: PeerID | None = None
        if start:
            self.run_in_background()

    def run_in_background(self, await_ready: bool = True) -> None:
        """Start the node. It always returns ready, once it has joined the swarm."""
        if not self.host.is_running:
            if self.host.failure:
                raise self.host.failure
            self.host.start()
            self._peer_id = self.host.network.peer_id

    @property
    def client_mode(self) -> bool:
        """Whether this node only dials out, because it was told to or because a peer could not dial back."""
        return never_listens(self) or self.host.reach.is_reachable is False

    @property
    def peer_id(self) -> PeerID:
        """This node's libp2p id. It stays readable after `shutdown`."""
        return self._peer_id or running_host(self).network.peer_id

    def get_visible_maddrs(self, latest: bool = True) -> list[Multiaddr]:
        """Return the addresses that others pass as `initial_peers`. They are always the latest."""
        return list(map(Multiaddr, loop.run(running_host(self).network.addresses())))

    def is_alive(self) -> bool:
        """Return whether the node has started, and neither it nor its daemon has stopped."""
        return self.host.is_running and self.host.failure is None

    def shutdown(self) -> None:
        """Leave the swarm and end the daemon. Averagers on this node stop working. A second call does nothing."""
        self.host.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def running_host(node: Node) -> Host:
    if not node.is_alive():
        raise node.host.failure or NodeError("The node is not running. Pass start=True or call run_in_background().")
    return node.host


def never_listens(dht: Node | HivemindDHT) -> bool:
    """Return whether the user asked for client mode. A node that fell back to it may become reachable again."""
    return bool(dht.host.network.settings.client_mode if isinstance(dht, Node) else dht.client_mode)
