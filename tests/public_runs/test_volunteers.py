import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.limits import MAX_CREDITED
from averaging.protocol.round.shares import shares
from averaging.protocol.run.credit import OTHERS, credited
from averaging.protocol.wire.messages import Offer
from averaging.watching.watcher import Watcher
from peers.timeouts import BURST_SECONDS
from peers.transport.cap import PAYLOAD_SHARE
from tests.averaging.strategies.trainee import Trainee, through_a_file
from tests.helpers import roster_of, session_of, together, wait_for_links

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    "strategy",
    [SyncGradients(), LocalSGD(2), DiLoCo(4, fragments=2, delay=1), SparseLoCo(2)],
    ids=lambda each: each.name,
)
def test_each_sample_is_credited_once_and_stays_after_its_peer_has_left(run, shared_swarm, strategy):
    names = ["Zoe\u0301", "<b>Bob</b>", None]
    team = [Trainee(rank).attach(run, strategy, name=name, min_peers=3) for rank, name in enumerate(names)]
    together(lambda each: (each.train(range(5), size=each.rank + 1), each.handle.flush()), team)
    saved = through_a_file(team[0].handle.state_dict())
    for each in team:
        each.handle.shutdown()
    again = Trainee().attach(run, strategy, name="Zo\u00e9", resume=saved)
    again.train(range(2), size=3), again.handle.flush()
    with Watcher(shared_swarm.nodes[4], run.prefix) as watcher:
        (status,) = watcher.look()
    assert [(each.name, each.samples) for each in status.contributors] == [
        ("anonymous", 15),
        ("Zo\u00e9", 11),
        ("<b>Bob</b>", 10),
    ]


@given(st.lists(st.tuples(st.text(max_size=3), st.integers(0, 100)), max_size=20), st.integers(0, 5))
def test_the_list_of_names_is_bounded_and_no_sample_is_lost(earned, room):
    before = {f"name {index}": 1.0 for index in range(MAX_CREDITED - room)}
    after = credited(before, earned)
    assert len(after.keys() - {OTHERS}) <= MAX_CREDITED
    assert sum(after.values()) == len(before) + sum(samples for _, samples in earned)


@pytest.mark.parametrize("options", [{"name": "x" * 65}, {"name": "\x1b[2J"}, {"name": 3}, {"max_mbit": 0}])
def test_a_bad_name_or_cap_is_refused(run, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Trainee().attach(run, SyncGradients(), **options)


def test_what_the_volunteer_tells_launch_comes_before_the_script(run, monkeypatch):
    monkeypatch.setenv("PEERMEAN_NAME", "Ada"), monkeypatch.setenv("PEERMEAN_MAX_MBIT", "8")
    handle = Trainee().attach(run, SyncGradients(), name="script", max_mbit=100).handle
    assert (session_of(handle).name, roster_of(handle).cap.rate) == ("Ada", 1e6 * PAYLOAD_SHARE)


@pytest.mark.parametrize("capped", ["donor", "joiner"])
def test_a_download_is_never_faster_than_the_cap(run, capped):
    def attach(role):
        weight = torch.nn.Parameter(torch.randn(500_000))
        run.attach(torch.optim.SGD([weight], 0.1), SyncGradients(), max_mbit=8 if role == capped else None)
        return weight

    first, began = attach("donor"), time.monotonic()
    assert torch.equal(attach("joiner"), first)
    assert time.monotonic() - began > 2e6 / 1e6 - BURST_SECONDS


def test_a_capped_peer_reduces_nothing_beside_fast_ones_from_the_first_round_on(run):
    assert shares([Offer(max_rate=1e6), Offer(), Offer(), Offer()]) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])
    optimizers = [torch.optim.SGD([torch.nn.Parameter(torch.zeros(100_000))], 1) for _ in range(3)]
    handles = [
        run.attach(each, SyncGradients(), min_peers=3, max_mbit=None if rank else 20)
        for rank, each in enumerate(optimizers)
    ]
    wait_for_links(handles)
    for rank, each in enumerate(optimizers):
        each.param_groups[0]["params"][0].grad = torch.full([100_000], float(rank))
    together(lambda each: each.step(), optimizers)
    assert handles[0].last_round.bytes_sent < 1.05 * 400_000
    assert all(each.param_groups[0]["params"][0].eq(-1).all() for each in optimizers)
