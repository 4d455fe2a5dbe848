import contextlib
import inspect
import os
import re
import shlex
import threading
import time
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch

import averaging
import peers
from averaging.cli import main
from averaging.roles.helper import Helper
from averaging.testing import LocalSwarm
from peers.admission import access
from tests.averaging.cli.tools import invoke, start
from tests.helpers import output_of, small_model, start_script, together

ROOT = Path(__file__).parent.parent
LANGUAGE_MODEL = ROOT / "docs/examples/language_model.py"
SEVERAL_GPUS = ROOT / "docs/examples/several_gpus.py"
NANO_GPT = ROOT / "docs/examples/nano_gpt.py"
EVALUATOR = ROOT / "docs/examples/evaluate.py"  # which tests/public_runs runs
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


def on_two_threads(example):
    def run(lines):
        exec(example.read_text(), {"__name__": "__main__", "print": lines.append})
        return lines[-1]

    (last_line,) = set(together(run, [[], []]))
    return last_line


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "example",
    sorted(set(ROOT.glob("docs/examples/*.py")) - {LANGUAGE_MODEL, SEVERAL_GPUS, NANO_GPT, EVALUATOR}),
    ids=lambda path: path.stem,
)
def test_each_example_learns_and_ends_on_one_model(swarm, example, monkeypatch):
    monkeypatch.setenv("PEERMEAN_INITIAL_PEERS", swarm.initial_peers[0])
    if example.stem in ("finetune_gpt2", "lora"):  # their libraries keep global state
        printed = on_two_peers(swarm, example.read_text(), *["--tiny"] * ("gpt2" in example.name))
    else:
        printed = on_two_threads(example)
    before, after = re.fullmatch(r"loss (\S+) -> (\S+), weights \S+", printed).groups()
    assert float(after) < 0.8 * float(before)


@pytest.mark.simulated
def test_the_nano_gpt_script_needs_two_lines_and_keeps_a_late_joiner_on_the_schedule(swarm, monkeypatch):
    monkeypatch.setenv("PEERMEAN_INITIAL_PEERS", swarm.initial_peers[0])
    source = NANO_GPT.read_text().replace(", min_peers=2", "")
    alone = re.sub(r"averager = .*\n", "", source).replace("averager.range", "range")
    timed = source.replace("    optimizer.step()", "    optimizer.step(), on_step(step, optimizer)")
    rates, is_late = {}, threading.Event()

    def run(script, on_step=None):
        exec(script, names := {"print": (lines := []).append, "on_step": on_step})
        if "averager" in names:
            names["averager"].shutdown()
        return lines[-1], names["rate_at"]

    def first():
        return run(timed, lambda step, _: (time.sleep(1), step == 20 and is_late.set()))

    def late():
        is_late.wait()
        return run(timed, lambda step, optimizer: rates.update({step: optimizer.param_groups[0]["lr"]}))

    plain, attached = ([float(each) for each in re.findall(r"\d+\.\d+", run(script)[0])] for script in (alone, source))
    assert attached == pytest.approx(plain, rel=1e-3)  # the norm for clipping is summed in another order
    with Helper(swarm.bootstrap, "nano", None):
        (printed, rate_at), (same, _) = together(lambda each: each(), [first, late])
    first_step, *later = rates  # in its first pass it may still catch up
    assert printed == same and 20 < first_step < 40
    assert [rates[step] for step in later] == list(map(rate_at, range(later[0], 60)))
    assert float(printed.split()[3][:-1]) < 0.6 * float(printed.split()[1])


@pytest.mark.thorough
@pytest.mark.timeout(600)
def test_the_pretrained_language_model_learns_on_two_launched_peers():
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded here: {error}")
    lines = invoke("launch", "--peers", 2, LANGUAGE_MODEL, "--steps", 6, "--length", 32).stdout
    first, second = re.findall(r"loss (\S+) -> (\S+), weights (\S+)", lines)
    assert first[2] == second[2] and float(first[1]) < float(first[0]) - 0.1


