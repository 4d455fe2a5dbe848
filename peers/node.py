"""A machine's place in the swarm."""

import os
from pathlib import Path
from typing import Self

from peers import addresses, loop
from peers.addresses import Addresses
from peers.daemon import Settings
from peers.errors import NodeError
from peers.host import Host
from peers.libp2p import Multiaddr, OwnOverlay, PeerID, ensure_identity


class Node:
    """A peer of the DHT. It stands in for `hivemind.DHT`, and runs on a background thread instead of forking.

    :param initial_peers: multiaddresses of peers to join. One that answers is enough. With none, a new swarm starts.
    :param host_maddrs: where to listen. The default is loopback, or every interface if an initial peer is remote.
    :param announce_maddrs: the addresses to tell others, where they differ from those listened on.
    :param identity_path: a file that keeps the peer id across restarts. It is created if it is missing.
    :param client_mode: only dial out, for a machine that cannot accept connections.
    :param nat_port_map: ask the local router to forward a port.
    :param auto_nat: let libp2p probe whether this machine can be reached.
    :param direct: carry tensors over gRPC where it connects. With False they always take the slower libp2p route.
    :param start: start now. Otherwise call `run_in_background`.
    :raises NodeError: if the daemon does not start, no initial peer answers, or the identity is in use.
    """

    def __init__(
        self,
        initial_peers: Addresses = None,
        *,
        host_maddrs: Addresses = None,
        announce_maddrs: Addresses = None,
        identity_path: str | os.PathLike[str] | None = None,
        client_mode: bool = False,
        nat_port_map: bool = False,
        auto_nat: bool = False,
        direct: bool = True,
        start: bool = True,
    ) -> None:
        self.initial_peers = addresses.parse_peers(initial_peers)
        self.client_mode = client_mode
        self._identity_path = None if identity_path is None else Path(identity_path).expanduser()
        announced = addresses.parse(announce_maddrs, "announce_maddrs")
        if any(address.endswith(("/tcp/0", "/udp/0")) for address in announced):
            raise ValueError("announce_maddrs: nobody can dial port 0. Give the port that host_maddrs listens on.")
        hosts = addresses.parse(host_maddrs, "host_maddrs") or addresses.default_hosts(self.initial_peers)
        settings = Settings(hosts, announced, self._identity_path, client_mode, nat_port_map, auto_nat)
        overlay = OwnOverlay(settings, self.initial_peers)
        self._host = Host(overlay, direct=direct, has_lasting_identity=identity_path is not None)
        self._peer_id: PeerID | None = None
        if start:
            self.run_in_background()

    def run_in_background(self, await_ready: bool = True) -> None:
        """Start the node. It always returns ready, once it has joined the swarm."""
        if not self._host.is_running:
            if self._host.failure:
                raise self._host.failure
            if self._identity_path is not None:
                ensure_identity(self._identity_path)
            self._host.start()
            self._peer_id = self._host.overlay.peer_id

    @property
    def peer_id(self) -> PeerID:
        """This node's libp2p id. It stays readable after `shutdown`."""
        return self._peer_id or running_host(self).overlay.peer_id

    def get_visible_maddrs(self, latest: bool = True) -> list[Multiaddr]:
        """Return the addresses that others pass as `initial_peers`. They are always the latest."""
        return loop.run(running_host(self).overlay.visible_maddrs())

    def is_alive(self) -> bool:
        """Return whether the node has started, and neither it nor its daemon has stopped."""
        return self._host.is_running and self._host.failure is None

    def shutdown(self) -> None:
        """Leave the swarm and end the daemon. Averagers on this node stop working. A second call does nothing."""
        self._host.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def running_host(node: Node) -> Host:
    if not node.is_alive():
        raise node._host.failure or NodeError("The node is not running. Pass start=True or call run_in_background().")
    return node._host
