"""Each folder here holds what one release wrote and offered, and the values that it went on to compute."""

import json
import shutil
import urllib.request
from pathlib import Path

import pytest
import safetensors.torch
import torch

from averaging import AveragingError
from averaging.roles.helper import Helper
from averaging.watching.dashboard import Dashboard
from averaging.watching.timeline import Timeline
from peers import Node
from peers.admission import access
from tests.compatibility import recipes
from tests.compatibility.surface import surface
from tests.helpers import history_of, saved_step


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/surface.txt")), ids=lambda path: path.parent.name)
def release(request):
    return request.param.parent


@pytest.fixture
def expected(release):
    return torch.load(release / "expected.pt", weights_only=True)


def test_no_name_argument_or_flag_has_gone(release):
    new_defaults = {"averaging.DiLoCo(2: outer_lr=0.7)", "averaging.DiLoCo(3: outer_momentum=0.9)"}  # see the changelog
    assert set((release / "surface.txt").read_text().splitlines()) - surface() == new_defaults


def test_the_dashboard_keeps_its_routes():
    def get(route):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(dashboard.url + route) as answer:
            return answer.headers.get_content_type(), answer.read()

    with Dashboard("127.0.0.1", 0) as dashboard:
        assert [get(route)[0] for route in ("", "status.json", "metrics")] == [
            "text/html",
            "application/json",
            "text/plain",
        ]
        assert json.loads(get("status.json")[1]).keys() >= {"now", "runs"}


@pytest.mark.parametrize("name", recipes.STRATEGIES)
def test_a_saved_state_resumes_to_the_same_model(release, expected, shared_swarm, name):
    trainer = recipes.Trainer(shared_swarm.nodes[0], recipes.STRATEGIES[name], seed=9)
    with trainer.averager:
        trainer.averager.load_state_dict(torch.load(release / f"{name}.pt", weights_only=True))
        torch.testing.assert_close(trainer.values(), expected[name]["saved"], rtol=0, atol=0)
        trainer.train(range(recipes.SAVED_AT, recipes.LAST_STEP))
        trainer.averager.flush()
        torch.testing.assert_close(trainer.values(), expected[name]["final"], rtol=1e-9, atol=1e-9)


def test_a_lightning_checkpoint_resumes_to_the_same_model(release, expected, shared_swarm):
    _, values = recipes.fit_with_lightning(shared_swarm.nodes[0], 9, 2, release / "lightning.ckpt")
    torch.testing.assert_close(values, expected["lightning"], rtol=1e-9, atol=1e-9)


def test_a_file_of_peermean_checkpoint_holds_the_weights_and_their_step(release, expected):
    path = release / "weights.safetensors"
    found = {"steps": saved_step(path), **safetensors.torch.load_file(path)}
    torch.testing.assert_close(found, expected["sync"]["saved"], rtol=0, atol=0)


@pytest.mark.parametrize("file", ["sync.pt", "weights.safetensors"])
def test_resume_takes_both_kinds_of_file(release, expected, shared_swarm, file):
    trainer = recipes.Trainer(shared_swarm.nodes[0], recipes.STRATEGIES["sync"], seed=9, resume=release / file)
    with trainer.averager:
        torch.testing.assert_close(trainer.values(), expected["sync"]["saved"], rtol=0, atol=0)


def test_an_access_key_gives_the_same_proof(release, expected):
    key = access.key_for(recipes.RUN, release / "test-only.key")
    assert key.proof("A", "B", b"a", b"b").hex() == expected["proof"]


def test_an_identity_gives_the_same_peer_id(release, expected, tmp_path):
    with Node(identity_path=shutil.copy(release / "test-only.identity", tmp_path)) as node:
        assert str(node.peer_id) == expected["peer_id"]


def test_instances_keep_their_attributes(run):
    optimizer = torch.optim.Adam(recipes.network(0).parameters())
    averager = run.trainer(optimizer, min_group_size=1, target_group_size=1, bandwidth=3)
    settings = {"opt": optimizer, "prefix": run.prefix, "bandwidth": 3, "local_step": 0, "extra_tensors": ()}
    settings |= {"average_parameters": True, "average_gradients": False, "opt_statistics": ()}
    assert {name: getattr(averager, name) for name in settings} == settings
    assert averager.dht.peer_id == averager.peer_id and len(averager.parameter_names) == 6

    future = averager.step(wait=False, require_trigger=True)
    future.weight = 2
    assert not future.triggered
    future.allow_allreduce()
    result = future.result()
    assert (result.weights, result.attempts, result.is_partial) == ({averager.peer_id: 2}, 1, False)
    assert vars(result).keys() >= {"metrics", "excluded", "clipped", "digest", "seconds", "bytes_sent"}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*/public.pt")), ids=lambda path: path.parent.name)
def server(request, tmp_path):
    """A copy of what an organiser had."""
    return Path(shutil.copytree(request.param.parent, tmp_path / "server"))


@pytest.mark.simulated
def test_a_public_run_goes_on_from_its_server_s_folder_with_its_invitations_and_revocations(server, swarm):
    expected, strategy = torch.load(server / "public.pt", weights_only=True), recipes.STRATEGIES["diloco"]
    with Helper(swarm.bootstrap, recipes.RUN, server / "test-only.organiser", keep_dir=server / "kept"):
        with pytest.raises(AveragingError, match="revoked the invitation of Eve"):
            recipes.Trainer(swarm.add_node(), strategy, seed=9, access_key=server / "test-only.revoked")
        trainer = recipes.Trainer(swarm.add_node(), strategy, seed=9, access_key=server / "test-only.invite")
        with trainer.averager:
            torch.testing.assert_close(trainer.values(), expected["saved"], rtol=0, atol=0)
            assert history_of(trainer.averager).known.progress.credit == {"Ada": 4 * recipes.SAVED_AT}
            trainer.train(range(recipes.SAVED_AT, recipes.LAST_STEP))
            torch.testing.assert_close(trainer.values(), expected["later"], rtol=1e-9, atol=1e-9)


def test_the_dashboard_s_history_opens_whole(server):
    (saved,) = json.loads((server / "history/history.json").read_text())["runs"]
    timeline = Timeline()
    timeline.keep_in(server / "history")
    (shown,) = json.loads(timeline.as_json())["runs"]
    assert saved["events"] and shown["events"] == saved["events"]
    assert shown["status"]["contributors"] == [{"name": "Ada", "samples": 4 * recipes.SAVED_AT, "clipped_rounds": 0}]
