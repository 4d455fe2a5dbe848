import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select

from averaging.testing import LocalSwarm
from averaging.watching.dashboard import Dashboard
from averaging.watching.records import Round, RunStatus
from peers import addresses
from peers.admission.invitations import Organiser
from tests.averaging.cli.test_watching import Training
from tests.averaging.cli.tools import start
from tests.helpers import eventually, together
from tests.public_runs.test_oversight import crowd_of

NAME = '<img src=x onerror="document.title=1">"\\'
FITS = """
    const total = document.querySelector("#contributors td:last-child").getBoundingClientRect();
    return total.right <= 360 && total.bottom <= 700 && document.documentElement.scrollWidth <= 360;
"""
WHOLE_WORDS = """
    const range = new Range();
    const lines = (cell) => (range.selectNodeContents(cell), range.getClientRects());
    return [...document.querySelectorAll("#peers td:nth-child(2)")].every((cell) => lines(cell).length <= 2)
        && document.documentElement.scrollWidth <= 360;
"""
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)


@contextlib.contextmanager
def dashboard(*arguments):
    node = start("node", "--dashboard", 0, *arguments)
    try:
        node.address = node.stdout.readline().strip()
        node.url = eventually(lambda: re.search(r"http://\S+", node.stderr.readline()))[0]
        yield node
    finally:
        node.terminate()
        node.communicate(timeout=60)


class Browser(webdriver.Chrome):
    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility() || e.label)"
        return self.execute_script(f"{script}.map(e => e.textContent)", selector)

    def shows(self, selector, text):
        return eventually(lambda: any(text in each for each in self.texts(selector)))

    def plotted(self):
        return self.execute_script("return document.getElementById('loss-chart').plot?.data")


