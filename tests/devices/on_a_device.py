"""A peer on a device beside one on the CPU. `test_devices.py` runs this on the stand-in, and on any GPU."""

import os

import pytest
import torch
from torch import nn

from averaging import DiLoCo, LocalSGD, SparseLoCo, SyncGradients
from averaging.tensors import devices
from tests.averaging.strategies.trainee import through_a_file
from tests.conftest import Run
from tests.helpers import all_same, random, together

if os.environ["PEERMEAN_TEST_DEVICE"] == "cuda":
    DEVICE, traffic = torch.device("cuda:0"), None
else:
    from tests.devices.stand_in import DEVICE, traffic

STRATEGIES = {
    "sync": SyncGradients(),
    "local": LocalSGD(2, max_delay=0),
    "background": LocalSGD(2, max_delay=1),
    "diloco": DiLoCo(2),
    "streaming": DiLoCo(4, fragments=2, delay=1),
}
PAIR = {"min_peers": 2, "target_group_size": 2}


class Peer:
    """Its gradients pull the weights towards a target of its own, in operations that round alike everywhere."""

    def __init__(self, rank, device, shapes=((300, 70), (5,), (), (70, 300)), dtype=torch.float32):
        def on_device(seed):
            return [random(*shape, seed=seed + index, dtype=dtype).to(device) for index, shape in enumerate(shapes)]

        self.weights = [each.requires_grad_() for each in on_device(0)]
        self.targets = on_device(1000 * (rank + 1))
        self.optimizer = torch.optim.SGD(self.weights, 0.125, momentum=0.5, foreach=False)
        self.rounds = []

    def attach(self, run, strategy, **options):
        self.handle = run.attach(self.optimizer, strategy, on_round=self.rounds.append, **options)
        return self

    def train(self, steps):
        for _ in range(steps):
            for weight, target in zip(self.weights, self.targets, strict=True):
                weight.grad = weight.detach() - target
            self.optimizer.step()

    def values(self):
        return [each.detach().cpu() for each in self.weights]


def finish(peers, steps):
    together(lambda each: (each.train(steps), each.handle.flush()), peers)
    assert all(len(result) == 2 and not result.excluded for each in peers for result in each.rounds[-2:])
    assert all_same(each.values() for each in peers) and peers[0].weights[0].device == DEVICE


@pytest.mark.parametrize(
    ("name", "work_on", "codec"),
    [
        *((name, "device", None) for name in STRATEGIES),
        *((name, "host", None) for name in ["background", "diloco", "streaming"]),
        *((name, "device", "int8") for name in STRATEGIES),
        ("sync", "device", "fp16"),
        ("diloco", "device", "bf16"),
        ("background", "device", "int4"),
        ("diloco", "device", "int2"),
    ],
)
def test_it_ends_on_the_cpu_peer_s_bits_and_where_two_cpu_peers_would(run, shared_swarm, caplog, name, work_on, codec):
    options = {"compression": codec, "work_on": work_on, **PAIR}
    peers = [Peer(rank, device).attach(run, STRATEGIES[name], **options) for rank, device in enumerate([DEVICE, "cpu"])]
    finish(peers, 8)
    with Run(shared_swarm.nodes) as other:
        plain = [Peer(rank, "cpu").attach(other, STRATEGIES[name], **options) for rank in range(2)]
        together(lambda each: (each.train(8), each.handle.flush()), plain)
    # Which peer reduces which half is chance, and a codec's rounding with it.
    tolerance = {None: 0, "fp16": 0.004, "bf16": 0.03, "int8": 0.05, "int4": 0.9, "int2": 2.5}[codec]
    torch.testing.assert_close(peers[0].values(), plain[0].values(), rtol=0, atol=tolerance)
    assert all("round differently" in each for each in caplog.messages)


@pytest.mark.parametrize("audit", [False, True])
def test_sparse_rounds_lose_nothing_and_end_on_the_cpu_peer_s_bits(run, audit):
    strategy = SparseLoCo(1, error_decay=1, outer_lr=1)
    peers = [Peer(rank, device, [(300, 70)]) for rank, device in enumerate([DEVICE, "cpu"])]
    start = peers[0].values()[0]
    for each in peers:
        each.attach(run, strategy, work_on="device", audit=audit, **PAIR)
    together(lambda each: each.train(1), peers)
    kept = [each.handle.state_dict()["unsent"]["compression"] for each in peers]
    owed = sum(value for each in kept for part in ("residuals", "debts") for value in each[part].values())
    contributed = 0.125 * (start - sum(each.targets[0].cpu() for each in peers) / 2)
    torch.testing.assert_close(start - peers[0].values()[0] + owed, contributed)
    finish(peers, 3)


