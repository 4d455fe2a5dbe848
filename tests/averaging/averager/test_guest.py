"""The library inside a user's process, which it must leave as it found it."""

import json
import os
import signal

import psutil
import pytest

from tests.helpers import eventually, is_gone, output_of, start_script

PAIR = """
import averaging, peers, torch
first = peers.Node()
nodes = [first, peers.Node(first.get_visible_maddrs())]
tensors = [torch.zeros(2_000_000), torch.ones(2_000_000)]
averagers = [
    averaging.DecentralizedAverager([own], node, prefix="p", target_group_size=2) for own, node in zip(tensors, nodes)
]

def start_round():
    return [averager.step(wait=False, timeout=60) for averager in averagers]
"""


def test_scipy_s_solver_is_not_loaded_until_hivemind_s_own_averager_needs_it():
    script = """
        import sys, peers
        was_loaded = "scipy.optimize" in sys.modules
        from hivemind.averaging.load_balancing import load_balance_peers
        print(was_loaded, *load_balance_peers(90, [10, 10, 10]))
    """
    assert output_of(start_script(script)).split() == ["False", "30", "30", "30"]


def test_settings_seeds_and_children_are_left_as_they_were():
    script = f"""
import asyncio, json, logging, multiprocessing, random, signal, warnings, numpy, psutil, torch

def settings():
    return repr([
        multiprocessing.get_start_method(allow_none=True), torch.multiprocessing.get_sharing_strategy(),
        logging.getLevelName(logging.WARNING), logging.root.handlers, logging.root.level,
        logging.getLogger("hivemind").handlers, type(asyncio.get_event_loop_policy()), torch.get_num_threads(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)],
        hash(random.getstate()), numpy.random.get_state()[1].sum(), torch.get_rng_state().sum(),
    ])

before = settings()
{PAIR}
[future.result() for future in start_round()]
assert averagers[0].load_state_from_peers()
during, children = settings(), [child.name() for child in psutil.Process().children(recursive=True)]
for each in averagers + nodes:
    each.shutdown()
multiprocessing.set_start_method("spawn")
print(json.dumps([before, during, children, len(psutil.Process().children(recursive=True))]))
"""
    before, during, children, left = json.loads(output_of(start_script(script)))
    assert during == before
    assert (children, left) == (["p2pd", "p2pd"], 0)


@pytest.mark.parametrize(
    "preamble",
    ["", "import asyncio, uvloop; asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())"],
    ids=["plain", "uvloop"],
)
def test_dataloader_workers_fork_during_rounds(preamble):
    script = f"""
{preamble}
{PAIR}
loader = torch.utils.data.DataLoader(range(40), batch_size=4, num_workers=2, multiprocessing_context="fork")
for epoch in range(6):
    futures = start_round()
    assert sum(batch.sum() for batch in loader) == 780
    assert [future.result().attempts for future in futures] == [1, 1]
assert tensors[0].eq(0.5).all()
print(*(link.route for link in averagers[0]._session.roster.links.values()))
for each in averagers + nodes:
    each.shutdown()
"""
    assert output_of(start_script(script)).strip() == "tls"


def test_ctrl_c_interrupts_a_step_and_the_averager_still_works():
    script = f"""
import logging, signal
logging.basicConfig(level="INFO")
signal.signal(signal.SIGINT, signal.default_int_handler)
{PAIR}
try:
    averagers[0].step()
except KeyboardInterrupt:
    print(tensors[0].max().item())
[future.result() for future in start_round()]
print(tensors[0].max().item())
"""
    process = start_script(script, start_new_session=True)
    assert any("Waiting for a group" in line for line in process.stderr)
    os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
    assert output_of(process).split() == ["0.0", "0.5"]


def test_pending_steps_never_block_exit():
    script = f"""
{PAIR}
import psutil
[future.result() for future in start_round()]
start_round(), start_round(), averagers[0].step(wait=False)
print(*(child.pid for child in psutil.Process().children()))
"""
    process = start_script(script)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0 and "Traceback" not in err, err
    assert len(out.split()) == 2 and not any(psutil.pid_exists(int(pid)) for pid in out.split())


def test_no_child_outlives_a_killed_trainer():
    script = f"""
{PAIR}
batches = iter(torch.utils.data.DataLoader(range(1000), num_workers=1))
print(next(batches))
averagers[0].step()
"""
    with start_script(script) as process:
        try:
            assert process.stdout.readline()
            children = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(children) == 3
    eventually(lambda: all(map(is_gone, children)))


def test_peers_in_processes_forked_from_a_node_s_process_average():
    script = """
        import multiprocessing, averaging, peers, torch
        address = str(peers.Node().get_visible_maddrs()[0])

        def average(value):
            tensor = torch.tensor(value)
            averaging.DecentralizedAverager([tensor], peers.Node(address), prefix="p").step(timeout=60)
            assert tensor.item() == 2

        children = [multiprocessing.get_context("fork").Process(target=average, args=[each]) for each in (1.0, 3.0)]
        [child.start() for child in children]
        print([child.join() or child.exitcode for child in children])
    """
    assert output_of(start_script(script)) == "[0, 0]\n"
