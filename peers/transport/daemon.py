"""The libp2p daemon that ships with hivemind: our only child process."""

import asyncio
import collections
import contextlib
import errno
import logging
import os
import secrets
import socket
import stat
import subprocess
import tempfile
import time
from pathlib import Path

from peers.errors import NodeError
from peers.limits import MAX_CONNECTIONS
from peers.text import printable
from peers.timeouts import STARTUP_SECONDS
from peers.transport.network import Settings

logger = logging.getLogger(__name__)

MAX_SOCKET_FOLDER = 60  # the path of a Unix socket has about 100 bytes


def _flags(settings: Settings) -> list[str]:
    flags = [
        "-dhtClient=1" if settings.client_mode or not settings.is_listed else "-dhtServer=1",
        f"-hostAddrs={','.join(settings.host_maddrs)}",
        f"-natPortMap={int(settings.nat_port_map)}",
        f"-autonat={int(settings.auto_nat)}",
        "-connManager=1",
        # Past its own default of 512, it closes connections that carry links.
        f"-connLo={MAX_CONNECTIONS}",
        f"-connHi={MAX_CONNECTIONS + MAX_CONNECTIONS // 8}",
        "-b=0",  # we dial the initial peers ourselves, to say which of them failed
        "-relay=0",  # a relay cuts a transfer short in a way that looks like its end
        "-relayService=0",
        # With a timeout, the daemon also exits once its client is gone, so it cannot outlive a killed trainer.
        f"-idleTimeout={STARTUP_SECONDS}s",
    ]
    if settings.announce_maddrs:
        flags.append(f"-announceAddrs={','.join(settings.announce_maddrs)}")
    return flags


class Daemon(asyncio.Protocol):
    """Starts the daemon, reads its output and ends it."""

    def __init__(self, program: Path, settings: Settings, key_file: str) -> None:
        folder = tempfile.gettempdir()
        is_short = len(os.fsencode(folder)) <= MAX_SOCKET_FOLDER
        self.socket = Path(folder if is_short else "/tmp", f"peermean-{secrets.token_hex(8)}")
        _remove_dead_sockets(self.socket.parent)
        self._output: collections.deque[bytes] = collections.deque(maxlen=4)
        self._listening: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._pipe: asyncio.BaseTransport | None = None
        try:
            self._process = subprocess.Popen(
                [str(program), f"-listen=/unix{self.socket}", f"-id={key_file}", *_flags(settings)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # With port reuse, a second node binds a busy port in silence and takes half of its connections.
                env={"LIBP2P_TCP_REUSEPORT": "false", **os.environ},
                start_new_session=True,  # Ctrl-C is for the trainer, which may catch it and go on
            )
        except OSError as error:
            raise NodeError(f"Cannot run hivemind's libp2p daemon ({error}). Reinstall hivemind.") from error

    async def wait_until_listening(self) -> None:
        self._pipe, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: self, self._process.stdout)
        await asyncio.wait([self._listening], timeout=STARTUP_SECONDS)
        if not (self._listening.done() and self._listening.result()):
            output = " ".join(b"".join(self._output).decode(errors="replace").split())
            raise NodeError(f"The libp2p daemon did not start: {printable(output) or 'it printed nothing'}")

    async def stop(self) -> None:
        self._process.kill()  # it keeps no state, and a frozen daemon would ignore anything gentler
        for _ in range(1000):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.005)
        if self._pipe:
            self._pipe.close()
        with contextlib.suppress(OSError):
            self.socket.unlink()

    def data_received(self, data: bytes) -> None:
        logger.debug("p2pd: %r", data)
        self._output.append(data)
        if not self._listening.done() and b"Peer ID:" in b"".join(self._output):
            self._listening.set_result(True)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._listening.done():
            self._listening.set_result(False)


def _remove_dead_sockets(folder: Path) -> None:
    """A daemon removes its socket once its node is gone, but not if it is killed along with it."""
    for path in folder.glob("peermean-" + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            facts = path.lstat()
            is_ours = stat.S_ISSOCK(facts.st_mode) and facts.st_uid == os.getuid()
            has_started = facts.st_mtime < time.time() - STARTUP_SECONDS
            if is_ours and has_started and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()