@pytest.mark.simulated  # a download that takes real seconds makes a joiner late, and it then skips steps
@pytest.mark.parametrize(
    ("name", "work_on"), [("sync", "device"), ("background", "device"), ("streaming", "device"), ("diloco", "host")]
)
def test_it_joins_gives_its_state_and_resumes(run, name, work_on):
    options = {"compression": "int8", "work_on": work_on, "target_group_size": 2}
    first = Peer(1, "cpu").attach(run, STRATEGIES[name], **options)
    first.train(4)
    joiner = Peer(0, DEVICE).attach(run, STRATEGIES[name], **options)
    finish([joiner, first], 4)
    first.handle.shutdown()

    last = Peer(1, "cpu").attach(run, STRATEGIES[name], **options)
    assert all_same([last.values(), first.values()])
    saved = through_a_file(
        torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, joiner.handle.state_dict())
    )
    joiner.handle.shutdown()
    resumed = Peer(0, DEVICE).attach(run, STRATEGIES[name], resume=saved, **options)
    finish([resumed, last], 4)
    assert resumed.handle.steps == 12


def test_adam_s_statistics_buffers_and_bfloat16_are_averaged(run):
    peers = [Peer(rank, device, dtype=torch.bfloat16) for rank, device in enumerate([DEVICE, "cpu"])]
    for rank, each in enumerate(peers):
        each.optimizer = torch.optim.Adam(each.weights, 0.125, foreach=False)
        each.model = nn.Module()
        each.model.register_buffer("seen", torch.zeros(3).to(each.weights[0].device))
        each.attach(run, LocalSGD(2, max_delay=1), model=each.model, compression="int8", **PAIR)
        each.model.seen += 2 * rank
    finish(peers, 6)
    assert all_same([each.optimizer.state[each.weights[0]]["exp_avg_sq"]] for each in peers)
    assert peers[0].model.seen.cpu().tolist() == [1, 1, 1]


@pytest.mark.skipif(traffic is None, reason="only the stand-in counts")
@pytest.mark.parametrize(
    ("name", "work_on", "codec", "down", "up"),
    [
        *((name, "device", "int8", 1.05, 1.05) for name in ["sync", "local", "background", "diloco"]),
        ("streaming", "device", "int8", 0.55, 0.55),
        ("sync", "device", "int4", 0.6, 0.6),
        ("sync", "device", None, 4.05, 4.05),
        ("diloco", "host", "int8", 4.05, 4.05),
    ],
)
def test_bytes_and_waits_of_a_round(run, name, work_on, codec, down, up):
    """The waits do not depend on the number of tensors."""
    shapes, count, steps = [(25_000,)] * 16, 4e5, 1 if name == "sync" else 2
    peers = [Peer(rank, device, shapes) for rank, device in enumerate([DEVICE, "cpu"])]
    for each in peers:
        each.attach(run, STRATEGIES[name], compression=codec, work_on=work_on, **PAIR)

    together(lambda each: each.train(2 * steps + 1), peers)  # so that each later pair of steps holds one whole round
    before = traffic.copy()
    together(lambda each: each.train(4 * steps), peers)
    moved = {key: value / 4 for key, value in (traffic - before).items()}
    assert 0.7 * down < moved["down"] / count <= down and 0.7 * up < moved["up"] / count <= up and moved["waits"] <= 6
    assert not any(result.excluded for result in peers[0].rounds)


def test_a_copy_needs_no_pinned_memory(monkeypatch):
    def refuse(*size, pin_memory=False, empty=torch.empty, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return empty(*size, **options)

    values = [random(5_000_000, seed=0), random(3, 2, seed=1).T, random(4, seed=2, dtype=torch.bfloat16)]
    for empty in (torch.empty, refuse):
        devices._pinned.clear()
        monkeypatch.setattr(torch, "empty", empty)
        assert all_same([devices.moved(devices.moved(values, DEVICE), devices.HOST), values])
    assert devices._take_pinned() is None


@pytest.mark.parametrize("name", ["local", "diloco"])
def test_it_keeps_the_same_common_weights_as_the_cpu_peer(run, name):
    peers = [Peer(rank, device) for rank, device in enumerate([DEVICE, "cpu"])]
    for each in peers:
        each.attach(run, STRATEGIES[name], compression="int8", work_on="device", **PAIR)
    together(lambda each: each.train(4), peers)
    common = peers[0].values()
    together(lambda each: each.train(1), peers)
    for each in peers:
        assert all_same([common, [value.cpu() for value in each.handle._trainer._common.tensors().values()]])
