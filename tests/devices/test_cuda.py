import pytest
import torch

from tests.helpers import all_same, random, small_model, start_steps, step_all, train_step, weighted_mean

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_peers_on_different_devices_end_with_the_same_bits(run):
    tensors = [[random(500_000, seed=0).cuda(), random(3, seed=1)], [random(500_000, seed=2), random(3, seed=3).cuda()]]
    expected = weighted_mean([own[0].cpu() for own in tensors])
    step_all(run.group(tensors))
    torch.testing.assert_close(tensors[0][0].cpu(), expected)
    assert all_same(tensors) and tensors[0][0].is_cuda


def test_the_snapshot_falls_between_the_work_before_and_after_it_on_the_stream(run):
    tensors = [[torch.zeros(1_000_000, device="cuda")], [torch.zeros(1_000_000)]]
    averagers = run.group(tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        tensors[0][0] += 2
        futures = start_steps(averagers)
        tensors[0][0] += 100
        for future in futures:
            future.result()
        assert tensors[0][0].eq(101).all() and tensors[1][0].eq(1).all()


def test_statistics_and_state_land_on_the_parameter_s_device(run):
    models = [small_model(0), small_model(1).cuda()]
    optimizers = [torch.optim.Adam(models[0].parameters()), torch.optim.Adam(models[1].parameters(), fused=True)]
    train_step(models[0], optimizers[0], seed=0)
    averagers = run.trainers(optimizers, average_opt_statistics=["exp_avg_sq"])
    for act in (lambda: step_all(averagers), averagers[1].load_state_from_peers):
        assert act()
        assert all(value.is_cuda for state in optimizers[1].state.values() for value in state.values())
        assert all_same(model.parameters() for model in models)
