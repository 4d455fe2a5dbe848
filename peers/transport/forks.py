"""Keeps our connections out of forked children.

A DataLoader worker outlives a killed trainer by some seconds. If it held our sockets, nobody would see them close.
"""

import contextlib
import os
import socket
import stat

Endpoint = str | tuple[str, int] | int  # a Unix socket's path, a remote TCP address, or a local TCP port

_ours: dict[object, tuple[Endpoint, ...]] = {}


def claim(owner: object, *endpoints: Endpoint) -> None:
    _ours[owner] = endpoints


def release(owner: object) -> None:
    _ours.pop(owner, None)


def _let_go_in_child() -> None:
    endpoints = {endpoint for claimed in _ours.values() for endpoint in claimed}
    _ours.clear()
    if not endpoints:
        return
    with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            if endpoints.intersection(_endpoints_of(descriptor)):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)  # its owner may still close that number


def _endpoints_of(descriptor: int) -> list[Endpoint]:
    found: list[Endpoint] = []
    with contextlib.suppress(OSError):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            was_blocking = os.get_blocking(descriptor)
            probe = socket.socket(fileno=descriptor)
            try:
                if probe.family == socket.AF_UNIX:
                    found += [probe.getsockname()]
                    found += [probe.getpeername()]
                elif probe.family in (socket.AF_INET, socket.AF_INET6) and probe.type == socket.SOCK_STREAM:
                    found += [probe.getsockname()[1]]
                    host, port, *_ = probe.getpeername()
                    found += [(host.removeprefix("::ffff:"), port)]
            finally:
                probe.detach()
                os.set_blocking(descriptor, was_blocking)  # a default timeout would change it, in the parent too
    return found


os.register_at_fork(after_in_child=_let_go_in_child)
