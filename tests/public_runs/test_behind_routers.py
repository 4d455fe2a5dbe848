"""The organiser's page and the volunteer's, exactly as printed, on hosts behind real routers."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import pytest
import torch

from scripts.benchmarks import internet as network
from tests.helpers import COMMAND, PATIENCE, all_same, copies_in, eventually
from tests.test_docs import ROOT, first_example

pytestmark = [
    pytest.mark.skipif(not network.is_possible(), reason="needs root, iproute2 and nftables"),
    pytest.mark.timeout(400),
]


def lines_on(page):
    return "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)).splitlines()


class Machine:
    """A host with a folder of its own, and a shell to type in."""

    def __init__(self, internet, host, folder):
        self.folder, self._internet, self._host = folder, internet, host
        folder.mkdir()
        (folder / "train.py").write_text(first_example("docs/public-swarm.md"))
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PEERMEAN")}
        self._environment |= {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}", "XDG_STATE_HOME": str(folder / "state")}

    def start(self, line):
        command, pipe = self._host.command("sh", "-c", f"exec {line}"), subprocess.PIPE
        process = subprocess.Popen(command, cwd=self.folder, env=self._environment, stdout=pipe, stderr=pipe, text=True)
        self._internet.callback(process.communicate), self._internet.callback(process.terminate)
        return process

    def type(self, line):
        return finish(self.start(line))

    def model(self):
        return torch.load(self.folder / "model.pt").values()


def finish(process):
    out, err = process.communicate(timeout=2 * PATIENCE)
    assert process.returncode == 0, err
    return out + err


@pytest.fixture
def machine(tmp_path):
    with network.Internet() as internet:
        yield internet, lambda name, host: Machine(internet, host, tmp_path / name)


def test_three_volunteers_and_the_keeper_end_on_the_same_bits(machine):
    internet, make = machine
    keygen, node, invite, scale, pause, resume, stop, revoke = lines_on("docs/public-swarm.md")
    doctor, launch, status = lines_on("docs/volunteering.md")
    server = make("server", internet.server())
    homes = [make(f"home{number}", internet.home()) for number in range(3)]
    server.type(keygen)
    address = server.start(node).stdout.readline().strip()

    def organise(line):
        return server.type(line.replace("ADDRESS", address))

    def shown():
        (run,) = json.loads(homes[0].start(f"{status} --json").communicate()[0] or '{"runs": [{}]}')["runs"]
        return run

    for home in homes:
        assert "cannot be reached" not in organise(invite)
        shutil.move(server.folder / "ada.invite", home.folder / "my.invite")
    assert "This machine can take part" in homes[0].type(doctor)
    volunteers = [home.start(launch) for home in homes]

    def members():
        return [each["members"] for each in shown().get("rounds", [])][:10]

    eventually(lambda: members() == [3] * 10, 3 * PATIENCE)
    organise(scale), organise(pause)
    paused = eventually(lambda: (run := shown())["state"] == "paused" and run)
    assert {each["members"] for each in paused["rounds"]} == {3} and paused["lr_scale"] == 0.5
    assert homes[1].type(status).count("paused") == 4, "the run, and each of the three"
    organise(resume), organise(stop)

    # A peer that joined while a round was owed took one step more before it.
    last = max(int(re.search(r"stopped the run at step (\d+)", finish(each))[1]) for each in volunteers)
    kept = max(copies_in(server.folder / "backups"), key=lambda copy: copy.position.samples)
    assert kept.position.steps == last >= paused["step"]
    assert all_same([kept.load()[1], *(home.model() for home in homes)])
    torch.testing.assert_close(kept.load()[1][0], torch.ones(1, 8), atol=0.1, rtol=0)
    assert "Revoked the invitation of Ada" in organise(revoke)


def test_on_a_cloud_server_the_address_is_flagged_and_the_organiser_s_own_trainer_takes_part(machine):
    internet, make = machine
    keygen, node, invite, *_, stop, _ = lines_on("docs/public-swarm.md")
    host, public = internet.cloud()
    server, home = make("server", host), make("home", internet.home())
    server.type(keygen)
    running = server.start(node)
    private = running.stdout.readline().strip()
    eventually(lambda: "192.168.1.2 cannot be reached from outside" in running.stderr.readline())
    assert "--announce" in server.type(invite.replace("ADDRESS", private).replace("ada.invite", "useless.invite"))

    server.type(invite.replace("ADDRESS", private.replace(host.address, public)))
    shutil.move(server.folder / "ada.invite", home.folder / "my.invite")
    own = f"--key-file organiser.key --join {private}"
    trainers = [server.start(f"peermean launch {own} train.py"), home.start(lines_on("docs/volunteering.md")[1])]

    def members():
        (run,) = json.loads(server.start(f"peermean status {own} --run my-run --json").communicate()[0])["runs"]
        return [each["members"] for each in run["rounds"]][:10]

    eventually(lambda: members() == [2] * 10, 3 * PATIENCE)
    server.type(stop.replace("ADDRESS", private))
    assert all("stopped the run" in finish(each) for each in trainers)
    assert all_same([server.model(), home.model()])


@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_a_soak_with_every_option_at_its_default(machine):
    internet, make = machine
    keygen, node, invite, scale, *_, stop, _ = lines_on("docs/public-swarm.md")
    _, launch, status = lines_on("docs/volunteering.md")
    server, hosts = make("server", internet.server()), [internet.home() for _ in range(3)]
    homes = [make(f"home{number}", host) for number, host in enumerate(hosts)]
    server.type(keygen)
    running = server.start(node)
    address = running.stdout.readline().strip()
    for number, home in enumerate(homes):
        server.type(invite.replace("ADDRESS", address).replace("Ada", f"v{number}"))
        shutil.move(server.folder / "ada.invite", home.folder / "my.invite")
        script = home.folder / "train.py"  # a step of a real model takes time
        script.write_text(
            "import time\n" + re.sub(r"( +)optimizer.step\(\)", r"\g<0>; time.sleep(0.2)", script.read_text())
        )
    volunteers = [home.start(launch) for home in homes]

    def shown():
        (run,) = json.loads(homes[2].start(f"{status} --json").communicate()[0] or '{"runs": [{}]}')["runs"]
        return run

    def credit_once_all_are_back(before):
        def credit():
            run = shown()
            now = {each["name"]: each["samples"] for each in run.get("contributors", [])}
            is_whole = [each["members"] for each in run.get("rounds", [])][:2] == [3, 3]
            return is_whole and len(now) == 3 and all(now[name] > before[name] for name in before) and now

        return eventually(credit, 3 * PATIENCE)

    credit = credit_once_all_are_back({})
    running.kill(), time.sleep(60)
    running = server.start(node)
    earlier, credit = credit, credit_once_all_are_back(credit)
    running.send_signal(signal.SIGSTOP), time.sleep(60), running.send_signal(signal.SIGCONT)
    credit = credit_once_all_are_back(credit)
    assert all(credit[name] - earlier[name] > 32 * 400 for name in credit), "most steps of both outages"
    for host in hosts[:2]:
        network.firewall(host, "table inet cut { chain in { type filter hook input priority 0; iifname eth0 drop; }; }")
    time.sleep(40)
    for host in hosts[:2]:
        network.firewall(host, "delete table inet cut")
    credit_once_all_are_back(credit)
    first = min(copy.position.steps for copy in copies_in(server.folder / "backups"))
    rollback = scale.replace("ADDRESS", address).replace("--lr-scale 0.5", f"--rollback {first}")
    assert f"back at step {first}," in server.type(rollback)
    running.kill(), running.wait(), server.start(node)
    eventually(lambda: 0 < max((each["samples"] for each in shown().get("contributors", [])), default=0) < 32 * 400)
    credit_once_all_are_back({})
    server.type(stop.replace("ADDRESS", address))
    assert all("stopped the run" in finish(each) for each in volunteers)
    kept = max(copies_in(server.folder / "backups"), key=lambda copy: copy.position.rank)
    assert all_same([kept.load()[1], *(home.model() for home in homes)]) and kept.position.generation == 1
