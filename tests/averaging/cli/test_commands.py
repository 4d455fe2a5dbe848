import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from peers import Node
from tests.helpers import is_gone, output_of, start_script

COMMAND = Path(sys.executable).with_name("peermean")


def start(*arguments):
    return subprocess.Popen([COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.timeout(400)
def test_four_peers_learn_together_what_none_learns_alone():
    peers = json.loads(output_of(start("demo", "--peers", 4, "--json"), 390))["peers"]
    assert len(peers) == 4 and len({peer["digest"] for peer in peers}) == 1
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
    [(["node", "--join", "/ip4/127.0.0.1/tcp/1"], "no peer id"), (["demo", "--peers", "1"], "--peers")],
)
def test_a_mistake_gives_a_message_and_no_traceback(arguments, words):
    process = start(*arguments)
    _, err = process.communicate(timeout=120)
    assert process.returncode and words in err and "Traceback" not in err


def test_help_does_not_import_torch():
    script = """
        import sys, averaging.cli
        averaging.cli.main(["--help"], standalone_mode=False)
        print("torch" in sys.modules)
    """
    out = output_of(start_script(script))
    assert "demo" in out and out.endswith("False\n")
