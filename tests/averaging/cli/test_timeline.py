"""What the dashboard makes of things that are hard to stage by hand."""

import itertools
import json
import time

import pytest
import torch

from averaging import SyncGradients
from averaging.roles.helper import Helper
from averaging.watching import curves, timeline
from averaging.watching.summary import Departed, PeerStatus, Round, RunStatus
from averaging.watching.timeline import Timeline
from averaging.watching.watcher import Watcher
from tests.averaging.strategies.trainee import Trainee
from tests.conftest import Run
from tests.helpers import eventually, together

DAY = 86_400


class Board(Timeline):
    def __init__(self, watcher=None):
        super().__init__(lambda: time.time() if watcher else self.now)
        self.now, self._watcher = 0.0, watcher

    @property
    def story(self):
        if self._watcher:
            self.add(self._watcher.look())
        return json.loads(self.as_json())["runs"][0]

    def tells(self, text):
        return eventually(lambda: [each for each in self.story["events"] if text in each["text"]])

    def see(self, step, peer="A", state="training", seconds=1):
        self.now += seconds
        rounds = [Round(f"{peer}{step}", 0, 1, 2, 1 / step, None, step)]
        peers = [PeerStatus(peer, "trainer")]
        self.add([RunStatus("run", peers, step, 1 / step, 1, rounds, [], None, state=state, leader=peer, lineage="a")])


def test_kills_and_freezes_between_rounds_leave_their_causes_even_behind_a_relay(swarm):
    nodes = [swarm.add_node(client_mode=rank > 1) for rank in range(4)]
    with (
        Run(nodes) as run,
        Helper(swarm.bootstrap, run.prefix),
        Watcher(swarm.add_node(client_mode=True), run.prefix) as watcher,
    ):
        names = ["Ada", "Bob", "Cy", "Di"]
        ada, *_ = team = [
            Trainee(rank).attach(run, SyncGradients(), name=name, min_matchmaking_time=0.3)
            for rank, name in enumerate(names)
        ]
        together(lambda each: each.train(range(2)), team)
        board = Board(watcher)
        eventually(lambda: {peer["name"] for peer in board.story["status"]["peers"]} >= set(names))
        swarm.kill(nodes[2]), swarm.freeze(nodes[1]), swarm.freeze(nodes[3])
        board.tells("Cy was lost: its connection closed")
        board.tells("Bob does not answer")
        assert board.tells("Bob was lost: it")[0]["is_trouble"]
        assert "relay" not in board.tells("Di was lost: it")[0]["text"]

        ada.train(range(2, 8))
        true = board.story
        swarm.resume(nodes[1])
        eventually(lambda: "Bob" in {peer["name"] for peer in board.story["status"]["peers"]})
        assert (board.story["points"], board.story["status"]["loss"]) == (true["points"], true["status"]["loss"])


def test_a_slow_download_shows_as_joining_with_its_progress(run, shared_swarm):
    def attach(**options):
        return run.attach(torch.optim.SGD([torch.nn.Parameter(torch.randn(500_000))], 1), SyncGradients(), **options)

    def progress():
        return [peer["downloaded"] for peer in board.story["status"]["peers"] if peer["state"] == "joining"]

    attach()
    with Watcher(shared_swarm.nodes[4], run.prefix) as watcher:
        board = Board(watcher)
        together(
            lambda job: job(),
            [
                lambda: attach(name="Late", max_mbit=4),
                lambda: eventually(lambda: any(0 < (x or 0) < 1 for x in progress())),
            ],
        )
        board.tells("has loaded the run's state")


def test_a_run_of_weeks_keeps_its_start_and_end_in_bounded_room():
    board = Board()
    for step in range(1, 5001):
        board.see(step, seconds=30 * DAY / 5000)
    steps = [point[3] for point in board.story["points"]]
    assert (steps[0], steps[-1]) == (1, 5000) and curves.MAX_POINTS / 2 <= len(steps) <= curves.MAX_POINTS + 1
    assert len({after - before for before, after in itertools.pairwise(steps[:-1])}) == 1
    assert len(board.as_json()) < 200_000 and not board.story["warnings"]


def test_a_stall_is_a_warning_and_a_pause_is_not():
    board = Board()
    board.see(1), board.see(2), board.see(2, state="paused", seconds=DAY), board.see(2), board.see(2, seconds=20)
    assert not board.story["warnings"]
    board.see(2, seconds=20)
    assert "makes no progress" in board.story["warnings"][0]
    board.see(3)
    assert not board.story["warnings"] and board.tells("makes no progress")


def test_the_loss_of_all_trainers_is_a_warning_until_one_is_back():
    board = Board()
    board.see(1)
    board.add([RunStatus("run", [], None, None, None, [], [], None, departures=[Departed("A", None, "killed", False)])])
    board.add([])
    assert "all its trainers have been lost" in board.story["warnings"][0]
    board.see(2)
    assert not board.story["warnings"]


def test_a_run_that_comes_back_from_an_earlier_copy_has_one_true_curve():
    board = Board()
    for step in range(1, 6):
        board.see(step)
    board.see(3, "B", seconds=60), board.see(4, "B")
    assert [point[3] for point in board.story["points"]] == [1, 2, 3, 4] and board.tells("went back from step 5")


@pytest.mark.parametrize(("content", "cause"), [('{"version": 2}', "Upgrade"), ("\0", "not a dashboard's history")])
def test_a_history_that_cannot_be_read_is_left_as_it_is(tmp_path, content, cause):
    (path := tmp_path / timeline.FILE_NAME).write_text(content)
    board = Board()
    with pytest.raises(ValueError, match=cause):
        board.keep_in(tmp_path)
    board.see(1), board.save()
    assert path.read_text() == content
