"""The manual's run with every option at its default, and a server that can be killed, frozen and started again."""

import contextlib
import json
import signal
import socket
import threading
import time

from averaging import DiLoCo, attach
from peers.admission.invitations import Organiser
from tests.averaging.cli.tools import invoke, start
from tests.averaging.strategies.trainee import Trainee
from tests.helpers import copies_in, eventually, history_of
from tests.simulation.server import Server

RUN = "month"


class MemoryServer(Server):
    def __init__(self, swarm, key, folder, keep_every):
        super().__init__(swarm, RUN, key, folder, keep_dir=folder / "backups", keep_every=keep_every)
        self.address = str(self.node.get_visible_maddrs()[0])

    def kill(self):
        self._swarm.kill(self.node)

    def freeze(self):
        self._swarm.freeze(self.node)


class CommandServer:
    """`peermean node`, as the manual starts it."""

    def __init__(self, swarm, key, folder, keep_every):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._words = ["node", "--port", free.getsockname()[1], "--identity", folder / "node.id"]
        self._words += ["--key-file", key, "--assist", RUN, "--keep", RUN, "--keep-dir", folder / "backups"]
        self._words += ["--keep-every", keep_every]
        self._start()

    def _start(self):
        self._process = start(*self._words)
        self.address = self._process.stdout.readline().strip()

    def kill(self):
        self._process.kill(), self._process.communicate()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def come_back(self):
        self._process.send_signal(signal.SIGCONT) if self._process.poll() is None else self._start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Volunteer(Trainee):
    """It trains on a thread, behind a router. Each step takes `pace` seconds and four samples."""

    def __init__(self, month, rank, strategy, pace):
        super().__init__(rank)
        self.name, self.pace, self.taken, self.rounds, self.error = f"v{rank}", pace, 0, [], None
        self.node = month.swarm.add_node(initial_peers=[month.server.address], **month.home())
        self._options = {"strategy": strategy, "access_key": month.invite(self.name), "on_round": self._on_round}
        self.credits, self._is_ending = [], False
        self._thread = threading.Thread(target=self._train, daemon=True)

    def start(self):
        self._thread.start()
        return self

    def _train(self):
        try:
            self.handle = attach(self.optimizer, run=RUN, node=self.node, model=self.model, **self._options)
            while not self._is_ending:
                time.sleep(self.pace)
                self.train([self.taken])
                self.taken += 1
            self.handle.flush()
        except Exception as error:
            self.error = error

    def _on_round(self, result):
        self.rounds.append(result)
        self.credits.append((self.progress.position.generation, self.progress.credit))

    @property
    def progress(self):
        return history_of(self.handle).known.progress


class Month(contextlib.ExitStack):
    def __init__(self, swarm, folder, keep_every=5):
        super().__init__()
        self.swarm, self.backups, self.key, self.team = swarm, folder / "backups", folder / "organiser.key", []
        self.key.write_text(Organiser.generate())
        kind, key = (MemoryServer, self.key.read_text()) if swarm.internet else (CommandServer, self.key)
        self.server = self.enter_context(kind(swarm, key, folder, keep_every))
        self.callback(lambda: [each.handle._trainer.session.close() for each in self.team if each.handle])

    def home(self):
        return {"network": self.swarm.internet.home()} if self.swarm.internet else {"client_mode": True}

    def invite(self, name):
        return Organiser(self.key.read_text()).invite(RUN, name, [self.server.address]).text

    def volunteers(self, count, strategy=None, pace=0.5):
        """Return them once they have all been in one round."""
        self.team += [Volunteer(self, rank, strategy or DiLoCo(4), pace).start() for rank in range(count)]
        self.wait_for_all()
        return self.team

    def wait_for_all(self, seconds=120):
        seen = [len(each.rounds) for each in self.team]

        def have_met():
            assert not any(each.error for each in self.team), [each.error for each in self.team]
            return all(len(self.team) in map(len, one.rounds[at:]) for one, at in zip(self.team, seen, strict=True))

        eventually(have_met, seconds)

    def finish(self):
        for each in self.team:
            each._is_ending = True
        for each in self.team:
            each._thread.join(120)
        assert not any(each.error or each._thread.is_alive() for each in self.team)

    def command(self, name, *arguments):
        return invoke(name, "--key-file", self.key, "--run", RUN, "--join", self.server.address, *arguments)

    def status(self):
        return json.loads(self.command("status", "--json").stdout)["runs"][0]

    def kept_steps(self):
        return sorted(copy.position.steps for copy in copies_in(self.backups))
