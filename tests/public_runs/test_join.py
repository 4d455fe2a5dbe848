"""`peermean join` with real processes. Most scripts here only pretend to train, because torch is slow to import."""

import os
import pty
import re
import select
import subprocess
import textwrap
import zipfile
from unittest import mock

import psutil
import pytest

from averaging.cli.common import Stop
from averaging.roles.helper import Helper
from averaging.volunteering.hours import Hours
from peers.admission.invitations import Organiser
from tests.averaging.cli.tools import invoke
from tests.helpers import COMMAND, PATIENCE, eventually

PRETENDS = """
import os, sys, time
open(os.environ["PEERMEAN_LINE_FILE"], "w").close()
print("pid", os.getpid(), sys.argv[1:])
"""
TRAINS = """
import time, torch, averaging
model = torch.nn.Linear(%d, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
averager = averaging.attach(optimizer, run="run", strategy=averaging.DiLoCo(5))
print("from step", averager.steps)
for step in averager.range(10**6):
    model(torch.ones(model.in_features)).square().backward(), optimizer.step(), optimizer.zero_grad(), time.sleep(0.02)
"""


class Terminal:
    def __init__(self, arguments):
        self._screen, own = pty.openpty()
        command, environment = [COMMAND, *map(str, arguments)], {**os.environ, "COLUMNS": "200"}
        self.process = subprocess.Popen(command, stdin=own, stdout=own, stderr=own, env=environment)
        self.text = ""
        os.close(own)

    def type(self, text):
        os.write(self._screen, text.encode())

    def shows(self, pattern):
        def read():
            if not (found := re.search(pattern, self.text)) and select.select([self._screen], [], [], 0.1)[0]:
                self.text += os.read(self._screen, 1 << 16).decode(errors="replace")
            return found

        try:
            found = eventually(read, 2 * PATIENCE)
        except (OSError, AssertionError):
            pytest.fail(f"It did not show {pattern}: {self.text}")
        self.text = self.text[found.end() :]
        return found

    def close(self):
        self.process.terminate(), self.process.wait(PATIENCE), os.close(self._screen)


class Organising:
    def __init__(self, node, folder):
        self.folder, self.key, self.terminals = folder, folder / "organiser.key", []
        self.key.write_text(Organiser.generate())
        self.recipe, self._node = folder / "recipe", node
        self.recipe.mkdir()
        self.serve()

    def serve(self):
        self.server = Helper(self._node, "run", self.key, keep_dir=self.folder / "kept")

    def command(self, name, *arguments):
        address = self._node.get_visible_maddrs()[0]
        result = invoke(name, "--key-file", self.key, "--run", "run", "--join", address, *arguments)
        assert result.exit_code == 0, result.stderr
        return " ".join(result.stdout.split())

    def publish(self, script):
        (self.recipe / "train.py").write_text(script)
        self.command("publish", self.recipe)

    def join(self, *arguments):
        self.terminals.append(Terminal(["join", "--dir", self.folder / "home", *arguments]))
        return self.terminals[-1]


@pytest.fixture
def run(swarm, tmp_path):
    made = Organising(swarm.bootstrap, tmp_path)
    yield made
    for each in made.terminals:
        each.close()
    made.server.shutdown()


def wheel(folder):
    with zipfile.ZipFile(folder / "extra-1-py3-none-any.whl", "w") as file:
        file.writestr("extra_for_the_recipe.py", "VALUE = 42")
        file.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
        file.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        file.writestr("extra-1.dist-info/RECORD", "")
    return "./extra-1-py3-none-any.whl"


