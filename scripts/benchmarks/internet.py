"""A small internet of network namespaces: public hosts, and homes behind routers that masquerade."""

import contextlib
import itertools
import os
import shutil
import subprocess

from scripts.benchmarks.network import Host, namespace, run, shaper

ROUTER_RULES = """
table ip home {
    chain out { type nat hook postrouting priority srcnat; oifname "eth0" masquerade; }
    chain through { type filter hook forward priority filter; iifname "eth0" ct state new drop; }
    chain in { type filter hook input priority filter; iifname "eth0" drop; }
}
"""
IPV6_RULES = (
    'table ip6 home { chain through { type filter hook forward priority 0; iifname "eth0" ct state new drop; }; }'
)
CLOUD_RULES = """
table ip cloud {
    chain out { type nat hook postrouting priority srcnat; oifname "eth0" masquerade; }
    chain to { type nat hook prerouting priority dstnat; iifname "eth0" tcp dport 31337-31338 dnat to 192.168.1.2; }
}
"""


def is_possible():
    if os.geteuid() or not all(map(shutil.which, ["ip", "nft", "unshare"])):
        return False
    return not subprocess.run(["unshare", "--net", "nft", "-f", "-"], input=ROUTER_RULES, text=True).returncode


class Internet(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._numbers, self._core = itertools.count(1), self.enter_context(namespace("core"))
        self.routers, self._with_ipv6 = {}, []
        run(f"ip -n {self._core} link add hub up type bridge")

    def server(self, up_mbit=None, down_mbit=None, *, ipv6=False):
        number = next(self._numbers)
        address = f"2001:db8::{number}" if ipv6 else f"198.51.100.{number}"
        name = self.enter_context(namespace(f"server{number}"))
        run(f"ip -n {name} link add eth0 up type veth peer name port{number} netns {self._core}")
        run(f"ip -n {self._core} link set port{number} up master hub")
        run(f"ip -n {name} address add {address}/{'64 nodad' if ipv6 else 24} dev eth0")
        run(f"ip -n {name} link set lo up")
        for where, interface, mbit in ((name, "eth0", up_mbit), (self._core, f"port{number}", down_mbit)):
            if mbit:
                run(f"tc -n {where} qdisc add dev {interface} {shaper(mbit)}")
        return Host(address, "eth0", name)

    def cloud(self):
        """A server whose own address is private. Its gateway forwards the manual's two ports to it."""
        host, gateway = self._behind_a_router(CLOUD_RULES)
        return host, gateway.address

    def home(self, up_mbit=None, down_mbit=None, *, is_strict=False):
        """A strict router picks a random port for each connection, which defeats punching."""
        host, router = self._behind_a_router(
            ROUTER_RULES.replace("masquerade", "masquerade" + " fully-random" * is_strict)
        )
        self.routers[host.namespace] = router
        for interface, mbit in (("eth0", up_mbit), ("lan", down_mbit)):
            if mbit:
                run(f"tc -n {router.namespace} qdisc add dev {interface} {shaper(mbit)}")
        return host

    def renumber(self, home):
        """Give its router another public address, with which it forgets its connections."""
        router = self.routers[home.namespace]
        run(f"ip -n {router.namespace} address flush dev eth0")
        run(f"ip -n {router.namespace} address add 198.51.100.{next(self._numbers)}/24 dev eth0")

    def give_ipv6(self, home):
        """The home gets a public address of that kind, and its router lets only answers in."""
        router, number = self.routers[home.namespace], next(self._numbers)
        for host, device, address in (
            (router, "eth0", f"::{number}"),
            (router, "lan", f":{number}::1"),
            (home, "eth0", f":{number}::2"),
        ):
            run(f"ip -n {host.namespace} address add 2001:db8{address}/64 nodad dev {device}")
        run(f"ip -n {home.namespace} route add default via 2001:db8:{number}::1")
        subprocess.run(router.command("sh", "-c", "echo 1 >/proc/sys/net/ipv6/conf/all/forwarding"), check=True)
        firewall(router, IPV6_RULES)
        for other, theirs in self._with_ipv6:
            run(f"ip -n {router.namespace} route add 2001:db8:{theirs}::/64 via 2001:db8::{theirs}")
            run(f"ip -n {other.namespace} route add 2001:db8:{number}::/64 via 2001:db8::{number}")
        self._with_ipv6.append((router, number))

    def _behind_a_router(self, rules):
        """All homes use the same private address, as real ones do."""
        router, name = self.server(), self.enter_context(namespace(f"home{next(self._numbers)}"))
        run(f"ip -n {name} link add eth0 up type veth peer name lan netns {router.namespace}")
        run(f"ip -n {router.namespace} link set lan up")
        run(f"ip -n {router.namespace} address add 192.168.1.1/24 dev lan")
        run(f"ip -n {name} address add 192.168.1.2/24 dev eth0")
        run(f"ip -n {name} link set lo up")
        run(f"ip -n {name} route add default via 192.168.1.1")
        subprocess.run(router.command("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"), check=True)
        firewall(router, rules)
        return Host("192.168.1.2", "eth0", name), router


def firewall(host, rules):
    subprocess.run(host.command("nft", "-f", "-"), input=rules, text=True, check=True)


def block_port(host, port):
    firewall(host, f"table inet wall {{ chain in {{ type filter hook input priority 0; tcp dport {port} drop; }}; }}")
