"""A swarm on one machine, for tests and experiments."""

from averaging.testing.peer import Peer
from averaging.testing.process import PeerProcess
from averaging.testing.runners import PeerFailedError
from averaging.testing.swarm import LocalSwarm
from peers.transport.memory import Internet

__all__ = ["Internet", "LocalSwarm", "Peer", "PeerFailedError", "PeerProcess"]
