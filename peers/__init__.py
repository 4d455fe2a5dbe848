"""Find other machines through a DHT and keep encrypted links to them."""

from peers.errors import NodeError
from peers.node import Node

__all__ = ["Node", "NodeError"]
