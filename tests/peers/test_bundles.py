"""Packets arrive in order whatever becomes of the paths, and a link has the stripes that its loss calls for."""

import asyncio
import contextlib
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peers import loop
from peers.errors import LinkError
from peers.limits import MAX_PACKET, MAX_STRIPES, MAX_UNREAD
from peers.transport import bundle, sockets
from peers.transport.bundle import Bundle
from peers.transport.paths import Flow, Path
from peers.transport.punching import TcpHole
from peers.transport.sockets import SocketRoute
from peers.transport.striping import Striping
from peers.transport.tls import Certificate


class Wire(Path):
    """It delivers only when it is told to."""

    def __init__(self):
        self.frames, self.is_ready = [], True

    def send(self, header, body):
        self.frames.append(memoryview(header + body))
        self.is_ready = len(self.frames) < 3

    def deliver(self):
        if self.frames:
            self.other.listener.on_frame(self.other, self.frames.pop(0))
            self.is_ready = True
            self.listener.on_ready()


def wires():
    near, far = Wire(), Wire()
    near.other, far.other = far, near
    return near, far


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 9000, 70_000]), min_size=1, max_size=12), st.integers())
def test_packets_arrive_whole_and_in_order_while_paths_come_and_go(sizes, seed):
    chance = random.Random(seed)
    packets = [chance.randbytes(size) for size in sizes]

    async def carry():
        tunnel, paths = wires(), []
        ends = [Bundle(each) for each in tunnel]

        async def exchange(end):
            for packet in packets:
                await end.write(packet)
            return [bytes(await end.read()) for _ in packets]

        both = asyncio.gather(*map(exchange, ends))
        for _ in range(20_000):
            if both.done():
                return both.result()
            if (luck := chance.random()) < 0.08 and len(paths) < 5:
                paths.append(pair := wires())
                for end, wire in zip(ends, pair, strict=True):
                    end.add(wire)
            elif luck > 0.95 and paths:
                for end, wire in zip(ends, paths.pop(chance.randrange(len(paths))), strict=True):
                    end.on_closed(wire)
            chance.choice(chance.choice([tunnel, *paths])).deliver()
            await asyncio.sleep(0)

    assert asyncio.run(carry()) == [packets, packets]


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        ([b"short"], "malformed"),
        ([(bundle._PART, number) for number in range(3)], "a packet of more than"),
        ([(bundle._LAST, number) for number in range(1, 2 + MAX_UNREAD // MAX_PACKET)], "ahead of what was read"),
    ],
)
async def test_a_peer_cannot_make_a_bundle_hold_more_than_its_limits(frames, words):
    end = Bundle(tunnel := Wire())
    for each in frames:
        frame = each if isinstance(each, bytes) else bundle._HEADER.pack(*each, 0, 0, 1) + bytes(MAX_PACKET)
        end.on_frame(tunnel, memoryview(frame))
    with pytest.raises(LinkError, match=words):
        await end.read()


def stripes_over(seconds, link_mbit, loss, *, queue=0.1, striping=None, began=0.0):
    """Each connection goes at the rate of Mathis's formula, 100 ms away. Return how many were wanted at each moment."""
    striping, delivered, history = striping or Striping(), began * 1e9, []
    for tick in range(20 * seconds):
        most = striping.wanted * 1.22 * 1448 * 8e-6 / 0.1 / math.sqrt(loss)
        delivered += min(most, link_mbit) * 125_000 / 20
        flow = Flow(0.1 + queue * (most >= link_mbit), 0.1, True, True)
        striping.on_sample([flow] * striping.wanted, int(delivered), began + tick / 20)
        history.append(striping.wanted)
    return history


@pytest.mark.parametrize(("loss", "needed"), [(1e-6, 1), (0.001, 5), (0.005, 10)])
def test_a_link_soon_has_the_stripes_that_fill_it_and_never_twice_as_many(loss, needed):
    history = stripes_over(120, 20, loss)
    assert history[60] >= needed and needed - 1 <= min(history[60:]) <= max(history) < 2 * needed


def test_a_full_link_that_keeps_no_queue_tries_more_stripes_ever_more_rarely():
    history = stripes_over(600, 20, 1e-6, queue=0)
    assert max(history) == 2 and history.count(2) < 0.03 * len(history)


def test_stripes_go_when_the_loss_has_gone():
    assert stripes_over(10, 1000, 0.005, striping=(striping := Striping()))[-1] == MAX_STRIPES
    assert stripes_over(700, 20, 1e-6, striping=striping, began=10)[-1] == 1


def test_the_dialer_opens_the_stripes_that_the_listener_needs_and_closes_them_again():
    async def exchange():
        listener, dialer = SocketRoute(), SocketRoute()
        await listener.listen(["127.0.0.1"], 0)
        with listener.offer() as (offer, taken):
            near, far = await dialer.dial("127.0.0.1", offer), await taken
        for wanted in (4, 2):
            far._striping.wanted = wanted
            while (near.stripes, far.stripes) != (wanted, wanted):
                await far.write(packet := random.randbytes(300_000))
                assert await near.read() == packet
                await asyncio.sleep(0.02)
        await near.close()
        with pytest.raises(LinkError):
            await far.read()
        with pytest.raises(LinkError):
            await dialer.dial(
                "127.0.0.1", type(offer)(offer.port, offer.certificate, sockets._for_stripes(offer.token))
            )
        await listener.stop(), await dialer.stop()

    loop.run(exchange(), 60)


def test_strangers_who_say_nothing_do_not_keep_a_peer_out(monkeypatch):
    monkeypatch.setattr(sockets, "MAX_STRANGERS", 3)

    async def crowd():
        await (listener := SocketRoute()).listen(["127.0.0.1"], 0)
        strangers = [await asyncio.open_connection("127.0.0.1", listener.listener.port) for _ in range(6)]
        with listener.offer() as (offer, taken):
            await (await listener.dial("127.0.0.1", offer)).close()
            await (await taken).close()
        assert await strangers[0][0].read() == b""
        for _, writer in strangers:
            writer.close()
        await listener.stop()

    loop.run(crowd(), 60)


@pytest.mark.parametrize("impostor", [None, 0, 1])
def test_each_end_of_a_punch_takes_only_the_certificate_that_it_was_told_of(impostor, monkeypatch):
    monkeypatch.setattr("peers.transport.punching.ANY_IPV6", "127.0.0.1")
    monkeypatch.setattr("peers.transport.punching.PUNCH_SECONDS", 30 if impostor is None else 0.5)

    async def meet():
        holes = [TcpHole(Certificate()), TcpHole(Certificate())]
        told = [Certificate().public if place == impostor else each.certificate for place, each in enumerate(holes)]
        for each in holes:
            await each.show("127.0.0.1", None)

        async def talk(place):
            with contextlib.closing(holes[place]), contextlib.suppress(LinkError):
                path = await holes[place].punch(holes[1 - place].endpoints, told[1 - place], leads=place == 0)
                (end := Bundle()).add(path)
                await end.write(b"from %d" % place)
                heard = bytes(await end.read())
                await end.close()
                return heard

        return await asyncio.gather(talk(0), talk(1))

    assert loop.run(meet(), 60) == ([b"from 1", b"from 0"] if impostor is None else [None, None])
