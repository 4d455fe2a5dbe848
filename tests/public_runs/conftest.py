import pytest

from averaging.watching.watcher import Watcher
from peers.admission.invitations import Organiser
from tests.averaging.cli.tools import invoke
from tests.averaging.strategies.trainee import Trainee
from tests.conftest import Run
from tests.helpers import wait_for_links


class PublicRun(Run):
    """A run with an organiser, in which each trainee gets a node and an invitation of its own."""

    def __init__(self, swarm, folder):
        super().__init__(iter(swarm.add_node, None))
        self.swarm, self.key = swarm, folder / "organiser.key"
        self.key.write_text(Organiser.generate())
        self.organiser = Organiser(self.key.read_text())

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
        wait_for_links([each.handle for each in team])
        return team

    def command(self, name, *arguments, key=None):
        address = self.swarm.initial_peers[0]
        return invoke(name, "--key-file", key or self.key, "--run", self.prefix, "--join", address, *arguments)

    def watcher(self):
        return Watcher(self.swarm.add_node(client_mode=True), self.prefix, self.key)


@pytest.fixture
def public(swarm, tmp_path):
    with PublicRun(swarm, tmp_path) as run:
        yield run
