"""Keeps our connections out of forked children.

A DataLoader worker outlives a killed trainer by some seconds. If it held our sockets, nobody would see them close.
"""

import contextlib
import os
import socket
import stat
import weakref

_ours: dict[object, tuple[str, ...]] = {}
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def owned(made: socket.socket) -> socket.socket:
    _sockets.add(made)
    return made


def claim(owner: object, *paths: str) -> None:
    """Claim the Unix sockets that a library opens to these paths, or from them."""
    _ours[owner] = paths


def release(owner: object) -> None:
    _ours.pop(owner, None)


def _let_go_in_child() -> None:
    paths = {path for claimed in _ours.values() for path in claimed}
    descriptors = {each.fileno() for each in _sockets}
    _ours.clear()
    _sockets.clear()
    if not (paths or descriptors):
        return
    with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            if descriptor in descriptors or paths.intersection(_paths_of(descriptor)):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)  # its owner may still close that number


def _paths_of(descriptor: int) -> list[str]:
    found: list[str] = []
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            was_blocking = os.get_blocking(descriptor)
            probe = socket.socket(fileno=descriptor)
            try:
                if probe.family == socket.AF_UNIX:
                    found += [probe.getsockname()]
                    found += [probe.getpeername()]
            finally:
                probe.detach()
                os.set_blocking(descriptor, was_blocking)  # a default timeout would change it, in the parent too
    return found


os.register_at_fork(after_in_child=_let_go_in_child)
