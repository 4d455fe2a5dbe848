"""status, doctor and checkpoint, on live runs."""

import json
import signal
import time

import pytest
import safetensors.torch
import torch

from averaging import SyncGradients
from averaging.roles.helper import Helper
from averaging.watching.watcher import Watcher
from peers import Node
from peers.admission import access, handshake
from peers.discovery import reach
from tests.averaging.cli.tools import invoke, start
from tests.conftest import Run
from tests.helpers import (
    PATIENCE,
    all_same,
    driver_of,
    eventually,
    loss_of,
    roster_of,
    saved_step,
    small_model,
    step_all,
    together,
)

HOSTILE = "[bold]\x1b[2J<b>run"


class Training(Run):
    """Two attached peers, of which the second only dials out."""

    def __init__(self, swarm, name, /, **options):
        super().__init__([swarm.add_node(), swarm.add_node(client_mode=True)])
        self.prefix, self.models, self.results = name, [small_model(0), small_model(0)], []
        self._optimizers = [torch.optim.Adam(each.parameters()) for each in self.models]
        options = {"min_peers": 2, "target_group_size": 2, "on_round": self.results.append, **options}
        for model, optimizer in zip(self.models, self._optimizers, strict=True):
            self.attach(optimizer, SyncGradients(), model=model, **options)

    def train(self, steps, pause=0.0):
        def work(rank):
            for step in range(steps):
                self._optimizers[rank].zero_grad()
                (loss := loss_of(self.models[rank], rank + step)).backward()
                self.averagers[rank].record(samples=5, loss=loss)
                self._optimizers[rank].step()
                time.sleep(pause)

        together(work, range(2))


def test_status_lists_runs_peers_and_failures_and_keeps_their_text_inert(swarm):
    with Training(swarm, HOSTILE) as training, Helper(swarm.bootstrap, HOSTILE), Run([swarm.add_node()]) as other:
        training.train(3, pause=0.3)
        assert other.averager([]).step(wait=False, timeout=0.1).exception(PATIENCE)
        (address,) = swarm.initial_peers
        listed = eventually(
            lambda: len(runs := json.loads(invoke("status", "--join", address, "--json").stdout)["runs"]) == 2 and runs
        )
        shown = invoke("status", PEERMEAN_INITIAL_PEERS=address.replace("/ip4/127.0.0.1", "/dns4/localhost")).stdout
    run, failing = sorted(listed, key=lambda each: each["name"] != HOSTILE)
    assert (run["step"], run["loss"]) == (3, pytest.approx(training.results[-1].metrics["loss"])) and len(
        training.results
    ) == 6
    roles = {peer["role"]: peer for peer in run["peers"]}
    assert set(roles) == {"trainer", "client", "assistant"} and roles["client"]["lag"] == 0
    assert roles["client"]["samples_per_second"] > 0 and roles["trainer"]["last_round"]["members"] == 2
    assert "No group formed" in failing["failures"][0]["failure"] and "No group formed" in shown
    assert "[bold]\\x1b[2J<b>run" in shown and "\x1b" not in shown


def test_no_round_waits_for_an_observer(run, shared_swarm):
    averagers = [run.averager([], target_group_size=2, min_matchmaking_time=1000) for _ in range(2)]
    with Watcher(shared_swarm.nodes[2], run.prefix) as watcher:
        eventually(lambda: len(watcher.look()[0].peers) == 2)
        shared_swarm.freeze(2)
        assert len(roster_of(averagers[0]).links) == 2 and len(step_all(averagers, timeout=None)[0]) == 2
        assert not any(str(shared_swarm.nodes[2].peer_id) in driver_of(each).linked for each in averagers)
        shared_swarm.resume(2)


def test_watch_prints_until_it_is_stopped(swarm):
    with Training(swarm, "watched") as training:
        watcher = start("status", "--join", *swarm.initial_peers, "--run", "watched", "--watch", "--json")
        try:
            training.train(2)
            eventually(lambda: json.loads(watcher.stdout.readline())["runs"][0]["step"] == 2, 120)
        finally:
            watcher.send_signal(signal.SIGINT)
        assert "Traceback" not in watcher.communicate(timeout=60)[1] and watcher.returncode == 0


def test_every_command_needs_the_run_s_key(swarm, tmp_path):
    key, join = access.generate(), ["--join", *swarm.initial_peers, "--run", "private"]
    with Training(swarm, "private", access_key=key):
        for command in (["status"], ["doctor"], ["checkpoint", "-o", tmp_path / "file"]):
            refused = invoke(*command, *join)
            assert refused.exit_code == 1 and "needs an access key" in refused.output and not any(tmp_path.iterdir())
            assert invoke(*command, *join, PEERMEAN_ACCESS_KEY=key).exit_code == 0


