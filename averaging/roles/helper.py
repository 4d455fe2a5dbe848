"""A node's part in a run for which it has no model: it assists, keeps the state, or does both."""

import contextlib
import functools
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Self

import platformdirs
from msgspec.structs import replace

from averaging import arguments
from averaging.limits import KEPT_COPIES
from averaging.protocol.wire.report_messages import Report
from averaging.roles.assistant import Assistant
from averaging.roles.desk import Desk
from averaging.roles.gossip import Gossip
from averaging.roles.homes import Homes
from averaging.roles.keeper import Keeper
from averaging.roles.notary import Notary
from averaging.roles.orders import Orders
from averaging.roles.reporter import Reporter
from averaging.rounds import votes
from averaging.rounds.attempt import RoundSettings
from averaging.rounds.driver import Driver
from averaging.rounds.telemetry import Telemetry
from averaging.services import Service, Switchboard
from averaging.timeouts import KEEP_SECONDS
from averaging.transfer.archive import Archive, stem_for
from averaging.transfer.donor import Donor, Sharing, StateSource
from averaging.transfer.download import Downloader
from averaging.transfer.image import Image
from peers import loop
from peers.admission.access import AccessKey, key_for, organiser_in, secret_from
from peers.errors import NodeError
from peers.host import Host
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
        keep_copies: int = KEPT_COPIES,
        is_open: bool = False,
    ) -> None:
        if node.client_mode:
            raise NodeError(
                "A node that assists or keeps a run must accept connections, and a peer could not dial this one back. "
                "Listen with --host 0.0.0.0, and open the port in the firewall."
            )
        run = arguments.run_name(run, "The run's name")
        host = running_host(node)
        profile = Profile(Role.ASSISTANT if assists else Role.KEEPER, keeps=keep_dir is not None)
        folders = () if keep_dir is None else (keep_dir.expanduser(),)
        self._organiser = organiser_in(secret_from(access_key))
        self._terms = Terms(run, profile, key := key_for(run, access_key), folders=folders, is_open=is_open)
        self._vote_file = _vote_file(node, run, keep_dir)
        self._tasks = loop.Tasks()
        with contextlib.ExitStack() as cleanup:
            archive = (
                None
                if keep_dir is None
                else cleanup.enter_context(contextlib.closing(_opened(keep_dir, run, keep_copies)))
            )
            keeper = Keeper(archive, keep_every, key.invitation if key else None) if archive else None
            switchboard = loop.run(self._start(host, keeper))
            self.roster = switchboard.roster
            cleanup.callback(lambda: loop.run(switchboard.close(), STOP_SECONDS))
            cleanup.callback(lambda: loop.run(self._tasks.cancel(), STOP_SECONDS))
            self._cleanup = cleanup.pop_all()

    async def _start(self, host: Host, keeper: Keeper | None) -> Switchboard:
        roster = host.roster(self._terms)
        telemetry, notary = Telemetry(), Notary()
        services: list[Service] = []
        jobs: list[Callable[[], Coroutine[None, None, None]]] = []
        if self._terms.profile.role is Role.ASSISTANT:
            driver = Driver(roster, RoundSettings(), telemetry, votes.VoteKeeping(path=self._vote_file))
            services += [
                driver,
                homes := Homes(driver),
                assistant := Assistant(driver, notary, homes, keeper.shadow if keeper else None),
            ]
            jobs.append(assistant.serve)
        desk = None
        if self._organiser:
            desk = Desk(
                roster, self._organiser, self._terms.run, self._terms.folders, keeper.credited if keeper else list
            )
            services += [desk, desk.registrar, desk.referee]
            jobs.append(desk.referee.run)

        def report() -> Report:
            own = replace(telemetry.report(), incidents=desk.referee.incidents() if desk else ())
            return keeper.describe(own) if keeper else own

        services.append(Reporter(roster, report))
        if keeper:
            gossip, downloader = Gossip(roster, keeper.on_news), Downloader(roster)
            donor = Donor(
                roster, StateSource(keeper.capture, keeper.progress, notary.testify, keeper.lend), Sharing(allowed=True)
            )
            services += [
                gossip,
                donor,
                downloader,
                Orders(roster, keeper.on_order),
            ]
            jobs += [functools.partial(keeper.run, downloader, gossip.post), keeper.shadow.run]
            gossip.post(keeper.status)
        else:
            no_state = StateSource(lambda wanted: Image.of(None, []), tuple, notary.testify)
            services.append(Donor(roster, no_state, Sharing(allowed=False)))
        switchboard = Switchboard(roster, services)
        await switchboard.open()
        for job in jobs:
            self._tasks.spawn(job())
        return switchboard

    def shutdown(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _vote_file(node: Node, run: str, keep_dir: Path | None) -> Path | None:
    """A node with neither a folder nor a lasting identity is a stranger after a restart."""
    name = f".{stem_for(run)}{votes.SUFFIX}"
    if keep_dir:
        return keep_dir.expanduser() / name
    is_lasting = running_host(node).has_lasting_identity
    return platformdirs.user_state_path("peermean") / "votes" / str(node.peer_id) / name if is_lasting else None


def _opened(folder: Path, run: str, most: int) -> Archive:
    try:
        return Archive(Path(os.path.expanduser(folder)), run, most)
    except OSError as error:
        raise ValueError(f"Cannot keep the run in {folder}: {error.strerror or error}.") from error
