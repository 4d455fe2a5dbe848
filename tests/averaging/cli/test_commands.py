import json
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from averaging import SyncGradients, attach
from averaging.cli import main
from peers import Node
from peers.admission import access
from tests.averaging.cli.tools import invoke, start
from tests.helpers import COMMAND, PATIENCE, is_gone, output_of, start_script


@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_four_peers_learn_together_what_none_learns_alone_although_three_are_killed():
    summary = json.loads(output_of(start("demo", "--peers", 4, "--chaos", "--json"), 390))
    peers = summary["peers"]
    assert summary["killed"] == 3 and len(peers) == 4 and len({peer["digest"] for peer in peers}) == 1
    assert all(peer["accuracy"] >= 0.95 and peer["accuracy_alone"] < 0.35 for peer in peers)


def test_the_demo_shows_progress_and_a_summary():
    out, err = start("demo", "--peers", 2, "--rounds", 10).communicate(timeout=150)
    assert "round 10/10: swarm loss" in err
    assert re.search(r"alone.*together", out) and "One bit-identical model after 10 rounds" in out


def test_a_node_keeps_its_address_and_exits_cleanly_on_either_signal(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    printed = []
    for number in (signal.SIGINT, signal.SIGTERM):
        process = start("node", "--port", port, "--identity", tmp_path / "node.key")
        try:
            printed.append(process.stdout.readline())
            Node([printed[-1]]).shutdown()
            children = psutil.Process(process.pid).children()
        finally:
            process.send_signal(number)
        assert output_of(process) == "" and all(map(is_gone, children))
    assert re.fullmatch(rf"/ip4/127\.0\.0\.1/tcp/{port}/p2p/\w+\n", printed[0]) and printed[1] == printed[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("node --join /ip4/127.0.0.1/tcp/1", "no peer id"),
        ("node --host example.com", "not an IP address"),
        ("node --key-file nothing.key", "Cannot read the key file"),
        ("demo --peers 1", "--peers"),
        ("status", "--join"),
        ("status --join localhost:31337", "no peer id"),
        ("doctor --join nonsense", "not a multiaddress"),
        ("checkpoint --join x --run r -o /no/such/folder/file", "not a folder"),
        ("launch nothing.py", "no file"),
        ("keygen -o /no/such/folder/file", "Cannot write"),
    ],
)
def test_a_mistake_gives_a_message_and_no_traceback(arguments, words):
    result = invoke(*arguments.split())
    assert result.exit_code and words in result.stderr


def test_a_busy_port_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for option in ("--dashboard", "--grpc-port"):
            result = invoke("node", option, taken.getsockname()[1])
            assert result.exit_code == 1 and str(taken.getsockname()[1]) in result.stderr


def test_keygen_writes_a_private_key_and_never_over_another(tmp_path):
    path = tmp_path / "run.key"
    assert invoke("keygen", "-o", path).exit_code == 0 and not path.stat().st_mode & 0o077
    key = access.secret_from(path)
    assert invoke("keygen", "-o", path).exit_code == 1 and access.secret_from(path) == key
    assert access.secret_from(invoke("keygen").stdout) not in (None, key)


def test_every_help_shows_examples_and_does_not_import_torch():
    script = """
        import sys
        from averaging.cli import main
        for name in ["", *main.commands]:
            main([*name.split(), "--help"], standalone_mode=False)
        print("torch" in sys.modules)
    """
    out = output_of(start_script(script))
    assert out.count("Examples:") == 1 + len(main.commands) and out.endswith("False\n")


def test_commands_that_need_no_model_never_import_torch(swarm, tmp_path):
    key, join = tmp_path / "organiser.key", ["--join", *swarm.initial_peers]
    run = ["--key-file", key, "--run", "light", *join]

    def imports_of(*words):
        command = [sys.executable, "-X", "importtime", COMMAND, *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr[-500:]
        return set(re.findall(r"\| +(\w+)\S*$", done.stderr, re.MULTILINE))

    found = imports_of("keygen", "--organiser", "-o", key)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1)
    with attach(optimizer, run="light", strategy=SyncGradients(), node=swarm.add_node(), access_key=key):
        optimizer.step()
        for words in (["invite", *run, "--name", "Ada"], ["control", *run, "--lr-scale", "2"], ["status", *run]):
            found |= imports_of(*words)
    assert {"click", "hivemind"} <= found and "torch" not in found
