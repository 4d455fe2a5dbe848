"""A run's server on a network in memory. It comes back at the same address, with the same identity and folder."""

import os

from averaging.roles.helper import Helper
from averaging.roles.observer import Observer
from averaging.watching.steering import Steering
from peers import loop
from peers.admission.access import key_for
from peers.admission.invitations import Organiser
from peers.transport.hivemind_parts import crypto_pb2
from tests.helpers import copies_in


class Server:
    def __init__(self, swarm, run, key, folder, **options):
        self.options = options
        self._swarm, self._run, self._key, self._folder = swarm, run, key, folder
        self._machine = swarm.internet.server()
        key = crypto_pb2.PrivateKey(key_type=crypto_pb2.Ed25519, data=os.urandom(64))
        (folder / "node.id").write_bytes(key.SerializeToString())  # a new one would not follow from the seed
        self.start()

    def start(self, port=31337):
        where = {"host_maddrs": [f"/ip4/0.0.0.0/tcp/{port}"], "identity_path": self._folder / "node.id"}
        self.node = self._swarm.add_node(network=self._machine, **where)
        self._helper = Helper(self.node, self._run, self._key, **self.options)

    def stop(self):
        self._helper.shutdown(), self.node.shutdown()

    def come_back(self):
        """Call off the fault that was aimed at it, and start it again if that has ended it."""
        self._swarm.resume(self.node)
        if not self.node.is_alive():
            self.stop(), self.start()

    def copies(self):
        return copies_in(self.options["keep_dir"]) if self.options.get("keep_dir") else []

    def roll_back(self, step):
        with self._swarm.add_node(client_mode=True) as node:
            observer = loop.run(Observer.opened(node.host, self._run, key_for(self._run, self._key)))
            return Steering(Organiser(self._key), self._run, observer).order(None, None, step)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._helper.shutdown()
