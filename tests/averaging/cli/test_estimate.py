import json

import pytest

from tests.averaging.cli.tools import invoke

HOME = "--step-seconds", 0.5, "--mbit", 20, "--peers", 4


def figures(*arguments):
    return json.loads(invoke("estimate", *arguments, "--json").stdout)


def test_on_home_links_a_round_takes_what_its_bytes_do_and_two_bits_are_recommended():
    result = figures("--parameters", "100M", *HOME)
    sync, local, diloco, sparse = result["strategies"]
    assert sync["round_seconds"] == pytest.approx(400 * 8 * 1.5 / 20 / 0.92, rel=0.01)
    assert sync["compute_share"] == pytest.approx(0.5 / (0.5 + sync["round_seconds"]))
    assert sync["bytes_a_day"] == pytest.approx(20e6 / 8 * 86_400, rel=0.02)
    assert sync["join_seconds"] == pytest.approx(1200 * 8 / 20 / 0.92, rel=0.01)
    assert min(each["compute_share"] for each in (local, diloco, sparse)) >= 0.9
    assert result["recommended"] == f'strategy=DiLoCo(every={diloco["every"]}), compression="int2"'


def test_a_run_that_cannot_fit_gets_no_recommendation_and_every_reason():
    asked = "estimate", "--parameters", "8B", "--step-seconds", 30, "--mbit", 20, "--peers", 300
    printed = invoke(*asked).stdout
    assert "Recommended" not in printed and figures(*asked[1:])["recommended"] is None
    assert all(each in printed for each in ("128 GB", "16 GiB", "32 volunteers with open ports", "an evening"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--gpu-gb", 8), "a GPU has 8 GB"),
        (("--gpu-gb", 24, "--ram-gb", 8), "of host memory, and there is 8 GB"),
        (("--gpu-gb", 0, "--ram-gb", 24), "of host memory, and there is 24 GB"),
        (("--down", 5), "joining takes"),
        (("--server-mbit", 1), "too long for a volunteer"),
    ],
)
def test_each_limit_is_named(options, cause):
    run = "--parameters", "1B", "--step-seconds", 5, "--up", 50, "--down", 500, "--server-mbit", 2000, "--peers", 20
    assert figures(*run, "--gpu-gb", 24, "--ram-gb", 32)["recommended"]
    result = figures(*run, *options)
    assert result["recommended"] is None and cause in " ".join(result["advice"])


@pytest.mark.parametrize(
    ("links", "payloads", "mbit", "share", "limit"),
    [
        ((10, 100, 1000), 1, 10, 0.84, "uplinks"),
        ((100, 10, 1000), 1, 10, 0.84, "downlinks"),
        ((100, 100, 50), 8, 50, 0.7, "server's link"),
    ],
)
def test_behind_strict_routers_the_slowest_link_sets_the_round(links, payloads, mbit, share, limit):
    rates = (each for pair in zip(("--up", "--down", "--server-mbit"), links, strict=True) for each in pair)
    sync, *_ = figures("--parameters", "50M", "--step-seconds", 1, "--peers", 8, "--relayed", 1, *rates)["strategies"]
    assert sync["round_seconds"] == pytest.approx(payloads * 200 * 8 / mbit / share, rel=0.05)
    assert limit in sync["limit"]


def test_with_one_strict_router_the_other_homes_take_the_shares():
    links = "--up", 18, "--down", 80, "--server-mbit", 16, "--peers", 5, "--relayed", 0.4
    sync, *_ = figures("--parameters", "50M", "--step-seconds", 1, *links)["strategies"]
    payloads = sync["server_bytes_a_day"] / 86_400 * sync["period_seconds"] / 200e6
    assert payloads == pytest.approx(2, rel=0.1), "the strict home's contribution, and the mean for it"


def test_fast_links_get_synchronous_training():
    printed = invoke("estimate", "--parameters", "1e6", "--step-seconds", 2, "--mbit", 1000, "--peers", 4).stdout
    assert "Recommended: strategy=SyncGradients()" in printed and "SparseLoCo" in printed


@pytest.mark.parametrize("typed", ["124M", "124 m", "0.124B", "124,000,000", "124_000_000", "1.24e8"])
def test_a_count_means_the_same_however_it_is_typed(typed):
    assert figures("--parameters", typed, *HOME) == figures("--parameters", 124000000, *HOME)


@pytest.mark.parametrize(
    "mistake", [("--parameters", "1,5B"), ("--parameters", "0"), ("--mbit", "nan"), ("--peers", 1)]
)
def test_a_mistake_names_its_option(mistake):
    result = invoke("estimate", "--parameters", "1M", *HOME, *mistake)
    assert result.exit_code == 2 and mistake[0] in result.stderr
