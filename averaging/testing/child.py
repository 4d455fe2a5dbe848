"""The main program of a peer that runs as a process. It talks only to its parent."""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import torch

from averaging.testing.fault_targets import NodeTarget
from averaging.testing.peer import Mailbox, Peer


def main(talk: int, control: int, stacks: int) -> None:
    for descriptor in (talk, control, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.register(signal.SIGUSR1, stacks)  # which works even while a thread holds the GIL
    parent = Connection(talk)
    sending = threading.Lock()
    mailbox = Mailbox()

    def tell(kind: str, value: object = None) -> None:
        packed = cloudpickle.dumps((kind, value))
        with sending:
            parent.send_bytes(packed)

    def listen() -> None:
        try:
            while True:
                mailbox.put(*pickle.loads(parent.recv_bytes()))
        except (EOFError, OSError):
            os._exit(1)  # the parent is gone

    try:
        rank, size, node_options, packed_call = parent.recv()
        threading.Thread(target=listen, daemon=True).start()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // max(1, size)))  # the peers share the cores
        function, arguments = pickle.loads(packed_call)
        target = NodeTarget(
            lambda: threading.Thread(target=tell, args=["stalled"], daemon=True).start(), **node_options
        )
        with target.node as node:
            threading.Thread(target=_obey, args=[Connection(control), target], daemon=True).start()
            tell("started", target.name)
            mailbox.releases.get()  # once the faults that were ordered beforehand are in place
            tell("result", function(Peer(rank, size, node, tell, mailbox), *arguments))
    except BaseException:
        tell("traceback", traceback.format_exc())
        sys.exit(1)


def _obey(control: Connection, target: NodeTarget) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            target.command(*control.recv())
            control.send(None)
