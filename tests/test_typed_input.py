"""Input as people really type, paste and save it."""

import os
import tempfile

import pytest
import torch

from averaging import SyncGradients
from averaging.engine.state.weights import Weights, unplaced
from peers import Node, access, addresses
from tests.averaging.strategies.trainee import Trainee
from tests.helpers import all_same, copies

KEY = "pmk1_" + "0123456789abcdef" * 4


@pytest.mark.parametrize("typed", [KEY.upper(), KEY[:5] + KEY[5:].upper(), f"{KEY[:30]}\r\n{KEY[30:]}".capitalize()])
def test_a_key_in_another_case_is_the_same_key(typed):
    assert access.secret_from(typed) == KEY.encode()


@pytest.mark.parametrize("place", [0, 1, 2, 3, 4, 5, 68])
def test_a_key_that_has_lost_a_letter_is_refused(place):
    with pytest.raises(ValueError, match="not a whole key"):
        access.secret_from(KEY[:place] + KEY[place + 1 :])


@pytest.mark.parametrize("own", ["Correct Horse", "ABCDEF12" * 8])
def test_a_key_of_one_s_own_stays_as_it_is(own):
    assert access.secret_from(own) == own.encode()


def test_the_printed_list_of_addresses_can_be_pasted(shared_swarm):
    visible = [*shared_swarm.bootstrap.get_visible_maddrs(), *shared_swarm.nodes[0].get_visible_maddrs()]
    assert addresses.parse_peers(str(visible)) == list(map(str, visible))


def test_a_temporary_folder_that_is_long_in_bytes_is_no_obstacle(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="папка" * 9) as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with Node() as node:
            assert str(node.peer_id) in str(node.get_visible_maddrs()[0])


def test_a_checkpoint_gets_the_mode_of_any_new_file(tmp_path):
    (tmp_path / "other").touch()
    Weights("run", 1, unplaced(1), {"w": torch.zeros(1)}).save(tmp_path / "model")
    assert os.stat(tmp_path / "model").st_mode == os.stat(tmp_path / "other").st_mode


def test_a_function_as_scheduler_and_a_count_that_cannot_be_added_up_are_named(run):
    trainee = Trainee()
    with pytest.raises(TypeError, match="LambdaLR"):
        run.attach(trainee.optimizer, SyncGradients(), scheduler=lambda step: 1)
    before = copies(trainee.attach(run, SyncGradients(target_batch_size=4)).weights)
    trainee.handle.record(samples=1e39)
    with pytest.raises(ValueError, match=r"samples is 1e\+39"):
        trainee.train([0])
    assert all_same([before, trainee.weights])
