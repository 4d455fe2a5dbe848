import os
import re
import shutil
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from selenium import webdriver

from averaging.testing import LocalSwarm
from tests.averaging.cli.test_watching import Training
from tests.averaging.cli.tools import start
from tests.helpers import eventually

NAME = '<img src=x onerror="document.title=1">"\\'
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def url():
    node = start("node", "--dashboard", 0)
    try:
        address = node.stdout.readline()
        with LocalSwarm(0, initial_peers=address) as swarm, Training(swarm, NAME) as training:
            training.averagers[0]._trainer.session.telemetry.note_failure(None, "<script>document.title=1</script>")
            training.train(6, pause=0.4)
            yield eventually(lambda: re.search(r"http://\S+", node.stderr.readline()))[0]
    finally:
        node.kill()
        node.wait()


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(urllib.request.Request(url, headers=headers), timeout=30).read().decode()


def test_prometheus_can_read_the_metrics(url):
    def samples():
        families = text_string_to_metric_families(fetch(f"{url}metrics"))
        return [(each.name, each.labels["run"], each.value) for family in families for each in family.samples]

    eventually(lambda: samples().count(("peermean_peer_step", NAME, 6)) == 2)
    assert {("peermean_peers", NAME, 2), ("peermean_peer_failures_total", NAME, 1)} <= set(samples())
    assert url.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        fetch(url, Host="rebound.invalid")


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and chromedriver")
def test_the_page_shows_a_live_run_and_its_names_stay_text(url):
    options = webdriver.ChromeOptions()
    for flag in [
        *QUIET.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

        def texts(selector):
            return browser.execute_script(
                "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
            )

        browser.get(url)
        eventually(lambda: texts("#step") == ["6"] and len(texts("#peers tr")) == 2)
        assert texts("option") == [NAME] and texts("#failures li")[0].endswith("<script>document.title=1</script>")
        assert len(texts(".curve")) == 2 and len(texts(".round")) == 6
        assert browser.title == "peermean" and not texts("img") and not browser.get_log("browser")
