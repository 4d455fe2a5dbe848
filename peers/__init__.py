"""Find other machines through a DHT and keep encrypted links to them."""

from typing import TYPE_CHECKING

from peers.errors import NodeError

if TYPE_CHECKING:
    from peers.node import Node

__all__ = ["Node", "NodeError"]


def __getattr__(name: str) -> object:
    """Import `Node` on first use, because hivemind brings torch."""
    if name != "Node":
        raise AttributeError(f"module 'peers' has no attribute {name!r}")
    from peers.node import Node

    return Node
