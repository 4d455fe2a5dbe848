"""The organiser's page and the volunteer's, exactly as printed, on hosts behind real routers."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from scripts.benchmarks import internet as network
from tests.helpers import COMMAND, PATIENCE, all_same, copies_in, eventually
from tests.test_docs import EVALUATOR, ROOT, first_example

pytestmark = [
    pytest.mark.skipif(not network.is_possible(), reason="needs root, iproute2 and nftables"),
    pytest.mark.timeout(400),
]


def lines_on(page):
    return "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)).splitlines()


def printed(words):
    """Return the organiser's command that has these words."""
    (line,) = {each for each in lines_on("docs/public-swarm.md") if words in each}
    return line


LAUNCH, STATUS = "peermean launch --key-file my.invite train.py", "peermean status --key-file my.invite"
STREAMS = ("stdin", "stdout", "stderr")
FETCH = """
import http.client
(connection := http.client.HTTPConnection("127.0.0.1:8080")).request("GET", "/status.json")
print(connection.getresponse().read().decode())
"""
SCRIPT = first_example("docs/public-swarm.md")


class Machine:
    """A host with a folder of its own, and a shell to type in."""

    def __init__(self, internet, host, folder):
        self.folder, self._internet, self._host = folder, internet, host
        folder.mkdir()
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("PEERMEAN")}
        self._environment |= {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}", "XDG_STATE_HOME": str(folder / "state")}
        self._environment |= {"XDG_DATA_HOME": str(folder / "data"), "OMP_NUM_THREADS": "1"}

    def start(self, line):
        command, pipes = self._host.command("sh", "-c", f"exec {line}"), dict.fromkeys(STREAMS, subprocess.PIPE)
        process = subprocess.Popen(command, cwd=self.folder, env=self._environment, text=True, **pipes)
        self._internet.callback(process.wait), self._internet.callback(process.terminate)
        return process

    def type(self, line):
        return finish(self.start(line))

    def model(self):
        (path,) = self.folder.rglob("model.pt")
        return torch.load(path).values()


def finish(process):
    out, err = process.communicate(timeout=2 * PATIENCE)
    assert process.returncode == 0, err
    return out + err


@pytest.fixture
def machine(tmp_path):
    with network.Internet() as internet:
        yield internet, lambda name, host: Machine(internet, host, tmp_path / name)


