"""The shell blocks of the README and the quick start, with a wheel that is installed away from the checkout."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import urllib.request
from pathlib import Path

import pytest

from tests.helpers import eventually, output_of
from tests.test_docs import ROOT, first_example

pytestmark = pytest.mark.timeout(400)


def commands(page):
    return "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)).splitlines()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def shell(tmp_path):
    """Starts a line in an empty folder. Its environment borrows our dependencies, but not our peermean."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PEERMEAN_")}
    environment |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "false", "OMP_NUM_THREADS": "1"}
    (activate,) = [line for line in commands("README.md") if line.startswith(". ")]
    started = []

    def start(line):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        script = f'{activate}\npip() {{ python -m pip "$@"; }}\n{line}'
        started.append(
            subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=environment, process_group=0, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def test_a_newcomer_installs_it_and_follows_both_pages(shell, tmp_path):
    *scripts, install, _, launch, status = commands("README.md")
    assert all(os.access(ROOT / line.split()[0], os.X_OK) for line in scripts)  # they are the demo's test, and this one
    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "tests", "build", "*.egg-info", "__pycache__"))
    output_of(shell(f"cd clone\n{install}"))
    shutil.rmtree(clone)
    where = output_of(shell("python -c 'import averaging; print(averaging.__file__)'"))
    assert Path(where.strip()).is_relative_to(tmp_path.resolve())

    (tmp_path / "train.py").write_text(first_example("README.md"))
    (printed,) = {line[4:] for line in output_of(shell(launch)).splitlines()}
    assert printed.startswith("2 peers") and float(printed.split()[-1]) < 0.01

    *_, node, doctor, trainer = commands("docs/quickstart.md")  # tests/open_swarms has its start, on two hosts
    doctor, trainer = (line.removeprefix("PEERMEAN_ACCESS_KEY=KEY ") for line in (doctor, trainer))
    port = free_port()
    node = shell(node.replace("0.0.0.0", "127.0.0.1").replace("31337", "0").replace("8080", port))
    address = node.stdout.readline().strip()
    checking, first = (shell(line.replace("ADDRESS", address)) for line in (doctor, trainer))

    def page(route):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/{route}"
        ) as got:
            return got.read().decode()

    assert "bootstrap" in output_of(checking)
    eventually(lambda: "example" in json.dumps(json.loads(page("status.json"))["runs"]))
    assert "<html" in page("") and "example" in output_of(shell(status.replace("ADDRESS", address)))
    second = shell(trainer.replace("ADDRESS", address))
    assert output_of(first) == output_of(second) and (tmp_path / "node.id").exists()
