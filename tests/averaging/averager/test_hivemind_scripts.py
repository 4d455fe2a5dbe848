import inspect
import json

import hivemind
import pytest
import torch
from hivemind.optim.training_averager import TrainingAverager as TheirTrainingAverager

import averaging
from tests.helpers import output_of, start_script, step_all

SCRIPT = """
import json, threading, hivemind, torch
from averaging import TrainingAverager  # was: from hivemind.optim.training_averager

LOCAL = dict(host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, auto_nat=False, start=True)
dhts = [hivemind.DHT(**LOCAL)]
dhts += [hivemind.DHT(initial_peers=dhts[0].get_visible_maddrs(), **LOCAL) for _ in range(2)]
weights = [torch.nn.Parameter(torch.full([5], float(rank))) for rank in range(3)]
optimizers = [torch.optim.Adam([each], lr=0.1) for each in weights]
for rank in range(3):
    (weights[rank] * (rank + 1)).sum().backward()
    optimizers[rank].step()
averagers = [
    TrainingAverager(
        optimizer, dht=dht, start=True, prefix="old-script", target_group_size=2, min_matchmaking_time=1.0,
        request_timeout=0.5, average_parameters=True, average_gradients=True, average_opt_statistics=["exp_avg_sq"],
        initialize_optimizer=False, compression=hivemind.compression.NoCompression(),
        allow_state_sharing=rank == 0,
    )
    for rank, (optimizer, dht) in enumerate(zip(optimizers, dhts))
]
futures = [
    averagers[rank].step(data_lock=threading.Lock(), wait=False, weight=rank + 1.0, gather=(rank, "x"))
    for rank in range(2)
]
gathered = [future.result() for future in futures][0]
assert gathered == {dhts[rank].peer_id: (rank, "x") for rank in range(2)}
averagers[2].load_state_from_peers()
print(json.dumps([
    [each[0].item(), optimizer.state[each]["exp_avg_sq"][0].item(), averager.local_step]
    for each, optimizer, averager in zip(weights, optimizers, averagers)
] + [[each.grad[0].item() for each in weights]]))
for each in [*averagers, *dhts]:
    each.shutdown()
"""


def test_a_hivemind_script_with_its_own_dht_runs_after_changing_its_import():
    printed = json.loads(output_of(start_script(SCRIPT)))
    # Adam's first step moves each weight by the learning rate, and leaves exp_avg_sq at 0.001 times the square.
    peer = [(-0.1 + 2 * 0.9) / 3, 0.001 * (1 + 2 * 4) / 3, 1]
    torch.testing.assert_close(torch.tensor(printed), torch.tensor([peer, peer, peer, [5 / 3, 5 / 3, 3]]))


@pytest.mark.parametrize(
    ("ours", "theirs", "methods"),
    [
        (
            averaging.DecentralizedAverager,
            hivemind.DecentralizedAverager,
            ["step", "load_state_from_peers", "run_in_background"],
        ),
        (averaging.TrainingAverager, TheirTrainingAverager, ["step"]),
    ],
)
def test_every_argument_of_hivemind_is_accepted_in_its_position(ours, theirs, methods):
    for method in ["__init__", *methods]:
        own = inspect.signature(getattr(ours, method)).parameters
        for position, (name, parameter) in enumerate(inspect.signature(getattr(theirs, method)).parameters.items()):
            assert name in own
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                assert (list(own)[position], own[name].kind) == (name, parameter.kind)


codecs = hivemind.compression


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (codecs.NoCompression(), None),
        (codecs.Float16Compression(), "fp16"),
        (codecs.ScaledFloat16Compression(), " FP16 "),
        (codecs.Uniform8BitQuantization(), "int8"),
        (codecs.BlockwiseQuantization(), "int8"),
        (codecs.SizeAdaptiveCompression(9, codecs.NoCompression(), codecs.Quantile8BitQuantization()), "int8"),
        (codecs.RoleAdaptiveCompression(parameter=codecs.Float16Compression()), "fp16"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_hivemind_s_codecs_map_to_the_nearest_of_ours_and_give_a_true_mean(run, theirs, ours):
    tensors = [[torch.zeros(3)], [torch.zeros(3)]]
    averagers = [
        run.averager(own, compression=codec, target_group_size=2)
        for own, codec in zip(tensors, (theirs, ours), strict=True)
    ]
    for _ in range(2):
        tensors[1][0] += 1
        step_all(averagers)
    torch.testing.assert_close(tensors[0][0], torch.ones(3))
