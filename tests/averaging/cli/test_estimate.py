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
    assert sync["bytes_a_day"] == pytest.approx(20e6 / 8 * 0.92 * 86_400, rel=0.01)
    assert sync["join_seconds"] == pytest.approx(1200 * 8 / 20 / 0.92, rel=0.01)
    assert min(each["compute_share"] for each in (local, diloco, sparse)) >= 0.9
    assert result["recommended"] == f'strategy=DiLoCo(every={diloco["every"]}), compression="int2"'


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
