import collections
import itertools

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from averaging import LocalSGD
from averaging.data.shuffle import shuffled
from averaging.protocol.run.passes import Pass
from tests.averaging.strategies.trainee import Trainee, team, through_a_file
from tests.helpers import eventually

pytestmark = pytest.mark.simulated

QUIET = LocalSGD(1000)


def take(sampler, count):
    return list(itertools.islice(sampler, count))


def blocks_known_to(trainee):
    return sum(int(each["taken"], 16).bit_count() for each in trainee.handle.state_dict()["unsent"]["data"].values())


@given(st.integers(1, 3000), st.text(max_size=3))
def test_a_shuffle_has_each_item_once(size, key):
    assert sorted(shuffled(range(size), size, key)) == list(range(size))


def test_a_shuffle_is_even_and_needs_no_memory():
    firsts = collections.Counter(shuffled(range(1), 250, str(key))[0] // 25 for key in range(5000))
    assert scipy.stats.chisquare([firsts[item] for item in range(10)]).pvalue > 0.001
    sample = torch.tensor(shuffled(range(10**11, 10**11 + 4000), 10**12, "key")) / 10**12
    assert sample.mean() == pytest.approx(0.5, abs=0.02) and abs(torch.corrcoef(sample.unfold(0, 2, 1).T)[0, 1]) < 0.05


@settings(max_examples=25)
@given(st.lists(st.integers(1, 10), min_size=1, max_size=12), st.integers(1, 16), st.randoms(use_true_random=True))
def test_peers_of_any_speed_with_late_news_cover_95_percent_in_one_pass(speeds, delay, rng):
    blocks, views, drawn = 4096, [Pass() for _ in speeds], []
    for turn, rank in enumerate(rng.choices(range(len(speeds)), speeds, k=blocks)):
        drawn.append(views[rank].take(blocks, rank, len(speeds)))
        if turn % delay == 0:
            news = Pass()
            [news.merge(each.number, each.taken) for each in views]
            [each.merge(news.number, news.taken) for each in views]
    assert len(set(drawn)) >= 0.95 * blocks


def test_a_lone_peer_reads_each_pass_whole_in_a_new_order_that_the_seed_fixes(run):
    handle = Trainee().attach(run, QUIET).handle
    first, second = (take(handle.sampler(5000), 5000) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(5000)) and first != second
    assert take(handle.sampler(5000, seed=1), 50) != first[:50]
    handle.shutdown()
    assert take(Trainee().attach(run, QUIET).handle.sampler(5000), 50) == first[:50]


@pytest.mark.real
def test_three_peers_read_one_pass_between_them_through_loader_workers(run):
    drawn = []
    for each in team(run, QUIET, 3):
        loader = torch.utils.data.DataLoader(
            range(3000),
            10,
            sampler=each.handle.sampler(3000),
            num_workers=each.rank % 2,
            prefetch_factor=each.rank % 2 or None,
        )
        drawn += torch.cat(take(loader, 99)).tolist()
    assert len(set(drawn)) == len(drawn) == 2970


def test_a_pass_goes_on_through_a_join_and_a_leave(run):
    first = Trainee(0).attach(run, QUIET)
    drawn = take(first.handle.sampler(1000), 300)
    second = Trainee(1).attach(run, QUIET)
    for each, count in [(second, 200), (first, 100)]:
        drawn += take(each.handle.sampler(1000), count)
        eventually(lambda: blocks_known_to(first) == blocks_known_to(second))
    first.handle.shutdown()
    drawn += take(second.handle.sampler(1000), 400)
    assert sorted(drawn) == list(range(1000))


@pytest.mark.parametrize("size", [50, 100_000])
@pytest.mark.parametrize("how", ["resume", "load"])
def test_a_checkpoint_resumes_at_the_next_index(run, size, how):
    handle = Trainee().attach(run, QUIET).handle
    take(handle.sampler(size), 77)
    saved = through_a_file(handle.state_dict())
    expected = take(handle.sampler(size), 100)
    if how == "resume":
        handle.shutdown()
        indices = Trainee().attach(run, QUIET, resume=saved).handle.sampler(size)
    else:
        indices = iter(handle.sampler(size))
        handle.load_state_dict(saved)
    assert take(indices, 100) == expected


@pytest.mark.parametrize(("size", "words"), [(0, "at least 1"), ([1, 2], "whole number"), (1 << 61, "at most")])
def test_a_wrong_size_is_named(run, size, words):
    with pytest.raises((TypeError, ValueError), match=f"size must be .*{words}"):
        Trainee().attach(run, QUIET).handle.sampler(size)
