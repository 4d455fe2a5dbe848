"""Multiaddresses, as people paste them."""

import contextlib
import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import TypeAlias

from peers.transport.hivemind_parts import Multiaddr, PeerID

Addresses: TypeAlias = str | Multiaddr | Iterable[str | Multiaddr] | None

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
_PRIVATE = [
    ipaddress.ip_network(each)
    for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
]
_SEPARATORS = re.compile(r"""(?:<Multiaddr|[\s,;'"`\[\]<>\ufeff\u2018\u2019\u201c\u201d])+""")
_IPV6_AND_PORT = re.compile(r"\[([0-9a-fA-F:.]+)\]:(\d+)")


def parse(addresses: Addresses, argument: str) -> list[str]:
    """Return the addresses in canonical form. Quotes, brackets, commas and white space only separate them."""
    items = [addresses] if isinstance(addresses, str | Multiaddr) else addresses or []
    words = [
        word for item in items for word in _SEPARATORS.split(_IPV6_AND_PORT.sub(r"/ip6/\1/tcp/\2", str(item))) if word
    ]
    return list(dict.fromkeys(_canonical(word, argument) for word in words))


def parse_peers(addresses: Addresses, argument: str = "initial_peers") -> list[str]:
    parsed = parse(addresses, argument)
    for address in parsed:
        if not re.search(r"/p2p/\w+\Z", address):
            raise ValueError(
                f"{argument}: {address!r} has no peer id. Copy the whole address, which must end in /p2p/<peer id>."
            )
    return parsed


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    name = host.strip().strip("[]")
    try:
        return ipaddress.ip_address("127.0.0.1" if name.lower() == "localhost" else name)
    except ValueError:
        raise ValueError(f"{host!r} is not an IP address of this machine, such as 0.0.0.0 or 192.168.1.5") from None


def listen_address(host: str, port: int) -> str:
    address = ip_address(host)
    return f"/ip{address.version}/{address}/tcp/{port}"


def listen_addresses(hosts: Iterable[str], port: int, initial_peers: list[str]) -> list[str]:
    chosen = list(hosts) or [host_of(address) or "" for address in default_hosts(initial_peers)]
    return [listen_address(host, port) for host in chosen]


def with_free_port(address: str) -> str:
    """Replace TCP port 0 with one that is free now."""
    family = socket.AF_INET6 if address.startswith("/ip6/") else socket.AF_INET
    if address.endswith("/tcp/0"):
        with contextlib.suppress(OSError), socket.socket(family) as probe:  # the daemon explains a bad host better
            probe.bind((host_of(address) or "", 0))
            return f"{address[:-1]}{probe.getsockname()[1]}"
    return address


def host_of(address: str) -> str | None:
    """Return the IP address or DNS name that `address` starts with."""
    match = re.match(r"/(?:ip[46]|dns[46]?|dnsaddr)/([^/]+)", address)
    return match[1] if match else None


def ips_in(addresses: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(host for each in addresses if each.startswith("/ip") and (host := host_of(each))))


def peer_id_in(address: str) -> PeerID:
    return PeerID.from_base58(address.rpartition("/p2p/")[2])


def is_circuit(address: str) -> bool:
    """Return whether it leads through one of libp2p's own relays."""
    return "/p2p-circuit" in address


def is_loopback(address: str) -> bool:
    host = host_of(address) or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_private(address: str) -> bool:
    """Return whether only the machine itself, or its own network, can reach the address."""
    with contextlib.suppress(ValueError):
        host = ipaddress.ip_address(host_of(address) or "")
        return host.is_unspecified or host.is_link_local or host.is_loopback or any(host in each for each in _PRIVATE)
    return is_loopback(address)


def widest_first(addresses: Iterable[object]) -> list[str]:
    return sorted(map(str, addresses), key=lambda address: (is_loopback(address), is_private(address)))


def default_hosts(initial_peers: list[str]) -> list[str]:
    """Listen no wider than it takes for the initial peers to call back."""
    if all(map(is_loopback, initial_peers)):
        hosts = [LOOPBACK]
        ipv6 = "/ip6/::1/tcp/0"
    else:
        hosts = ["/ip4/0.0.0.0/tcp/0"]
        ipv6 = "/ip6/::/tcp/0"
    if any(address.startswith(("/ip6/", "/dns6/")) for address in initial_peers):
        hosts.append(ipv6)
    return hosts


def _canonical(word: str, argument: str) -> str:
    if short := re.fullmatch(r"([\w.-]+):(\d+)(/p2p/\w+)?/?", word):
        kind = "ip4" if re.fullmatch(r"[\d.]+", short[1]) else "dns4"
        word = f"/{kind}/{short[1]}/tcp/{short[2]}{short[3] or ''}"
    try:
        return str(Multiaddr(word.rstrip("/.").removesuffix("/p2p")))
    except Exception as error:  # the parser raises several unrelated types
        raise ValueError(
            f"{argument}: {word!r} is not a multiaddress such as /ip4/127.0.0.1/tcp/31337 ({error})"
        ) from None
