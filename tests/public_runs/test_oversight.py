"""What `status` and the dashboard tell an organiser."""

import io
import json
import time

import pytest
from rich.console import Console, Group

from averaging import AveragingError, DiLoCo, SyncGradients
from averaging.cli.status_text import rendered
from averaging.protocol.run.positions import Position
from averaging.protocol.wire.messages import AveragingMode
from averaging.protocol.wire.report_messages import Note, Report, RunReport, Seated
from averaging.roles.helper import Helper
from averaging.timeouts import SETTLE_SECONDS
from averaging.watching.summary import summarise
from averaging.watching.watcher import Watcher
from peers.admission.invitations import Organiser
from tests.averaging.cli.test_timeline import Board
from tests.averaging.strategies.trainee import Trainee, batch, finish
from tests.helpers import copies_in, eventually, history_of, random, together, wait_for_company

pytestmark = pytest.mark.simulated


def status_of(public):
    return json.loads(public.command("status", "--json").stdout)["runs"][0]


def texts(board):
    return [each["text"] for each in board.story["events"]]


def watch(board, seconds):
    for _ in range(round(seconds)):
        time.sleep(1), board.story


class WithRandomLabels(Trainee):
    def loss(self, inputs):
        return (self.model(inputs) - random(len(inputs), 3, seed=self.handle.steps).sin()).square().mean()


def test_random_labels_are_named_and_honest_volunteers_are_not(public):
    kinds = {"Ada": Trainee, "Bob": Trainee, "Cy": Trainee, "Eve": WithRandomLabels}
    team = [
        public.join(name, DiLoCo(10), trainee=kind(rank), min_peers=4)
        for rank, (name, kind) in enumerate(kinds.items())
    ]
    together(lambda each: each.train(range(120), size=32), team)
    run = status_of(public)
    assert {each["name"]: each["is_suspect"] for each in run["members"]} == {name: name == "Eve" for name in kinds}
    shown = public.command("status").stdout
    assert "In the last round: Ada, Bob, Cy, Eve" in shown and "Eve may harm the run" in shown


def test_clipped_rounds_are_counted_and_outlive_their_volunteer_and_the_server(public, tmp_path):
    public.serve(keep_dir=tmp_path)
    team, clipped = public.team(SyncGradients(), ["Ada", "Bob", "Eve"]), []
    for step in range(6):
        together(lambda each, n=step: each.step(batch(each.rank, n)) if each.rank < 2 or n < 2 else broken(each), team)
        clipped.append(bool(team[0].handle.last_round.clipped))
    assert clipped == [False] * 2 + [True] * 4 and "Eve harms the run" in public.command("status").stdout
    finish(team, []), together(lambda each: each.handle.shutdown(), team)
    public.serve(keep_dir=tmp_path)
    told = {each["name"]: (each["samples"], each["clipped_rounds"]) for each in status_of(public)["contributors"]}
    assert told == {"Ada": (24, 0), "Bob": (24, 0), "Eve": (8, 4)}


def broken(trainee):
    trainee.optimizer.zero_grad()
    (1e6 * trainee.loss(batch(9, 0))).backward()
    trainee.handle.record(samples=4), trainee.optimizer.step()


def test_who_was_turned_away_and_who_was_invited(public):
    key = public.command("invite", "--name", "Ada").stdout
    public.command("invite", "--name", "Never came")
    public.join("Ada", SyncGradients(), access_key=key)
    foreign = Organiser(Organiser.generate()).invite(public.prefix, "Eve", public.swarm.initial_peers).text
    for shown in (key, foreign):
        with pytest.raises(AveragingError):
            public.join("", SyncGradients(), access_key=shown)
    run = status_of(public)
    assert {(each["name"], each["cause"][:24]) for each in run["turned_away"]} == {
        ("Ada", "its invitation is in use"),
        (None, "it uses another access k"),
    }
    assert [(each["name"], each["state"]) for each in run["invitations"]] == [("Ada", "valid"), ("Never came", "valid")]


def test_orders_show_with_no_trainer_and_a_stop_that_was_lifted_does_not_return(public, tmp_path):
    public.serve(keep_dir=tmp_path)
    with public.watcher() as watcher:
        board = Board(watcher)

        def order(word, state):
            assert public.command("control", word).exit_code == 0
            eventually(lambda: board.story["status"]["state"] == state)
            assert status_of(public)["state"] == state

        ada = public.join("Ada", SyncGradients())
        ada.train([0]), watch(board, 2), public.command("control", "--stop"), time.sleep(1)
        ada.train([1]), watch(board, 2), ada.handle.shutdown(), watch(board, 2)
        order("--resume", "waiting")
        bob = public.join("Bob", SyncGradients())
        watch(board, 2), bob.train([2]), watch(board, 2), bob.handle.shutdown(), watch(board, 2)
        assert board.story["status"]["state"] == "waiting"
        assert sum("stopped the run" in each for each in texts(board)) == 1
        order("--pause", "paused"), order("--stop", "stopped"), order("--resume", "waiting")


