import contextlib
import json
import os
import re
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
from tests.averaging.cli.test_watching import Training
from tests.averaging.cli.tools import start
from tests.helpers import eventually, together

NAME = '<img src=x onerror="document.title=1">"\\'
FITS = """
    const total = document.querySelector("#contributors td:last-child").getBoundingClientRect();
    return total.right <= 360 && total.bottom <= 700 && document.documentElement.scrollWidth <= 360;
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
