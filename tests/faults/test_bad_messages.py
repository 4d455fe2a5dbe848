"""What a broken or outdated peer might send, against our decoders and against live averagers."""

import contextlib
import random
import struct
import tracemalloc
import typing

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from averaging import AveragingError
from averaging.limits import MAX_EARLY_BYTES
from averaging.protocol.round import events
from averaging.protocol.round.participant import Participant
from averaging.protocol.round.topology import Topology
from averaging.protocol.wire import encoding, messages, state_messages
from averaging.replica.state_template import StateTemplates, template_of
from averaging.rounds.early import EarlyChunks
from averaging.tensors import trees
from averaging.transfer.image import Image
from peers import loop
from tests.faults.tools import PATTERN, checked_round, start_checked_step
from tests.helpers import eventually, roster_of, wait_for_links

NAMES = ["A", "B", "C"]
IDS = [bytes([number]) * 16 for number in range(2)]


def values_of(kind):
    """Values that fit a message's schema, from pools small enough for ids and names to collide."""
    match kind:
        case inspect.StructType():
            return st.builds(kind.cls, *(values_of(field.type) for field in kind.fields))
        case inspect.UnionType():
            return st.one_of(*map(values_of, kind.types))
        case inspect.BytesType():
            long_enough = [each.ljust(kind.min_length or 0, b"x") for each in IDS]
            return st.sampled_from(long_enough) if kind.min_length else st.sampled_from([b"", b"same", b"\x80"])
        case inspect.StrType():
            return st.sampled_from(["", "0a"] if "a-f" in (kind.pattern or "") else NAMES)
        case inspect.LiteralType():
            return st.sampled_from(kind.values)
        case inspect.DictType():
            return st.dictionaries(values_of(kind.key_type), values_of(kind.value_type), max_size=3)
        case inspect.IntType():
            return st.integers(kind.ge, min(kind.le or kind.lt - 1, 5)) | st.just(kind.le or kind.lt - 1)
        case inspect.FloatType():
            return st.sampled_from([0.0, 0.5, 1.0, 5e-324, kind.le or 1.7e308])
        case inspect.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
        case inspect.VarTupleType():
            return st.lists(values_of(kind.item_type), min_size=kind.min_length or 0, max_size=3).map(tuple)
        case inspect.FrozenSetType():
            return st.frozensets(values_of(kind.item_type))
        case inspect.EnumType():
            return st.sampled_from(kind.cls)
    return st.booleans() if isinstance(kind, inspect.BoolType) else st.none()


any_message = values_of(inspect.type_info(encoding.AnyMessage))
protocol_message = values_of(inspect.type_info(messages.MatchMessage | messages.CommitMessage))


@given(any_message)
def test_every_message_survives_the_wire_and_no_prefix_of_it_is_accepted(message):
    encoded = memoryview(encoding.encode(message))
    assert encoding.decode(encoded) == (message, b"")
    for length in range(len(encoded)):
        with pytest.raises(encoding.MalformedError):
            encoding.decode(encoded[:length])


@settings(max_examples=400)
@given(any_message, st.lists(st.tuples(st.integers(0, 500), st.binary(max_size=5)), min_size=1, max_size=3))
def test_a_damaged_message_is_refused_or_is_a_valid_one(message, edits):
    header = bytearray(msgspec.msgpack.encode(message))
    for position, noise in edits:
        header[position % len(header) : position % len(header) + 1] = noise
    with contextlib.suppress(encoding.MalformedError):
        decoded, _ = encoding.decode(memoryview(struct.pack("!I", len(header)) + header))
        assert type(decoded) in typing.get_args(encoding.AnyMessage)


HUGE_LIST, HUGE_BYTES = b"\xdd\x7f\xff\xff\xff", b"\xc6\x7f\xff\xff\xff"


@pytest.mark.parametrize(
    "header",
    [
        HUGE_LIST,
        b"\x92\xa8Describe" + HUGE_LIST,
        b"\x92\xa6Relink" + HUGE_LIST,
        b"\x92\xa5Ready" + HUGE_BYTES,
        b"\x91" * 100_000,
        (b"\xdc\xff\xff" * 20_000),
    ],
    ids=["message", "schema", "peers", "bytes", "deep", "deep and wide"],
)
def test_claimed_lengths_are_refused_before_anything_is_allocated(header):
    framed = memoryview(struct.pack("!I", len(header)) + header)
    tracemalloc.start()
    try:
        with pytest.raises(encoding.MalformedError):
            encoding.decode(framed)
        with pytest.raises(ValueError, match="malformed"):
            trees.unpack(header)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@given(values_of(inspect.type_info(state_messages.Manifest)), st.sampled_from(["float32", "object", "bool"]))
def test_any_manifest_is_refused_or_fits_the_limit(manifest, dtype):
    manifest = msgspec.structs.replace(manifest, tensors=tuple((dtype, shape) for _, shape in manifest.tensors))
    with contextlib.suppress(ValueError):
        image = Image(manifest, max_bytes=1000)
        assert image.nbytes <= 1000
        image.preview()


