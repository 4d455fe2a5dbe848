"""Assisting nodes with members behind a router."""

from types import SimpleNamespace

import hypothesis
import pytest
import torch
from hypothesis import strategies

from averaging import AveragingMode, DiLoCo, LocalSGD, SyncGradients
from averaging.protocol.wire.assist_messages import TensorSpec
from averaging.roles.helper import Helper
from averaging.rounds.specs import slots_from
from averaging.testing import LocalSwarm
from peers.limits import MAX_BACKLOG_FOR_ONE
from peers.mesh import relay
from peers.roles import Departure, Profile, Role
from peers.transport.link import Ends, Link
from tests.conftest import Run
from tests.faults.tools import PATTERN, checked_round
from tests.helpers import all_same, eventually, small_model, step_all, together, train_step, wait_for_company

pytestmark = pytest.mark.simulated


@pytest.fixture
def clients(internet):
    with LocalSwarm(3, internet=internet, network=internet.home()) as swarm:
        yield swarm


@pytest.fixture
def run(clients):
    with Run(clients.nodes) as current, Helper(clients.bootstrap, current.prefix):
        yield current


@pytest.mark.parametrize("options", [{}, {"compression": "bf16", "aggregator": "clip"}], ids=["plain", "coded"])
def test_clients_average_and_pass_state_through_a_node_with_no_model(run, options):
    tensors = [[torch.full([100_000], float(rank)), torch.tensor(1.0), torch.tensor([rank])] for rank in (1, 3)]
    averagers = run.group(tensors, **options)
    for _ in range(2):
        assert [set(result) for result in step_all(averagers)] == [{each.peer_id for each in averagers}] * 2
    assert tensors[0][0].unique().tolist() == [2] and all_same(each[:2] for each in tensors)
    assert torch.equal(run.averager([], **options).load_state_from_peers()[1][0], tensors[0][0])


def test_the_assistant_follows_when_the_members_turn_to_other_tensors(clients, run):
    for size in (3, 5):
        tensors = [torch.full([size], float(rank)) for rank in range(3)]
        averagers = [
            run.averager([t], dht=node, min_group_size=3) for t, node in zip(tensors, clients.nodes, strict=True)
        ]
        step_all(averagers)
        assert torch.equal(tensors[0], torch.ones(size))
        for averager in averagers:
            averager.shutdown()


@pytest.mark.parametrize("strategy", [SyncGradients(), LocalSGD(2), DiLoCo(2)], ids=["sync", "local", "diloco"])
def test_attached_clients_adopt_one_model_and_end_on_one(run, strategy):
    models = [small_model(seed) for seed in range(3)]
    optimizers = [torch.optim.Adam(each.parameters(), 0.01) for each in models]
    handles = [run.attach(each, strategy, min_peers=3) for each in optimizers]
    assert all_same(each.parameters() for each in models)

    def train(rank):
        for step in range(4 + 2 * rank):
            train_step(models[rank], optimizers[rank], 10 * rank + step)
        handles[rank].flush()

    together(train, range(3))
    assert all_same(each.parameters() for each in models) and len(handles[0].last_round) == 3


@pytest.mark.parametrize("phase", ["plan", "reduce"])
def test_a_second_assistant_takes_over_when_the_first_is_killed(clients, run, phase):
    with Helper(node := clients.add_node(network=clients.internet.server()), run.prefix):
        averagers = run.group([[PATTERN.clone()] for _ in range(3)])
        wait_for_company(averagers)
        struck = clients.kill(node, at=phase, after=1)
        assert eventually(lambda: [len(result) for result in checked_round(averagers)] == [3] * 3 and struck.done())
        assert len(checked_round(averagers)[0]) == 3 and averagers[0].mode is AveragingMode.CLIENT
        assert averagers[0].load_state_from_peers() is not None


def test_clients_do_not_hold_aborted_rounds_against_their_assistant(clients, run, caplog):
    averagers = run.group([[PATTERN.clone()] for _ in range(3)])
    for number in range(7):
        clients.disconnect(number % 3, at="contribute")
        assert checked_round(averagers)[(number + 1) % 3].attempts > 1
    assert "left out" not in caplog.text


@hypothesis.settings(max_examples=10)
@hypothesis.given(strategies.lists(strategies.integers(0, 99), min_size=150, max_size=250))
def test_each_client_of_an_assistant_knows_its_64_nearest_whoever_comes_and_goes(changes):
    links, ends = {}, {}
    forwarder = relay.Forwarder(links, Role.ASSISTANT)
    assistant = SimpleNamespace(peer="R", profile=Profile(Role.ASSISTANT))
    for name in (f"p{number}".replace("0", "z") for number in [*range(70), *changes]):
        if name in links:
            forwarder.on_unlinked(links.pop(name))
            continue
        routes = ends[name] = relay.Routes({"R": assistant}, name, Role.MEMBER)
        links[name] = SimpleNamespace(peer=name, profile=Profile(listens=False), departure=Departure.CLOSED)
        links[name].send = lambda parts, routes=routes: routes.on_guests(assistant, parts[1])
        forwarder.on_linked(links[name])
    ring = sorted(links)
    for place, name in enumerate(ring):
        nearest = {ring[(place + step) % len(ring)] for step in range(-32, 33)}
        assert ends[name].best().keys() == {"R", *nearest} - {name}


async def test_a_relay_holds_only_so_much_for_a_peer_that_does_not_read():
    unread = type("Unread", (), {"route": ""})
    forwarder = relay.Forwarder(links := {}, Role.ASSISTANT)
    for name in "AB":
        links[name] = Link(unread, Ends(name, "", Profile(listens=False), Profile()))
        forwarder.on_linked(links[name])
    for _ in range(100):
        forwarder.forward("A", memoryview(b"\x01B" + bytes(1 << 20)))
    assert MAX_BACKLOG_FOR_ONE / 2 < links["B"].bulk_backlog < MAX_BACKLOG_FOR_ONE + 4096


def test_a_description_of_an_enormous_model_is_refused():
    with pytest.raises(ValueError, match="limit"):
        slots_from([TensorSpec("torch.float32", 1 << 61, "VALUE", "NONE")])
