from unittest import mock

import pytest

from averaging.roles.caller import calling
from averaging.roles.helper import Helper
from averaging.torch_glue import surroundings
from averaging.watching.watcher import Watcher
from peers.admission.access import RunKey
from peers.admission.invitations import Organiser
from tests.averaging.cli.tools import invoke
from tests.averaging.strategies.trainee import Trainee
from tests.conftest import Run
from tests.helpers import wait_for_company


class PublicRun(Run):
    """A run as the manual has it: one server that assists, and volunteers behind routers, each with an invitation."""

    def __init__(self, swarm, folder, *, has_routers=True):
        super().__init__(iter(self.new_node, None))
        self.swarm, self.key, self._has_routers = swarm, folder / "organiser.key", has_routers
        self.key.write_text(Organiser.generate())
        self.organiser, self.server = Organiser(self.key.read_text()), None
        self.serve(assists=has_routers)

    def serve(self, **options):
        """Start the server's part in the run, or start it anew."""
        if self.server:
            self.server.shutdown()
        self.server = Helper(self.swarm.bootstrap, self.prefix, self.key, **options)
        self.averagers.append(self.server)
        return self.server

    def new_node(self, *, is_strict=False):
        internet = self.swarm.internet
        return self.swarm.add_node(
            network=internet.home(is_strict=is_strict) if self._has_routers else internet.server()
        )

    def invite(self, name, **options):
        return self.organiser.invite(self.prefix, name, self.swarm.initial_peers, **options).text

    def join(self, name, strategy, rank=0, /, trainee=None, **options):
        options = {"access_key": self.invite(name), "min_matchmaking_time": 0.5, **options}
        return (trainee or Trainee(rank)).attach(self, strategy, **options)

    def team(self, strategy, names, details=None, **options):
        options = {"min_peers": len(names), **options}
        team = [
            self.join(name, strategy, 0, Trainee(rank, **details or {}), **options) for rank, name in enumerate(names)
        ]
        wait_for_company([each.handle for each in team])
        return team

    def command(self, name, *arguments, key=None):
        address = self.swarm.initial_peers[0]
        return invoke(name, "--key-file", key or self.key, "--run", self.prefix, "--join", address, *arguments)

    def caller(self, invitation):
        return calling(self.swarm.add_node(client_mode=True), self.prefix, RunKey(invitation.encode(), self.prefix))

    def watcher(self):
        return Watcher(self.swarm.add_node(client_mode=True), self.prefix, self.key)


@pytest.fixture
def public(swarm, tmp_path):
    with PublicRun(swarm, tmp_path) as run:
        yield run


@pytest.fixture
def no_searching():
    with nothing_to_find():
        yield


def nothing_to_find():
    """Each `attach` looks through the process for schedulers, and here all the volunteers share one."""
    return mock.patch.object(surroundings, "instances_of", lambda *kinds: [])


@pytest.fixture
def among_servers(swarm, tmp_path):
    """The same with a server that does not assist, among volunteers that accept connections, and so reduce and vote."""
    with PublicRun(swarm, tmp_path, has_routers=False) as run:
        yield run
