import asyncio
import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peers import loop
from peers.admission import handshake
from peers.discovery.hints import AddressList
from peers.errors import LinkError
from peers.limits import MAX_BACKLOG_BYTES, MAX_MESSAGE, MAX_PACKET
from peers.roles import Profile
from peers.text import printable
from peers.timeouts import SILENCE_SECONDS
from peers.transport import packets
from peers.transport.libp2p import Libp2pStream
from peers.transport.link import Silence
from peers.transport.network import DirectOffer
from peers.transport.packets import Packer
from peers.transport.sockets import SocketRoute
from tests.conftest import exactly
from tests.helpers import roster_of, step_all


def pump(sender, receiver):
    delivered = []
    for now in range(10_000):
        packet, answer = sender.next_packet(now / 1000), None
        if packet:
            assert len(packet) <= MAX_PACKET
            delivered += map(bytes, receiver.unpack(packet, now / 1000))
        if answer := receiver.next_packet(now / 1000):
            sender.unpack(answer, now / 1000)
        if not packet and not answer:
            return delivered
    raise AssertionError("the link never fell quiet")


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([0, 1, 100, 20_000, 300_000])), max_size=20))
def test_each_lane_delivers_whole_messages_in_order(kinds):
    sender, sent = Packer(), [bytes([is_bulk, index]) + os.urandom(size) for index, (is_bulk, size) in enumerate(kinds)]
    for message in sent:
        sender.enqueue([message[:1], message[1:]], "tag" if message[0] else None)
    assert sorted(pump(sender, Packer()), key=lambda message: message[0]) == sorted(sent)


def test_control_overtakes_bulk_and_discarded_bulk_never_leaves():
    sender = Packer()
    sender.enqueue([bytes(500_000)], "kept"), sender.enqueue([b"dropped"], "aborted"), sender.enqueue([b"vote"])
    sender.discard("aborted")
    assert pump(sender, Packer()) == [b"vote", bytes(500_000)]


@given(
    st.lists(
        st.binary(max_size=40)
        | st.builds(
            lambda kind, body: bytes([kind, 0, 0, 0, len(body)]) + body, st.integers(0, 6), st.binary(max_size=10)
        )
    )
)
def test_any_packet_is_read_or_refused(packet_list):
    receiver = Packer()
    with contextlib.suppress(LinkError):
        delivered = [message for packet in packet_list for message in receiver.unpack(packet, 0.0)]
        assert sum(map(len, delivered)) <= sum(map(len, packet_list))


def test_answers_pile_up_only_so_far_for_a_peer_that_does_not_read():
    sender = Packer()
    for _ in range(MAX_BACKLOG_BYTES // packets.BYTES_PER_MESSAGE):
        sender.enqueue([b"answer"])
    assert sender.is_backed_up
    assert pump(sender, Packer()) and not sender.is_backed_up


def test_a_message_that_never_ends_is_refused_at_the_limit():
    receiver, part = Packer(), bytes([packets.Record.CONTROL_PART]) + (1 << 20).to_bytes(4, "big") + bytes(1 << 20)
    with pytest.raises(LinkError, match="more than"):
        for _ in range(MAX_MESSAGE // (1 << 20) + 1):
            receiver.unpack(part, 0.0)


@pytest.mark.parametrize(("data", "words"), [(b"\xff\xff\xff\xff", "over the limit"), (b"\0\0\0\x09cut", "closed")])
async def test_a_stream_that_is_oversized_or_cut_short_is_an_error(data, words):
    reader = asyncio.StreamReader()
    reader.feed_data(data), reader.feed_eof()
    with pytest.raises(LinkError, match=words):
        await Libp2pStream("", "", reader, None).read()


def test_our_own_pause_is_not_the_other_side_s_silence():
    silence = Silence(0.0)
    assert not silence.is_too_long(3600.0)
    assert [silence.is_too_long(3600.0 + second) for second in range(1, 9)].index(True) >= SILENCE_SECONDS - 3


def test_a_relayed_connection_carries_nothing():
    own = handshake.Credentials("c", Profile())

    async def meet():
        outcome = asyncio.get_running_loop().create_future()

        async def serve(reader, writer):
            with pytest.raises(LinkError):
                await handshake.accept(
                    Libp2pStream("a", "/ip4/127.0.0.1/tcp/1/p2p-circuit", reader, writer), own, None, lambda role: None
                )
            outcome.set_result(None)

        async with await asyncio.start_server(serve, "127.0.0.1") as server:
            streams = await asyncio.open_connection(*server.sockets[0].getsockname())
            with pytest.raises(LinkError, match="relay"):
                await handshake.dial(Libp2pStream("b", "/ip4/127.0.0.1/tcp/1", *streams), own, None)
            await outcome

    loop.run(meet(), 60)


def test_a_direct_link_needs_the_pinned_certificate_and_a_fresh_token():
    async def knock():
        listener, other = SocketRoute(), SocketRoute()
        await listener.listen(["127.0.0.1"], 0), await other.listen(["127.0.0.1"], 0)
        with listener.offer() as (offer, taken):
            for forged in (
                DirectOffer(offer.port, other.listener.certificate, offer.token),
                DirectOffer(offer.port, offer.certificate, bytes(32)),
            ):
                with pytest.raises(LinkError):
                    await other.dial("127.0.0.1", forged)
            dialing = asyncio.create_task(other.dial("127.0.0.1", offer))
            await (await taken).write(b"at once")  # which the dialer gets together with the listener's greeting
            assert await (await dialing).read() == b"at once"
            with pytest.raises(LinkError):
                await other.dial("127.0.0.1", offer)
        for each in (dialing.result(), taken.result()):
            await each.close()
        await listener.stop(), await other.stop()

    loop.run(knock(), 60)


def test_peers_fall_back_to_libp2p_when_the_port_for_tensors_is_closed(run, swarm):
    nodes = [swarm.add_node(), swarm.add_node()]
    for node in nodes:
        loop.run(node.host.network.direct.stop())
    averagers = [run.averager([], dht=node, **exactly(2)) for node in nodes]
    assert len(step_all(averagers)[0]) == 2
    assert [each.route for each in roster_of(averagers[0]).links.values()] == ["libp2p"]


def test_a_roster_record_is_small_enough_for_a_thousand_to_share_one_reply():
    limits = AddressList.__metadata__[0], AddressList.__origin__.__args__[0].__metadata__[0]
    assert 1000 * limits[0].max_length * limits[1].max_length < 4 << 20


@given(st.text())
def test_text_from_peers_cannot_drive_a_terminal(text):
    assert printable(text + "\x1b[2J\r\n").isprintable()
