import re
from pathlib import Path

from tests.helpers import output_of, start_script

ROOT = Path(__file__).parent.parent


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_readme_s_example_trains_on_two_peers(swarm):
    trainers = [start_script(first_example("README.md"), swarm.initial_peers[0]) for _ in range(2)]
    try:
        (printed,) = {output_of(trainer) for trainer in trainers}
    finally:
        for trainer in trainers:
            trainer.kill()
    assert printed.startswith("2 peers") and float(printed.split()[-1]) < 0.01


def test_the_local_swarm_example_runs():
    assert output_of(start_script(first_example("docs/testing.md"))) == ""


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
