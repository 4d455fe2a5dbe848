"""The commands of the organiser's page and of the volunteer's, as they are printed there."""

import json
import os
import pty
import re
import select
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.averaging.cli.test_dashboard import fetch
from tests.averaging.cli.tools import invoke, start
from tests.helpers import COMMAND, PATIENCE, eventually
from tests.test_docs import ROOT, first_example

ON_LOOPBACK = {"0.0.0.0": "127.0.0.1", "31337": "0", "31338": "0", "8080": "0"}


def commands_on(page):
    lines = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)).splitlines()
    return [[ON_LOOPBACK.get(word, word) for word in shlex.split(line)[1:]] for line in lines]


class Terminal:
    def __init__(self, arguments):
        self._screen, own = pty.openpty()
        self.process = subprocess.Popen(
            [COMMAND, *arguments], stdout=own, stderr=own, env={**os.environ, "COLUMNS": "200"}
        )
        self.text = ""
        os.close(own)

    def shows(self, pattern):
        def read():
            if select.select([self._screen], [], [], 0.1)[0]:
                self.text += os.read(self._screen, 1 << 16).decode()
            return re.search(pattern, self.text)

        try:
            found = eventually(read, 2 * PATIENCE)
        except OSError:
            pytest.fail(f"It ended without showing {pattern}: {self.text}")
        self.text = self.text[found.end() :]
        return found


@pytest.mark.timeout(300)
def test_from_nothing_to_a_steered_run_with_a_keeper_an_invitation_and_a_dashboard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PEERMEAN_INITIAL_PEERS", raising=False)
    keygen, node, invite, scale, pause, resume, stop, revoke = commands_on("docs/public-swarm.md")
    doctor, launch, status = commands_on("docs/volunteering.md")
    script = first_example("docs/public-swarm.md")
    Path("train.py").write_text("import time\n" + script.replace("inputs =", "time.sleep(0.02); inputs ="))
    assert invoke(*keygen).exit_code == 0
    server, volunteer = start(*node), None
    try:
        address = server.stdout.readline().strip()
        url = eventually(lambda: re.search(r"http://\S+", server.stderr.readline()))[0]

        def run(command):
            result = invoke(*(address if word == "ADDRESS" else word for word in command))
            assert result.exit_code == 0, result.output
            return result.stdout

        def shown():
            return next((each["status"] for each in json.loads(fetch(f"{url}status.json"))["runs"]), {})

        run(invite), os.rename("ada.invite", "my.invite")
        assert "the run accepts this key" in run(doctor)
        volunteer = Terminal(launch)
        volunteer.shows(r"\r\x1b\[Ktraining, step [\d,]+, loss \S+, 1 peer, share 100.0%, Mbit/s \S+ up")
        eventually(lambda: shown().get("contributors"))
        run(scale), run(pause)
        step = int(volunteer.shows(r"paused the run at step (\d+)")[1])
        assert re.search(rf"paused, at 0.5 times.*Samples: Ada {32 * step:,}", run(status), re.DOTALL)
        run(resume), volunteer.shows(r"training, step"), run(stop)
        last = int(volunteer.shows(r"stopped the run at step (\d+)")[1])
        assert volunteer.process.wait(PATIENCE) == 0 and list(Path("backups").glob(f"*step-{last:09d}-*.state"))
        eventually(lambda: (shown()["state"], shown()["step"]) == ("stopped", last))
        assert shown()["contributors"] == [{"name": "Ada", "samples": 32 * last}]
        run(revoke)
        assert "revoked the invitation of Ada" in invoke(*doctor).stdout
    finally:
        for process in filter(None, [volunteer and volunteer.process, server]):
            process.terminate(), process.wait(PATIENCE)