def test_from_nothing_to_a_link_an_upgrade_an_evaluator_and_a_rollback(machine):
    internet, make = machine
    (join,) = lines_on("docs/volunteering.md")
    server = make("server", internet.server())
    homes = {name: make(name, internet.home()) for name in ("Ada", "Bob")}
    (script := server.folder / "recipe" / "train.py").parent.mkdir()
    script.write_text(SCRIPT)
    shutil.copy(EVALUATOR, server.folder)
    server.type(printed("keygen"))
    address = server.start(printed("peermean node")).stdout.readline().strip()

    def organise(words):
        return server.type(printed(words).replace("ADDRESS", address))

    def story(condition=bool):
        def look():
            time.sleep(0.5)
            told = json.loads(server.type(f"{sys.executable} -S -c '{FETCH}'"))["runs"]
            return told and condition(told[0]["status"]) and told[0]

        return eventually(look, 3 * PATIENCE)

    def both_train(recipe):
        def is_so(run):
            recipes = {peer["name"]: peer["recipe"] for peer in run["peers"] if peer["rounds"]}
            return recipes == {"Ada": recipe, "Bob": recipe, "server": None} and len(run["members"]) == 2

        return story(is_so)["status"]

    assert "Published recipe 1" in organise("publish")
    link, fingerprint = re.search(r"(pmj1_\w+).*fingerprint, ([\w-]+)", organise("--seats"), re.DOTALL).groups()
    volunteers = [home.start(join.replace("LINK", link).replace("Ada", name)) for name, home in homes.items()]
    for each in volunteers:
        each.stdin.write("y\n"), each.stdin.flush()
    evaluator = server.start(printed("evaluate.py").replace("ADDRESS", address))
    before = both_train(1)

    script.write_text(SCRIPT.replace("every=10)", 'every=25), compression="int8"').replace("lr=0.05", "lr=0.01"))
    assert "Published recipe 2" in organise("publish")
    after = both_train(2)
    assert after["lineage"] == before["lineage"] and after["step"] > before["step"]
    assert re.search(r"On recipe 2: \w+, \w+.*has given 2 of 200", organise("peermean status"), re.DOTALL)

    organise("--lr-scale"), organise("--pause")
    assert story(lambda run: run["state"] == "paused")["status"]["lr_scale"] == 0.5
    organise("--resume")
    back = int(re.search(r"back at step (\d+)", organise("--rollback"))[1])
    story(lambda run: run["rollback"] and run["step"] > back + 50 and len(run["members"]) == 2)
    organise("--stop")

    outputs = list(map(finish, volunteers))
    assert all(fingerprint in each and "python train.py" in each and "Thank you" in each for each in outputs)
    last = max(int(re.search(r"stopped the run at step (\d+)", each)[1]) for each in outputs)
    kept = max(copies_in(server.folder / "backups"), key=lambda copy: copy.position.rank)
    assert (kept.position.steps, kept.position.generation) == (last, 1)
    assert all_same([kept.load()[1], *(home.model() for home in homes.values())])
    weight, bias = kept.load()[1]
    torch.testing.assert_close(weight, torch.ones(1, 8), atol=0.1, rtol=0)

    inputs = torch.randn(4096, 8, generator=torch.Generator().manual_seed(1234))
    true_loss = (torch.nn.functional.linear(inputs, weight, bias) - inputs.sum(1, keepdim=True)).square().mean()
    step, loss = re.findall(r"step (\d+): held-out loss (\S+)", finish(evaluator))[-1]
    assert (int(step), float(loss)) == (last, pytest.approx(true_loss.item(), rel=1e-4))
    told = story(lambda run: run["state"] == "stopped" and run["measured"] and run["measured"][-1]["step"] == last)
    events = " ".join(each["text"] for each in told["events"])
    assert "the run was upgraded" in events and f"back to step {back:,}" in events and "was lost" not in events
    assert len(told["measured"]["held_out_loss"]["points"]) > 1
    assert "Revoked the invitation of Ada" in organise("revoke")


def test_on_a_cloud_server_the_address_is_flagged_and_the_organiser_s_own_trainer_takes_part(machine):
    internet, make = machine
    keygen, node, invite, stop = map(printed, ["keygen", "peermean node", "ada.invite", "--stop"])
    host, public = internet.cloud()
    server, home = make("server", host), make("home", internet.home())
    for each in (server, home):
        (each.folder / "train.py").write_text(SCRIPT)
    server.type(keygen)
    running = server.start(node)
    private = running.stdout.readline().strip()
    eventually(lambda: "192.168.1.2 cannot be reached from outside" in running.stderr.readline())
    assert "--announce" in server.type(invite.replace("ADDRESS", private).replace("ada.invite", "useless.invite"))

    server.type(invite.replace("ADDRESS", private.replace(host.address, public)))
    shutil.move(server.folder / "ada.invite", home.folder / "my.invite")
    own = f"--key-file organiser.key --join {private}"
    trainers = [server.start(f"peermean launch {own} train.py"), home.start(LAUNCH)]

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
    keygen, node, invite, scale, stop = map(printed, ["keygen", "peermean node", "ada.invite", "--lr-scale", "--stop"])
    launch, status = LAUNCH, STATUS
    server, hosts = make("server", internet.server()), [internet.home() for _ in range(3)]
    homes = [make(f"home{number}", host) for number, host in enumerate(hosts)]
    server.type(keygen)
    running = server.start(node)
    address = running.stdout.readline().strip()
    for number, home in enumerate(homes):
        server.type(invite.replace("ADDRESS", address).replace("Ada", f"v{number}"))
        shutil.move(server.folder / "ada.invite", home.folder / "my.invite")
        script = home.folder / "train.py"  # a step of a real model takes time
        script.write_text("import time\n" + re.sub(r"( +)optimizer.step\(\)", r"\g<0>; time.sleep(0.2)", SCRIPT))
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
