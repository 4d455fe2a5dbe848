"""Follows the runs of a swarm."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Self

from averaging import arguments
from averaging.background import in_thread
from averaging.limits import MAX_WATCHED_RUNS, REPORTS_A_SECOND
from averaging.protocol.wire.report_messages import Report
from averaging.roles.observer import Exit, Observer
from averaging.timeouts import DISCOVERY_SECONDS, REFRESH_SECONDS
from averaging.watching.oversight import signed_for
from averaging.watching.records import RunStatus
from averaging.watching.summary import summarise
from peers import loop
from peers.admission import access
from peers.discovery import directory
from peers.limits import MAX_RUNS
from peers.node import Node, running_host
from peers.roles import Role
from peers.timeouts import STOP_SECONDS


class Watcher:
    """With no run given it follows all that the DHT names, and tries the key on each."""

    def __init__(self, node: Node, run: str | None = None, access_key: access.AccessKey = None) -> None:
        self._node = node
        self._secret = access.secret_from(access_key)
        if run is None and (invitation := access.invitation_in(self._secret)):
            run = invitation.run
        self._run = None if run is None else arguments.run_name(run, "The run's name")
        self._observers: dict[str, Observer] = {}
        self._key_for = functools.lru_cache(MAX_RUNS)(functools.partial(access.RunKey, self._secret or b""))
        self._keyless: set[str] = set()  # the runs that are watched without the key
        self._discovered_at = float("-inf")

    def look(self) -> list[RunStatus]:
        """Return the run that was asked for, or else every run in which there is somebody."""
        return loop.run(self._look())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for observer in self._observers.values():
            loop.run(observer.switchboard.close(), STOP_SECONDS)

    async def _look(self) -> list[RunStatus]:
        running_host(self._node)  # which raises once the daemon has died
        if time.monotonic() - self._discovered_at > DISCOVERY_SECONDS:
            await self._discover()
            self._discovered_at = time.monotonic()
        observers = dict(sorted(self._observers.items()))
        # Taken first, so that the reports are later and can tell why.
        exits = {name: observer.take_exits() for name, observer in observers.items()}
        polls = await asyncio.gather(*(each.poll() for each in observers.values()))
        runs = [
            summary_of(name, each, reports, exits[name])
            for (name, each), reports in zip(observers.items(), polls, strict=True)
        ]
        return [run for run in runs if run.peers or run.departures or run.obstacle or self._run]

    async def _discover(self) -> None:
        names = [self._run] if self._run else list(self._observers)
        if not self._run:
            with contextlib.suppress(Exception):  # anyone can write there, and the next try may work
                names = await directory.run_names(running_host(self._node).records)
        busy = [name for name, observer in self._observers.items() if observer.watched or observer.exits]
        names = list(dict.fromkeys([*busy, *names]))[:MAX_WATCHED_RUNS]
        for name in list(self._observers):
            is_hiding_ours = name in self._keyless and await self._has_keyed_peers(name)
            if name not in names or (self._secret and name not in busy) or is_hiding_ours:
                await self._observers.pop(name).switchboard.close()
        await asyncio.gather(*(self._enter(name) for name in names if name not in self._observers))

    async def _enter(self, run: str) -> None:
        host, key = running_host(self._node), await self._key_of(run)
        observer = self._observers[run] = await Observer.opened(host, run, key)
        self._keyless.discard(run)
        if observer.obstacle == access.key_mismatch(we_have_one=True) and not await self._has_keyed_peers(run):
            await observer.switchboard.close()
            self._observers[run] = await Observer.opened(host, run, None)
            self._keyless.add(run)

    async def _key_of(self, run: str) -> access.RunKey | None:
        return await in_thread(functools.partial(self._key_for, run), "key") if self._secret else None

    async def _has_keyed_peers(self, run: str) -> bool:
        """Anyone can start a run of the same name with no key."""
        page = directory.Directory(running_host(self._node).records, "", run, await self._key_of(run))
        return any(each.addresses and each.is_recent for each in await page.look_up(with_strangers=False))


def summary_of(
    name: str, observer: Observer, reports: Mapping[str, Report | None], exits: Mapping[str, Exit]
) -> RunStatus:
    assistants = observer.roster.peers(Role.ASSISTANT)
    return summarise(name, reports, assistants, observer.obstacle, exits, signed_for(observer))


def pause_after(runs: Sequence[RunStatus]) -> float:
    """Return the seconds until the next look."""
    return max(REFRESH_SECONDS, sum(len(run.peers) for run in runs) / REPORTS_A_SECOND)