@pytest.fixture
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in [
        *QUIET.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(flag)
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": 360, "height": 700}})
    with Browser(options, webdriver.ChromeService(shutil.which("chromedriver"))) as phone:
        yield phone


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(urllib.request.Request(url, headers=headers), timeout=30).read().decode()


def story_on(node):
    return next(
        (each for each in json.loads(fetch(f"{node.url}status.json"))["runs"] if each["status"]["name"] == NAME), {}
    )


def wait_to_be_watched(node, count):
    eventually(lambda: len(story_on(node).get("status", {}).get("peers", ())) == count)


def test_a_run_under_an_assistant_keeps_its_whole_curve_across_a_restart_and_a_second_run_gets_a_new_one(tmp_path):
    with dashboard("--assist", NAME, "--history", tmp_path) as node, LocalSwarm(0, initial_peers=node.address) as swarm:
        with Training(swarm, NAME) as training:
            wait_to_be_watched(node, 3)
            training.averagers[0]._trainer.session.telemetry.note_failure(None, "a failure")
            training.train(6)

            def samples():
                families = text_string_to_metric_families(fetch(f"{node.url}metrics"))
                return [(each.name, each.labels["run"], each.value) for family in families for each in family.samples]

            eventually(lambda: samples().count(("peermean_peer_step", NAME, 6)) == 2)
            assert {("peermean_peers", NAME, 3), ("peermean_peer_failures_total", NAME, 1)} <= set(samples())
            training.train(3)
            together(lambda each: (each.flush(), each.shutdown()), training.averagers)
        wait_to_be_watched(node, 1)
        first = story_on(node)
        assert (first["status"]["state"], first["status"]["step"]) == ("finished", 9)
        losses = list({each.digest: each.metrics["loss"] for each in training.results}.values())
        assert [(step, loss) for _, loss, _, step in first["points"]] == list(enumerate(losses, 1))
        assert sum(each["text"].endswith(" left") for each in first["events"]) == 2
        assert node.url.startswith("http://127.0.0.1:")
        with pytest.raises(urllib.error.HTTPError, match="403"):
            fetch(node.url, Host="rebound.invalid")

    with dashboard("--history", tmp_path) as node, LocalSwarm(0, initial_peers=node.address) as swarm:
        assert story_on(node)["points"] == first["points"]
        with Training(swarm, NAME) as training:
            training.train(2)
            eventually(lambda: story_on(node)["status"]["step"] == 2)
        second = story_on(node)
        assert [point[3] for point in second["points"]] == [1, 2] and second["earlier"] == [first["points"]]


def test_a_shared_page_gives_the_announced_address_and_a_command_whose_trainer_it_shows(tmp_path, monkeypatch):
    (key := tmp_path / "secret folder" / "my organiser.key").parent.mkdir()
    key.write_text(Organiser.generate())
    monkeypatch.chdir(key.parent)
    port = re.search(r"\d+$", addresses.with_free_port("/ip4/127.0.0.1/tcp/0"))[0]
    options = "--port", port, "--announce", f"/ip4/127.0.0.2/tcp/{port}", "--host", "127.0.0.1", "--host", "127.0.0.2"
    with dashboard(*options, "--key-file", key, "--dashboard-host", "0.0.0.0") as node:
        node.url = node.url.replace("0.0.0.0", "127.0.0.1")
        page = fetch(f"{node.url}status.json", Host="dashboard.example")
        _, _, *words, _ = shlex.split(json.loads(page)["command"])
        assert words == ["--key-file", key.name, "--join", node.address] and "/127.0.0.2/" in node.address
        assert "secret folder" not in page and key.read_text() not in page
        with LocalSwarm(0, initial_peers=words[3]) as swarm, Training(swarm, NAME, access_key=words[1]) as training:
            training.train(2)
            eventually(lambda: story_on(node).get("status", {}).get("step") == 2)


def test_plots_and_long_lists(browser):
    def point(name, step, loss, lineage="a"):
        rounds = [Round(f"{lineage}{step}", 0, 1, 2, loss, None, step)]
        return RunStatus(name, [], step, loss, 1, rounds, [], None, state="training", leader=lineage, lineage=lineage)

    def plot(script):
        return browser.execute_script(f"const plot = document.getElementById('loss-chart').plot; {script}")

    def choose(name):
        Select(browser.find_element(By.ID, "run")).select_by_value(name)

    crowd = crowd_of(500)
    crowd.peers[0].name = "W" * 64
    with Dashboard("127.0.0.1", 0) as page:
        for lineage, step in itertools.product("abc", range(1, 21)):
            page.timeline.add(
                [point("big", step, 123e6 + 1e5 * step, lineage), point("negative", 100 + step, -step), crowd]
            )
        browser.get(f"{page.url}?run=big")
        eventually(browser.plotted)
        fits = "const axis = plot.axes[1]; plot.ctx.font = axis.font[0].replace(/\\d+px/, '12px');"
        fits += "return axis._values.map(each => [each, plot.ctx.measureText(each).width + axis.gap <= axis._size])"
        labels = eventually(lambda: plot(f"if (!plot.axes[1]._values) return; {fits}"))
        assert all(re.fullmatch(r"12\d,\d00,000", text) and is_whole for text, is_whole in labels)
        assert len(set(plot("return plot.series.slice(1).map(each => each._stroke)"))) == 3
        assert len(browser.execute_script("return document.getElementById('rounds-chart').plot.data[0]")) <= 20

        assert not browser.texts("#loss-chart button")
        plot("plot.setScale('x', {min: 5, max: 8})"), browser.shows("#loss-chart button", "Reset zoom")
        browser.execute_script("document.querySelector('#loss-chart button').click()")
        eventually(lambda: plot("return plot.scales.x.max") == 20 and not browser.texts("#loss-chart button"))
        plot("plot.setScale('x', {min: 5, max: 8})"), choose("negative")
        eventually(lambda: plot("return [plot.scales.x.min, plot.scales.x.max]") == [101, 120])
        browser.find_element(By.ID, "log").click(), browser.shows("#loss-chart", "cannot show values of 0 or less")

        choose("crowd"), browser.shows("#count", "500")
        assert browser.texts("#peers td")[0] == browser.texts("#contributors td")[0] == "v321"
        assert len(browser.texts("#peers tr")) == 500 and browser.execute_script(WHOLE_WORDS)
        browser.find_element(By.ID, "find").send_keys("nobody"), browser.shows("#no-match", "nobody")
        assert not browser.get_log("browser")


def test_the_page_on_a_phone(browser):
    with dashboard() as node, LocalSwarm(0, initial_peers=node.address) as swarm:
        browser.get(node.url)
        browser.shows("#command", f"peermean launch --join {node.address}")
        with Training(swarm, NAME, name=NAME) as training, Training(swarm, "private", access_key="a passphrase"):
            training.averagers[0]._trainer.session.telemetry.note_failure(None, "<script>document.title=1</script>")
            training.train(6)
            eventually(lambda: len(browser.texts("#run option")) == 2)
            Select(browser.find_element(By.ID, "run")).select_by_value("private")
            browser.shows("#notice", "This run is locked")
            browser.refresh()
            eventually(lambda: browser.title == "private · peermean")
            eventually(lambda: browser.texts("#run option"))
            Select(browser.find_element(By.ID, "run")).select_by_index(0)

            eventually(lambda: browser.texts("#step") == ["6"] and len(browser.texts("#peers tr")) == 2)
            assert browser.texts("#contributors td") == [NAME, "60", "100.0%"]
            assert browser.execute_script(FITS), "the total is in view, with no scrolling"
            browser.shows("#events li", "<script>document.title=1</script>")
            assert browser.plotted()[0] == [1, 2, 3, 4, 5, 6]
            Select(browser.find_element(By.ID, "axis")).select_by_value("time")
            browser.find_element(By.ID, "log").click()
            assert browser.plotted()[0][0] == pytest.approx(time.time(), abs=600)
            browser.execute_script("document.getElementById('loss-chart').plot.setCursor({left: 0, top: 5})")
            assert float(browser.texts("#loss-chart .u-value")[1]) == pytest.approx(
                training.results[0].metrics["loss"], rel=1e-3
            )
            training.averagers[0].record(loss=float("nan")), training.train(1)
            browser.shows("#warnings li", "NaN")
            assert browser.title == f"{NAME} · peermean" and not browser.texts("img") and not browser.get_log("browser")
            node.kill()
            browser.shows("#warnings li", "The node does not answer")
