"""What a volunteer of the manual's run costs besides its tensors, counted on the product's own peers in memory."""

import collections
import logging
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import msgspec
import torch

from averaging.testing import Internet, LocalSwarm
from peers.transport.link import Link
from peers.transport.memory import MemoryNetwork
from tests.helpers import all_same, roster_of
from tests.public_runs.conftest import PublicRun, nothing_to_find
from tests.public_runs.throng import Throng
from tests.simulation.virtual_time import VirtualTime

ROUNDS = 2


def costs(size):
    counts = collections.defaultdict(collections.Counter)  # by link, or by peer for the DHT
    send, get = Link.send, MemoryNetwork.get

    def counted_send(link, parts, bulk_tag=None):
        if not isinstance(bulk_tag, tuple):  # which marks a round's chunks
            counts["down"][link.peer] += sum(map(len, parts))
            counts["up"][link] += sum(map(len, parts))
        send(link, parts, bulk_tag)

    async def counted_get(network, key):
        page = await get(network, key)
        counts["look-ups"][str(network.peer_id)] += 1
        counts["page"][key] = len(msgspec.msgpack.encode(page))
        return page

    with (
        VirtualTime("throng"),
        nothing_to_find(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", XDG_STATE_HOME=folder),
        LocalSwarm(0, internet=Internet()) as swarm,
        PublicRun(swarm, Path(folder)) as public,
    ):
        throng = Throng(public, size)
        throng.round(leavers=0)
        with mock.patch.object(Link, "send", counted_send), mock.patch.object(MemoryNetwork, "get", counted_get):
            began = time.monotonic()
            for _ in range(ROUNDS):
                throng.round(leavers=1)
            seconds = time.monotonic() - began
        rosters = [roster_of(each.handle) for each in throng.members[:-ROUNDS]]
        links = max(len(each.links) for each in rosters)
        up = statistics.median(sum(counts["up"][link] for link in each.links.values()) for each in rosters) / ROUNDS
        down = statistics.median(counts["down"][each.me] for each in rosters) / ROUNDS
        lookups = statistics.mean(counts["look-ups"][each.me] for each in rosters) * 60 / seconds
        throng.finish()
        ending = "the same bits" if all_same(each.weights for each in throng.members) else "DIFFERENT BITS"
    return (
        f"{size} volunteers: {links} link(s), {up / 1000:.1f} kB up and {down / 1000:.1f} kB down in a round of "
        f"{seconds / ROUNDS:.0f} s, {lookups:.1f} look-ups a minute of {max(counts['page'].values())} bytes, {ending}"
    )


def report(sizes):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for size in sizes:
        print(costs(size), flush=True)