def test_a_crash_is_a_warning_with_its_cause_and_ctrl_c_is_not(public):
    with public.watcher() as watcher:
        board = Board(watcher)
        team = public.team(SyncGradients(), ["Ada", "Bob", "Cy"])
        together(lambda each: each.train([0]), team), watch(board, 2)
        for each, error in zip(team, [ZeroDivisionError("no batches"), KeyboardInterrupt()], strict=False):
            with pytest.raises(type(error)), each.handle:
                raise error
        team[2].handle._trainer.session.telemetry.note_failure(None, f"it lost {team[0].handle.peer_id}")
        watch(board, 3)
        assert "A round failed: it lost Ada" in texts(board)
        assert board.story["warnings"] == ["Ada crashed: ZeroDivisionError: no batches"] and "Bob left" in texts(board)
        assert not [each for each in texts(board) if "12D3" in each or "server" in each]


def test_a_node_that_was_away_says_so_and_names_only_who_has_really_gone(public, swarm, tmp_path):
    team = public.team(DiLoCo(2), ["Ada", "Bob", "Cy"], min_peers=1)
    with public.watcher() as watcher:
        board = Board(watcher)
        board.keep_in(tmp_path / "history")
        together(lambda each: each.train(range(2)), team), watch(board, 3)
        swarm.freeze(swarm.bootstrap), swarm.kill(team[2].handle.node), time.sleep(40), swarm.resume(swarm.bootstrap)
        board.note_absence(40), watch(board, SETTLE_SECONDS + 2)
        news = [each for each in texts(board) if "joined" not in each and "no progress" not in each]
        assert news == [
            "This node was away for 0:00:40, and saw nothing of the run",
            "Cy was lost, or left, while this node was away",
        ]
        board.save()
    swarm.kill(team[1].handle.node), public.server.shutdown(), time.sleep(60), public.serve()
    with public.watcher() as watcher:
        board = Board(watcher)
        board.keep_in(tmp_path / "history"), watch(board, SETTLE_SECONDS + 2)
        assert [each.split()[0] for each in texts(board) if "lost" in each] == ["Cy", "Bob"]
        assert sum("This node was away for 0:01:0" in each for each in texts(board)) == 1


def test_a_run_that_comes_back_names_the_step_of_its_copy(public, swarm, tmp_path):
    public.serve(keep_dir=tmp_path)
    with public.watcher() as watcher:
        board = Board(watcher)
        ada = public.join("Ada", DiLoCo(5))
        ada.train(range(5)), eventually(lambda: copies_in(tmp_path)), ada.train(range(5, 20)), watch(board, 3)
        swarm.kill(ada.handle.node), watch(board, 20)
        bob = public.join("Bob", DiLoCo(5))
        assert history_of(bob.handle).known.progress.steps == 5
        bob.train(range(5, 30)), watch(board, 3)
        assert "The run went back from step 20 to a copy of step 5" in texts(board)
        assert [point[3] for point in board.story["points"]] == [5, 10, 15, 20, 25, 30]


def test_a_twin_with_no_key_or_another_neither_hides_the_run_nor_locks_it(public, swarm):
    public.server.shutdown()
    twins = [swarm.add_node(network=swarm.internet.server()) for _ in range(2)]
    with (
        Helper(twins[0], public.prefix, is_open=True),
        Helper(twins[1], public.prefix, "another key"),
        Watcher(swarm.add_node(client_mode=True), public.prefix, public.key) as watcher,
    ):
        board = Board(watcher)
        watch(board, 7), public.serve()
        team = public.team(SyncGradients(), ["Ada", "Bob"])
        wait_for_company([each.handle for each in team]), together(lambda each: each.train([0]), team), watch(board, 12)
        assert {peer["name"] for peer in board.story["status"]["peers"]} == {"Ada", "Bob", "server"}
        for each in twins:
            swarm.kill(each)
        together(lambda each: each.handle.shutdown(), team), public.server.shutdown(), watch(board, 12)
        assert (board.story["status"]["state"], board.story["status"]["step"]) == ("empty", 1)


def crowd_of(count):
    """The reports of a large run in which v321 harms it, and v7 has a thin link."""
    names = {f"peer{number}": f"v{number}" for number in range(count)}
    seats = tuple(
        Seated(peer, name, 0.25 if name == "v7" else 1, 2.0, name == "v321", 0) for peer, name in names.items()
    )
    position, note = Position(1.0, 1, b"id", b"origin", 10), Note(b"round", 1, 1, count, 2.0, "", 10)
    credit = dict.fromkeys(names.values(), 5.0)
    reports = {
        peer: Report(
            AveragingMode.CLIENT,
            10,
            1,
            None,
            1,
            0,
            (note,),
            run=RunReport(position, name, "training", clipped={"v321": 3}, credit=credit),
            members=seats,
        )
        for peer, name in names.items()
    }
    return summarise("crowd", reports, [], "")


def test_500_volunteers_fit_a_screen_and_one_event_and_the_troubled_come_first():
    run = crowd_of(500)
    Console(file=(screen := io.StringIO()), width=100).print(Group(*rendered([run])))
    lines = [line.split() for line in screen.getvalue().splitlines() if line.strip()]
    assert len(lines) < 45 and [line[0] for line in lines[3:5]] == ["v321", "v7"]
    assert "Rounds clipped: v321 3" in screen.getvalue() and "Delivered only a part: v7 25%" in screen.getvalue()
    board = Board()
    board.add([run])
    assert [each for each in texts(board) if "joined" in each] == ["Each of v0, v1, v10 and 497 others joined"]
