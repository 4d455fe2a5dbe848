"""A node's part in a run for which it has no model: it assists, keeps the state, or does both."""

import contextlib
import os
from pathlib import Path
from typing import Self

from averaging import arguments
from averaging.protocol.wire.messages import AveragingMode
from averaging.roles.assistant import Assisting
from averaging.roles.keeper import Keeper
from averaging.rounds.telemetry import Telemetry
from averaging.timeouts import KEEP_SECONDS
from averaging.transfer.archive import Archive
from peers import loop
from peers.admission.access import AccessKey, key_for
from peers.errors import NodeError
from peers.mesh.connector import Terms
from peers.node import Node, running_host
from peers.roles import Profile, Role
from peers.timeouts import STOP_SECONDS


class Helper:
    def __init__(
        self,
        node: Node,
        run: str,
        access_key: AccessKey = None,
        *,
        assists: bool = True,
        keep_dir: Path | None = None,
        keep_every: float = KEEP_SECONDS,
    ) -> None:
        if node.client_mode:
            raise NodeError(
                "A node that assists or keeps a run must accept connections, and a peer could not dial this one back. "
                "Listen with --host 0.0.0.0, and open the port in the firewall."
            )
        run = arguments.run_name(run, "The run's name")
        host = running_host(node)
        terms = Terms(key_for(run, access_key), folders=() if keep_dir is None else (keep_dir.expanduser(),))
        with contextlib.ExitStack() as cleanup:
            archive = None if keep_dir is None else cleanup.enter_context(contextlib.closing(_opened(keep_dir, run)))

            async def start() -> Assisting:
                keeper = Keeper(archive, keep_every) if archive else None
                profile = Profile(Role.ASSISTANT if assists else Role.KEEPER, keeps=keeper is not None)
                telemetry = Telemetry(lambda: (AveragingMode.AUX, None), keeper.newest_copy if keeper else lambda: None)
                membership = Assisting(
                    host.roster(run, profile, terms), keeper.sharing if keeper else None, telemetry, keeper
                )
                if keeper:
                    telemetry.place = keeper.place
                    membership.gossip.post(keeper.status)
                await membership.roster.open(membership)
                if assists:
                    membership.tasks.spawn(membership.serve())
                if keeper:
                    membership.tasks.spawn(keeper.run(membership.download, membership.gossip.post))
                return membership

            started = loop.run(start())
            self.roster = started.roster
            cleanup.callback(lambda: loop.run(started.close(), STOP_SECONDS))
            self._cleanup = cleanup.pop_all()

    def shutdown(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _opened(folder: Path, run: str) -> Archive:
    try:
        return Archive(Path(os.path.expanduser(folder)), run)
    except OSError as error:
        raise ValueError(f"Cannot keep the run in {folder}: {error.strerror or error}.") from error