def verdicts(result):
    lines = [line for line in result.stdout.splitlines()[:-1] if "Remedy:" not in line]
    assert result.stdout.count("Remedy:") == sum(line[:4] in ("warn", "FAIL") for line in lines)
    return {line[5:18].strip(): line[:5].strip() for line in lines}


def test_the_doctor_passes_a_healthy_machine(swarm):
    with Training(swarm, "well"):
        result = invoke("doctor", "--join", *swarm.initial_peers, "--run", "well")
    names = ["daemon", "bootstrap", "reachability", "direct link", "round trip", "clock", "version", "key", "run"]
    assert result.exit_code == 0 and list(verdicts(result)) == [*names, "punching"]
    assert {verdicts(result)[name] for name in names if name != "round trip"} == {"ok"}


def test_the_doctor_tells_a_run_that_has_ended_from_one_that_it_cannot_reach(swarm):
    command = ["doctor", "--join", *swarm.initial_peers, "--run"]
    with Run([swarm.add_node(), node := swarm.add_node()]) as run:
        run.averager([], prefix="ended", access_key="secret").shutdown()
        run.averager([], prefix="walled")
        swarm.freeze(node)
        ended, walled = invoke(*command, "ended"), invoke(*command, "walled")
    assert (ended.exit_code, verdicts(ended)["run"], walled.exit_code, verdicts(walled)["run"]) == (
        0,
        "warn",
        1,
        "FAIL",
    )


def test_the_doctor_fails_a_dead_bootstrap():
    with Node() as node:
        address = node.get_visible_maddrs()[0]
    result = invoke("doctor", "--join", address)
    assert result.exit_code == 1 and verdicts(result) == {"daemon": "ok", "bootstrap": "FAIL"}


def test_the_doctor_warns_of_a_wrong_clock_and_fails_another_version(swarm):
    def be_odd(peer):
        handshake.PROTOCOL_VERSION = reach.PROTOCOL_VERSION = handshake.PROTOCOL_VERSION + 1
        reach.time = type("Clock", (), {"time": lambda: time.time() + 7200, "monotonic": time.monotonic})
        peer.report(str(peer.node.get_visible_maddrs()[0]))
        peer.receive()

    result = invoke("doctor", "--join", swarm.add_peer(be_odd).next_report())
    found = verdicts(result)
    assert (result.exit_code, found["clock"].lower(), found["version"]) == (1, "warn", "FAIL")


def test_a_checkpoint_loads_into_the_model_and_a_failed_one_changes_nothing(swarm, tmp_path):
    path, model = tmp_path / "model.safetensors", small_model(5)
    command = ["checkpoint", "--join", *swarm.initial_peers, "--run", "saved", "-o", path]
    with Training(swarm, "saved") as training:
        training.train(2)
        assert invoke(*command).exit_code == 0
    failed = invoke(*command)
    assert failed.exit_code == 1 and "Nothing was saved" in failed.stderr and list(tmp_path.iterdir()) == [path]
    model.load_state_dict(safetensors.torch.load_file(path))
    assert all_same([model.parameters(), training.models[0].parameters()]) and saved_step(path) == 2


def test_every_keeps_the_run_safe_when_all_leave_and_others_start_it_afresh(swarm, tmp_path):
    path = tmp_path / "model.safetensors"
    keeper = start("checkpoint", "--join", *swarm.initial_peers, "--run", "kept", "-o", path, "--every", 0.2)
    try:
        with Training(swarm, "kept") as training:
            training.train(3)
            eventually(lambda: saved_step(path) == 3, 120)
        with Training(swarm, "kept") as training:
            eventually(lambda: "holds step 3" in keeper.stderr.readline())
            assert saved_step(path) == 3
            training.train(4)
            eventually(lambda: saved_step(path) == 4)
            assert 3 in [saved_step(each) for each in tmp_path.glob("model.*.step-*")]
    finally:
        keeper.send_signal(signal.SIGTERM)
    assert "Traceback" not in keeper.communicate(timeout=60)[1] and keeper.returncode == 0


def test_on_round_sees_every_round_and_its_errors_cost_nothing(run, caplog):
    seen = []
    averagers = [run.averager([], target_group_size=2, on_round=each) for each in (seen.append, lambda result: 1 / 0)]
    results = [step_all(averagers)[0] for _ in range(2)]
    assert [each.digest for each in seen] == [each.digest for each in results] and "on_round raised" in caplog.text