@given(st.integers(0, 200), st.binary(max_size=9))
def test_a_damaged_template_never_yields_state_larger_than_its_parameter(position, noise):
    parameter = torch.zeros(4, 3)
    packed = template_of([parameter], {parameter: {"step": torch.tensor(3.0), "rows": torch.ones(4), "sum": parameter}})
    position %= len(packed)
    templates = StateTemplates([packed[:position] + noise + packed[position + 1 :]])
    state = templates.blank_state(0, parameter, torch.device("cpu")) or {}
    assert all(value.numel() <= 12 for value in state.values() if isinstance(value, torch.Tensor))


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from("BC"), protocol_message), max_size=25), st.booleans())
def test_no_sequence_of_messages_makes_a_peer_apply_a_round_or_miss_its_timeout(received, leads):
    rng, tickets = random.Random(0), iter([IDS[not leads]])
    rng.randbytes = lambda count: next(tickets, None) or random.Random(rng.random()).randbytes(count)
    participant, offer = Participant("A", rng, 0), messages.Offer()
    opening = [
        events.PeerUp("B"),
        events.PeerUp("C"),
        events.Begin(offer, Topology(target=2), (), b"same", timeout=100),
    ]
    opening.append(events.Received("B", messages.Announce(IDS[leads], 1, b"same")))
    seats = (messages.Seat("B", IDS[0], offer, 0.5), messages.Seat("A", IDS[1], offer, 0.5))
    join = messages.Join(IDS[0], IDS[1], offer, 2, 2, None, frozenset("AC"))
    opening.append(events.Received("B", join if leads else messages.Plan(IDS[0], seats)))
    effects = []
    for event in [*opening[: 4 + len(received) % 2], *(events.Received(*each) for each in received)]:
        effects += participant.handle(event, 1)
    effects += participant.handle(events.Tick(), 101)
    assert [type(each) for each in effects if isinstance(each, events.Committed | events.Failed)] == [events.Failed]


def test_chunks_that_come_before_their_plan_are_held_only_up_to_a_limit():
    early, chunk = EarlyChunks(), memoryview(bytes(1 << 20))
    early.add("A", messages.Mean(IDS[0], 0), chunk)
    assert [peer for peer, *_ in early.take(IDS[0])] == ["A"]
    for index in range(MAX_EARLY_BYTES >> 20):
        early.add("A", messages.Mean(IDS[0], index), chunk)
    assert early.take(IDS[0]) is None


def send_from(averager, target, raw_messages):
    async def send():
        for raw in raw_messages:
            roster_of(averager).send(str(target.peer_id), [raw])

    loop.run(send())


def test_garbage_costs_its_sender_the_link_and_the_node_keeps_serving(run):
    averagers = run.group([[PATTERN.clone()] for _ in range(2)])
    for garbage in (b"", b"\xff" * 64, encoding.encode(messages.Ready(IDS[0], b"")) + b"extra"):
        wait_for_links(averagers)
        (old,) = roster_of(averagers[1]).links.values()
        send_from(averagers[0], averagers[1], [garbage])
        assert "malformed" in eventually(lambda old=old: old._ended.done() and old._ended.result())
        assert len(checked_round(averagers)[0]) == 2


def test_replayed_and_doubled_messages_change_nothing(run):
    averagers = run.group([[PATTERN.clone()] for _ in range(2)])
    roster, recording = roster_of(averagers[0]), []
    send = roster.send

    def send_twice(peer, parts, bulk_tag=None):
        recording.append(b"".join(parts))
        send(peer, parts, bulk_tag), send(peer, recording[-1:], bulk_tag)

    roster.send = send_twice
    checked_round(averagers)
    del roster.send
    future = start_checked_step(averagers[1], 7)
    send_from(averagers[0], averagers[1], recording)
    assert future.cancel()
    assert [len(result) for result in checked_round(averagers, 10)] == [2, 2]


@pytest.mark.parametrize(
    ("kind", "spoil", "words"),
    [
        (messages.Contribution, lambda message, data: (message, data[:-4]), "does not fit"),
        (messages.Contribution, lambda message, data: (type(message)(message.round_id, 1 << 40), data), "does not fit"),
        (
            messages.Contribution,
            lambda message, data: (messages.Mean(message.round_id, message.chunk), data),
            "not due",
        ),
        (messages.Contribution, lambda message, data: (message, b"\xff" * len(data)), "not finite"),
        (messages.Mean, lambda message, data: (message, b"\xff" * len(data)), "not finite"),
        (messages.Mean, lambda message, data: (message, bytes(len(data))), "different results"),
    ],
)
def test_a_spoiled_chunk_aborts_the_round_for_everyone(run, kind, spoil, words):
    averagers = run.group([[PATTERN.clone()] for _ in range(3)])
    roster = roster_of(averagers[0])
    send = roster.send

    def send_spoiled(peer, parts, bulk_tag=None):
        message, data = encoding.decode(memoryview(b"".join(parts)))
        message, data = spoil(message, data) if isinstance(message, kind) else (message, data)
        send(peer, [encoding.encode(message), data], bulk_tag)

    roster.send = send_spoiled
    futures = [start_checked_step(each, rank, allow_retries=False) for rank, each in enumerate(averagers)]
    errors = [future.exception() for future in futures]
    assert all(type(error) is AveragingError for error in errors) and words in " ".join(map(str, errors))
    assert all(torch.equal(each._live_tensors()[0], PATTERN * rank) for rank, each in enumerate(averagers))
