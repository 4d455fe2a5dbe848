"""The main program of a peer that runs as a process. It talks only to its parent."""

import os
import pickle
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import torch

from averaging.testing.peer import Peer
from peers import Node


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    parent, sending = Connection(descriptor), threading.Lock()
    released: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def tell(kind: str, value: object) -> None:
        packed = cloudpickle.dumps((kind, value))
        with sending:
            parent.send_bytes(packed)

    def listen() -> None:
        try:
            while True:
                released.put(parent.recv())
        except (EOFError, OSError):
            os._exit(1)  # the parent is gone

    try:
        rank, size, node_options, packed_call = parent.recv()
        threading.Thread(target=listen, daemon=True).start()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // max(1, size)))  # the peers share the cores
        function, arguments = pickle.loads(packed_call)
        with Node(**node_options) as node:
            tell("result", function(Peer(rank, size, node, tell, released), *arguments))
    except BaseException:
        tell("traceback", traceback.format_exc())
        sys.exit(1)
