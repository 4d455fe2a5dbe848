"""Follows the runs of a swarm."""

import asyncio
import contextlib
import functools
import time
from typing import Self

from averaging import arguments
from averaging.background import in_thread
from averaging.limits import MAX_WATCHED_RUNS
from averaging.roles.observer import Observer
from averaging.timeouts import DISCOVERY_SECONDS
from averaging.watching.summary import RunStatus, summarise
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
            summarise(name, reports, observer.roster.peers(Role.ASSISTANT), observer.obstacle, exits[name])
            for (name, observer), reports in zip(observers.items(), polls, strict=True)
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
            if name not in names or (self._secret and name not in busy):
                await self._observers.pop(name).switchboard.close()
        await asyncio.gather(*(self._enter(name) for name in names if name not in self._observers))

    async def _enter(self, run: str) -> None:
        host = running_host(self._node)
        key = await in_thread(functools.partial(self._key_for, run), "key") if self._secret else None
        observer = self._observers[run] = await Observer.opened(host, run, key)
        if observer.obstacle == access.key_mismatch(we_have_one=True):
            await observer.switchboard.close()
            self._observers[run] = await Observer.opened(host, run, None)
