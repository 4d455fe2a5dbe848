import os
import re
from pathlib import Path

import pytest

from tests.helpers import output_of, start_script

ROOT = Path(__file__).parent.parent


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def on_two_peers(swarm, source, *arguments):
    environment = {**os.environ, "PEERMEAN_INITIAL_PEERS": swarm.initial_peers[0], "OMP_NUM_THREADS": "1"}
    trainers = [start_script(source, *arguments, env=environment) for _ in range(2)]
    try:
        (last_line,) = {output_of(trainer, 280).splitlines()[-1] for trainer in trainers}
    finally:
        for trainer in trainers:
            trainer.kill()
    return last_line


def test_the_readme_s_example_trains_on_two_peers(swarm):
    printed = on_two_peers(swarm, first_example("README.md"))
    assert printed.startswith("2 peers") and float(printed.split()[-1]) < 0.01


@pytest.mark.timeout(300)
@pytest.mark.parametrize("example", sorted(ROOT.glob("docs/examples/*.py")), ids=lambda path: path.stem)
def test_each_example_learns_and_ends_on_one_model(swarm, example):
    printed = on_two_peers(swarm, example.read_text(), *["--tiny"] * ("gpt2" in example.name))
    before, after = re.fullmatch(r"loss (\S+) -> (\S+), weights \S+", printed).groups()
    assert float(after) < 0.8 * float(before)


def test_the_local_swarm_example_runs():
    assert output_of(start_script(first_example("docs/testing.md"))) == ""


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
