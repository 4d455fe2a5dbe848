"""Direct links between homes behind real routers. The peers here only send messages, so they start without torch."""

import json
import subprocess
import sys

import pytest

from scripts.benchmarks import internet as network
from tests.helpers import eventually

pytestmark = [
    pytest.mark.skipif(not network.is_possible(), reason="needs root, iproute2 and nftables"),
    pytest.mark.timeout(400),
]

# For each line that it reads, it sends a megabyte to every partner, and tells its routes and what has come whole.
PEER = """
import collections, json, sys
from peers.transport.guest import spare_torch
spare_torch()
from peers import Node, loop
from peers.mesh.connector import Terms
from peers.roles import Profile, Role

heard, letter = collections.Counter(), bytes(range(256)) * 4096

class Listener:
    def __getattr__(self, name):
        return lambda *news: lambda peer: True

    def on_message(self, peer, message):
        heard[peer] += message == letter

async def enter():
    role = Role.MEMBER if sys.argv[1:] else Role.ASSISTANT
    roster = node.host.roster(Terms("run", Profile(role, punches=True), is_open=True))
    await roster.open(Listener())
    return roster

async def obey(order):
    routes = {}
    for link in roster.pairs.links():
        order == "send" and roster.send_on(link, [letter], "tag")
        routes[link.peer] = [path._socket.getpeername()[0] for path in link._connection._paths]
    return {"routes": routes, "heard": heard}

node = Node(sys.argv[1:], host_maddrs="/ip4/0.0.0.0/tcp/0")
roster = loop.run(enter())
print(json.dumps(next(str(each) for each in node.get_visible_maddrs() if "127.0.0.1" not in str(each))), flush=True)
for line in sys.stdin:
    print(json.dumps(loop.run(obey(line.strip()))), flush=True)
"""


class Peer:
    def __init__(self, internet, host, *joined):
        command = host.command(sys.executable, "-c", PEER, *joined)
        self.host, self._process = (
            host,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True),
        )
        internet.callback(self._process.communicate)

    def started(self):
        self.address = json.loads(self._process.stdout.readline())
        self.id = self.address.rpartition("/")[2]
        return self

    def tell(self, order="look"):
        print(order, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def paths_to(self, other):
        """Return the addresses of its direct ones, or None if they have no pair."""
        return self.tell()["routes"].get(other.id)

    def is_heard_by(self, other, times):
        return eventually(lambda: other.tell()["heard"].get(self.id) == times)


def test_homes_punch_through_ordinary_routers_and_over_ipv6_and_their_links_heal():
    with network.Internet() as internet:
        server = Peer(internet, internet.server()).started()
        homes = [internet.home(is_strict=place > 1) for place in range(4)]
        internet.give_ipv6(homes[0]), internet.give_ipv6(homes[3])
        started = [Peer(internet, each, server.address) for each in homes]
        ada, bob, strict, modern = [each.started() for each in started]
        eventually(lambda: ada.paths_to(bob) == [internet.routers[bob.host.namespace].address])
        assert eventually(lambda: ada.paths_to(modern))[0].startswith("2001:db8:"), "although its IPv4 is strict"
        eventually(lambda: ada.paths_to(strict) == [])
        ada.tell("send")
        assert all(ada.is_heard_by(each, 1) for each in (bob, strict, modern)) and ada.paths_to(strict) == []

        # Its router forgets the one connection, and drops what comes for it.
        router = internet.routers[bob.host.namespace]
        rule = f"ip saddr {internet.routers[ada.host.namespace].address} ct mark 0 drop"
        forgotten = f"chain in {{ type filter hook forward priority -1; ct state new ct mark set 1; {rule}; }}"
        network.firewall(router, f"table ip forgotten {{ {forgotten}; }}")
        ada.tell("send")
        assert ada.is_heard_by(bob, 2) and eventually(lambda: ada.paths_to(bob))

        internet.renumber(bob.host)
        eventually(lambda: ada.paths_to(bob) not in (None, [], [router.address]))
        ada.tell("send")
        assert ada.is_heard_by(bob, 3)
