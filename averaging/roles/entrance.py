"""What a peer takes from its environment, and the node that it makes if it is given none."""

import dataclasses
import logging
import os

from averaging import arguments
from averaging.environment import MAX_MBIT_VARIABLE, NAME_VARIABLE, PEERS_VARIABLE, wants_client_mode
from averaging.roles.member import SessionOptions
from peers import Node
from peers.addresses import LOOPBACK, Addresses, is_loopback, parse_peers
from peers.admission import access, made_keys

logger = logging.getLogger(__name__)


def with_launchers_options(options: SessionOptions) -> SessionOptions:
    """The script is the organiser's, so what a volunteer tells `launch` comes first."""
    name = os.environ.get(NAME_VARIABLE, "").strip() or options.name
    caps = [] if options.max_mbit is None else [arguments.positive(options.max_mbit, "max_mbit")]
    if typed := os.environ.get(MAX_MBIT_VARIABLE, "").strip():
        try:
            caps.append(arguments.positive(float(typed), MAX_MBIT_VARIABLE))
        except ValueError:
            raise ValueError(f"{MAX_MBIT_VARIABLE} must be a number above 0, not {typed!r}") from None
    if wants_client_mode():
        options = dataclasses.replace(options, client_mode=True)
    return dataclasses.replace(
        options, name=name and arguments.peer_name(name, "name"), max_mbit=min(caps, default=None)
    )


def own_node(initial_peers: Addresses, options: SessionOptions, *, is_visitor: bool = False) -> Node:
    """A visitor only dials out, and starts no swarm."""
    addresses = parse_peers(os.environ.get(PEERS_VARIABLE) if initial_peers is None else initial_peers)
    secret = access.secret_from(options.access_key)
    if not addresses and (invitation := access.invitation_in(secret)):
        addresses = parse_peers(invitation.addresses)
    if is_visitor:
        if not addresses:
            raise ValueError(
                f"There is no swarm to join. Pass initial_peers= or an invitation, or set {PEERS_VARIABLE}."
            )
        return Node(addresses, host_maddrs=LOOPBACK, client_mode=True)
    is_open = all(map(is_loopback, addresses)) or options.is_open or made_keys.is_opened()
    serves_the_dht = is_open and not secret and options.max_mbit is None
    node = Node(
        addresses,
        listed=not addresses or serves_the_dht,
        client_mode=bool(addresses and options.client_mode) or None,
    )
    if not addresses:
        # A warning, because Python shows nothing milder unless logging is set up.
        address = str(node.get_visible_maddrs()[0])
        scope = " on this machine" if is_loopback(address) else ""
        logger.warning("Started a new swarm. Peers%s join it with %s=%s", scope, PEERS_VARIABLE, address)
    return node