def test_it_asks_once_installs_the_requirements_apart_and_keeps_its_seat(run):
    (run.recipe / "requirements.txt").write_text(f"--no-index\nclick\n{wheel(run.recipe)}\n")
    run.publish(PRETENDS + "import extra_for_the_recipe as extra; print(extra.VALUE, extra.__file__)")
    link = run.command("invite", "--seats", 1)
    declining = run.join(link, "--name", "Eve")
    declining.shows(r"(?s)Signed by: .*python train.py.*click.*want to train"), declining.type("n\n")
    declining.shows("no seat was taken")
    assert declining.process.wait(PATIENCE) == 1 and "pid" not in declining.text

    first = run.join(*textwrap.wrap(link, 200), "--name", "Ada", "--", "--batch", "8")
    first.shows("want to train"), first.type("y\n"), first.shows("takes part as Ada")
    first.shows(rf"(?s)\['--batch', '8'\].*42 {run.folder}/home/.*The run has ended")
    assert first.process.wait(PATIENCE) == 0
    with pytest.raises(ImportError):
        import extra_for_the_recipe  # noqa: F401
    (run.folder / "saved.txt").write_text(link, "utf-16")
    again = run.join(run.folder / "saved.txt", "--name", "Bob")
    assert "Installing" not in again.shows(r"(?s)takes part as Ada, and not as Bob.*The run has ended")[0]


def join_here(run, on_sleep, *options):
    """In this process, so that the test can act in each of its pauses."""
    with mock.patch.object(Stop, "sleep", lambda _, seconds: on_sleep(seconds)):
        return invoke("join", run.command("invite", "--name", "Ada"), "--yes", "--dir", run.folder / "home", *options)


def test_it_pauses_ever_longer_waits_for_its_server_and_gives_up_on_a_fault_that_repeats(run):
    run.publish("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')")
    pauses = []
    result = join_here(
        run, lambda seconds: (pauses.append(seconds), {2: run.server.shutdown, 4: run.serve}.get(seconds, bool)())
    )
    assert pauses == [1, 2, 4, 8, 16] and result.stderr.count("cannot be reached") == 1 and result.exit_code == 1
    assert re.search(r"gives up after 5 faults.*CUDA out of memory.*too little memory", result.stderr)
    assert "CUDA out of memory" in run.command("status")


def test_outside_its_hours_the_script_leaves_cleanly_and_it_comes_back_within_them(run):
    mark, rests = run.folder / "pid", []
    run.publish(
        f"{PRETENDS}import signal; signal.signal(signal.SIGINT, signal.default_int_handler)  # pytest may ignore it\n"
        f"if not os.path.exists({str(mark)!r}):\n"
        f"    try: open({str(mark)!r}, 'w').write(str(os.getpid())); time.sleep(999)\n"
        "    except KeyboardInterrupt: print('leaving cleanly')"
    )

    def include(hours, moment):
        assert hours == Hours.parse("22-7")
        return len(rests) >= 3 or not (mark.exists() and mark.read_text())

    with mock.patch.object(Hours, "include", include):
        result = join_here(
            run, lambda _: rests.append(psutil.pid_exists(int(mark.read_text()))), "--hours", "22:00-07:00"
        )
    assert rests == [False] * 3 and result.exit_code == 0 and result.stderr.count("rests until 22:00") == 1
    assert re.findall(r"pid|leaving cleanly", result.stdout) == ["pid", "leaving cleanly", "pid"]


@pytest.mark.timeout(300)
def test_a_model_that_does_not_fit_is_backed_out_and_a_revoked_machine_stops_at_once(run):
    run.publish(TRAINS % 4)
    link = run.command("invite", "--seats", 5)
    volunteer = run.join(link, "--yes", "--name", "Ada")
    volunteer.shows(r"\r\x1b\[Ktraining, step [\d,]+, 1 peer, share 100.0%, Mbit/s \S+ up")
    run.publish(TRAINS % 5)
    step = volunteer.shows(r"moves to recipe 2 at step (\d+)")[1]
    volunteer.shows(r"(?s)cannot be loaded.*Starting recipe 3, which is recipe 1 again")
    assert volunteer.shows(r"from step (\d+)")[1] == step
    assert re.search(r"Recipe 2 failed.*On recipe 3: Ada.*cannot be loaded", run.command("status"), re.DOTALL)
    volunteer.shows(r"training, step [\d,]+, 1 peer")
    run.publish(PRETENDS)
    volunteer.shows(r"(?s)ended without taking a step.*Starting recipe 5, which is recipe 1 again.*from step")
    run.command("revoke", "Ada")
    assert "Trying again" not in volunteer.shows(r"(?s).*cannot take part: the organiser has revoked")[0]
    assert volunteer.process.wait(PATIENCE) == 1
    run.join(link, "--yes", "--name", "Eve").shows("revoked the invitation of Ada")
