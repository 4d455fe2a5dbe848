import json
import signal
import textwrap

import psutil
import pytest

from tests.averaging.cli.tools import invoke, start
from tests.helpers import eventually, is_gone


@pytest.fixture
def script(tmp_path):
    def write(source):
        (path := tmp_path / "my train.py").write_text(
            "import json, os, subprocess, sys, time\n" + textwrap.dedent(source)
        )
        return path

    return write


def test_each_process_gets_the_address_its_rank_a_gpu_and_its_own_arguments(script, shared_swarm):
    path = script("""
        names = "PEERMEAN_INITIAL_PEERS", "PEERMEAN_RANK", "PEERMEAN_LOCAL_PEERS", "CUDA_VISIBLE_DEVICES"
        print(json.dumps([*map(os.environ.get, names), *sys.argv[1:]]))
        print("\\x1b[2Jwarning", file=sys.stderr)
    """)
    (address,) = shared_swarm.initial_peers
    result = invoke(
        "launch", "--peers", 3, "--join", f" '{address}',\n", path, "--peers", "a b", CUDA_VISIBLE_DEVICES="4,7"
    )
    assert result.exit_code == 0 and "[2] \\x1b[2Jwarning" in result.stderr
    lines = [
        f"[{rank}] " + json.dumps([address, str(rank), "3", gpu, "--peers", "a b"]) for rank, gpu in enumerate("474")
    ]
    assert sorted(result.stdout.splitlines()) == lines


@pytest.mark.parametrize(("restarts", "status"), [(2, 0), (1, 5)])
def test_a_crashed_trainer_is_restarted_only_so_often(script, restarts, status):
    path = script('sys.exit(5 * (os.environ["PEERMEAN_RANK"] == "1" and int(os.environ["PEERMEAN_RESTARTS"]) < 2))')
    result = invoke("launch", "--peers", 2, "--restarts", restarts, path)
    assert result.exit_code == status and result.stderr.count("Peer 1 exited with status 5") == 2


def test_a_failure_stops_the_others_unless_they_are_to_keep_going(script):
    path = script("""
        if os.environ["PEERMEAN_RANK"] == "0":
            sys.exit(3)
        time.sleep(float(sys.argv[1]))
        print("finished")
    """)
    stopped, kept = invoke("launch", "--peers", 2, path, 3600), invoke("launch", "--peers", 2, "--keep-going", path, 1)
    assert (stopped.exit_code, stopped.stdout, kept.exit_code, kept.stdout) == (3, "", 3, "[1] finished\n")


def test_ctrl_c_stops_every_trainer_and_what_they_started(script):
    path = script("""
        subprocess.Popen(["sh", "-c", "trap '' INT; sleep 3600"])
        try:
            print("up")
            time.sleep(3600)
        except KeyboardInterrupt:
            print("saved")
    """)
    launcher = start("launch", "--peers", 2, path)
    try:
        assert sorted(launcher.stdout.readline() for _ in range(2)) == ["[0] up\n", "[1] up\n"]
        family = psutil.Process(launcher.pid).children(recursive=True)
    finally:
        launcher.send_signal(signal.SIGINT)
    out, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 130 and out.count("saved") == 2 and "Traceback" not in err
    eventually(lambda: all(map(is_gone, family)))


def test_a_killed_launcher_takes_its_trainers_and_what_they_started_with_it(script):
    path = script("""
        subprocess.Popen(["sleep", "3600"])
        print("up")
        time.sleep(3600)
    """)
    with start("launch", "--peers", 2, path) as launcher:
        try:
            assert sorted(launcher.stdout.readline() for _ in range(2)) == ["[0] up\n", "[1] up\n"]
            family = psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    assert len(family) >= 4
    eventually(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize(("visible", "seen"), [("-1", "-1"), ("", ""), ("3,-1,4", "3")])
def test_only_what_cuda_takes_for_a_gpu_is_dealt_out(script, shared_swarm, visible, seen):
    path = script("""
        print(repr(os.environ["CUDA_VISIBLE_DEVICES"]))
    """)
    many = "--peers" if seen == "3" else "--ranks"
    result = invoke("launch", many, 2, "--join", shared_swarm.initial_peers[0], path, CUDA_VISIBLE_DEVICES=visible)
    assert [line.split()[1] for line in result.stdout.splitlines()] == [repr(seen)] * 2


def test_the_ranks_of_a_peer_share_its_gpus_and_restart_together(script, shared_swarm):
    path = script("""
        names = "PEERMEAN_RESTARTS", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "MASTER_PORT"
        print(*map(os.environ.get, names))
        if (os.environ["PEERMEAN_RANK"], os.environ["PEERMEAN_RESTARTS"]) == ("1", "0"):
            sys.exit(3) if os.environ["RANK"] == "1" else time.sleep(600)
    """)
    options = "--peers", 2, "--ranks", 2, "--restarts", 1, "--join", shared_swarm.initial_peers[0]
    result = invoke("launch", *options, path, CUDA_VISIBLE_DEVICES="0,1,2,3")
    lines = sorted(line.rpartition(" ") for line in result.stdout.splitlines())
    assert [line[0] for line in lines] == [
        *("[0.0] 0 0 2 0,1", "[0.1] 0 1 2 0,1"),
        *("[1.0] 0 0 2 2,3", "[1.0] 1 0 2 2,3", "[1.1] 0 1 2 2,3", "[1.1] 1 1 2 2,3"),
    ]
    assert lines[0][2] == lines[1][2] and result.exit_code == 0 and "Peer 1 exited with status 3" in result.stderr