@pytest.mark.timeout(300)
def test_the_commands_that_keep_a_run_and_bring_it_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PEERMEAN_INITIAL_PEERS", raising=False)
    Path("train.py").write_text(first_example("docs/keeping.md"))
    lines = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/keeping.md").read_text(), re.DOTALL)).splitlines()
    keeper = start(*shlex.split(lines[0])[1:])
    try:
        address = keeper.stdout.readline().strip()
        printed = [invoke(*shlex.split(line.replace("ADDRESS", address))[1:]).stdout for line in lines[1:-1]]
    finally:
        keeper.terminate(), keeper.communicate(timeout=60)
    printed.append(invoke(*shlex.split(lines[-1])[1:]).stdout)
    assert [re.search(r"step (\d+)", each.splitlines()[-1])[1] for each in printed] == ["0", "50", "50", "100"]


def blocks(language):
    for page in PAGES:
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)):
            if (page.name, language) != ("README.md", "python"):
                yield pytest.param(block, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("block", list(blocks("python")))
def test_each_python_block_runs(block, swarm, tmp_path, monkeypatch):
    """The names that a page takes for granted are those of a peer that is alone in a swarm."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PEERMEAN_INITIAL_PEERS", swarm.initial_peers[0])
    Path("run.key").write_text(access.generate())
    model = small_model(0)
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    names = {"averaging": averaging, "peers": peers, "torch": torch, "model": model, "batch_size": 8, "loss": 0.5}
    names |= {"optimizer": torch.optim.Adam(model.parameters()), "address": swarm.initial_peers[0]}
    with contextlib.ExitStack() as stack:
        if "averager.step(" in block:
            names["averager"] = stack.enter_context(
                averaging.DecentralizedAverager([], swarm.add_node(), prefix="p", min_group_size=1, target_group_size=1)
            )
        elif "averager.state_dict(" in block:
            names["averager"] = stack.enter_context(
                averaging.attach(names["optimizer"], run="p", strategy=averaging.LocalSGD(1))
            )
        exec(block.replace("(100_000)", "(100)"), names)  # tests/public_runs has the organiser stop that run
        for name in ("node", "averager"):
            if name in names:
                stack.callback(names[name].shutdown)
        for test in [value for name, value in names.items() if name.startswith("test_")]:
            test(stack.enter_context(LocalSwarm(**test.pytestmark[0].kwargs)))


@pytest.mark.parametrize("block", list(blocks("sh")))
def test_each_shell_block_names_real_commands_and_options(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe").mkdir()
    for line in block.splitlines():
        program, *words = shlex.split(re.sub(r"^PEERMEAN_\w+=\S+ ", "", line), comments=True)
        if program == "peermean":
            assert main.commands[words[0]].make_context(words[0], words[1:]).params
        else:
            assert program in ("pip", ".", "export") or (ROOT / program).is_file()


def test_the_reference_lists_every_public_name_and_option_and_each_name_has_a_docstring():
    reference = (ROOT / "docs/reference.md").read_text()
    for module in (averaging, averaging.strategies, averaging.testing, peers):
        for name in module.__all__:
            public = getattr(module, name)
            assert f"{name}`" in reference and public.__doc__, name
            for member, value in vars(public).items() if isinstance(public, type) else ():
                assert (
                    member[0] == "_"
                    or not (callable(value) or isinstance(value, property))
                    or inspect.getdoc(getattr(public, member))
                ), member
    for name, command in main.commands.items():
        section = reference.partition(f"### {name}\n")[2].partition("\n#")[0]
        assert all(option.opts[-1] in section for option in command.params if option.opts[-1][0] == "-"), name


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            assert not anchor or f"# {anchor}\n" in re.sub(r"(?<!#) ", "-", path.read_text().lower()), anchor
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
