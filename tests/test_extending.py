"""The strategy and the codec of the manual, and a few that are written wrongly."""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
import torch

import averaging
from averaging import SchemaMismatchError, SyncGradients
from averaging.strategies import Payload
from tests.averaging.averager.test_compression import gradient_peers, relative_error
from tests.averaging.strategies.trainee import Trainee, assert_one_model, batch, team, through_a_file
from tests.helpers import all_same, copies, random, start_steps, step_all, together, wait_for_links, weighted_mean

pytestmark = pytest.mark.simulated

PAGE = {"__name__": __name__}
for block in re.findall(
    r"```python\n(.*?)\naverager = ", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.S
):
    exec(block, PAGE)
MajorityVote, Signs = PAGE["MajorityVote"], PAGE["Signs"]


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.01)


def test_the_manual_s_strategy_equals_one_process_through_a_join_and_a_flush(run):
    trainees, reference = team(run, MajorityVote(), 2, optimizer=sgd), Trainee(optimizer=sgd)
    votes = [torch.zeros_like(each) for each in reference.weights]
    for step, sizes in enumerate([[2, 5]] * 3 + [[2, 5, 4]] * 3):
        if len(sizes) > len(trainees):
            trainees.append(Trainee(2, seed=7, optimizer=sgd).attach(run, MajorityVote(), min_peers=3))
            wait_for_links([each.handle for each in trainees])
        together(lambda each, step=step, sizes=sizes: each.train([step], sizes[each.rank]), trainees)
        losses = [reference.loss(batch(rank, step, size)) for rank, size in enumerate(sizes)]
        signs = [[each.sign() for each in torch.autograd.grad(loss, reference.weights)] for loss in losses]
        for weight, vote, *column in zip(reference.weights, votes, *signs, strict=True):
            weight.data -= 0.01 * vote.mul_(0.5).add_(weighted_mean(column, sizes)).sign()
    together(lambda each: each.handle.flush(), trainees)
    assert_one_model(trainees, reference)


@dataclasses.dataclass(frozen=True)
class Elastic(averaging.Strategy):
    """It sends its live parameters, which the round must leave to it."""

    pull: float = 0.25

    def interval(self):
        return 2

    def contribute(self):
        return Payload(self.host.parameters())

    def apply(self, outcome):
        for name, weight in self.host.parameters().items():
            weight.lerp_(outcome.means[name], self.pull)


def test_a_strategy_that_comes_after_the_step_is_weighed_by_its_samples(run):
    trainees, references = team(run, Elastic(), 2), [Trainee(rank) for rank in range(2)]
    together(lambda each: each.train(range(4), 2 + 4 * each.rank), trainees)
    for first in (0, 2):
        for each in references:
            each.train([first, first + 1], 2 + 4 * each.rank)
        for pair in zip(*(each.weights for each in references), strict=True):
            mean = weighted_mean(pair, [2, 6])
            for weight in pair:
                weight.data.lerp_(mean, 0.25)
    torch.testing.assert_close([each.weights for each in trainees], [each.weights for each in references])


def test_a_checkpoint_outlives_a_new_class_name_and_a_new_setting_at_its_default(run):
    @dataclasses.dataclass(frozen=True)
    class Renamed(Elastic):
        name = "Elastic"
        added: int = 3

    first = Trainee().attach(run, Elastic())
    first.train(range(3))
    saved = through_a_file(first.handle.state_dict())
    first.handle.shutdown()
    with Trainee().attach(run, Renamed(added=4)).handle as other, pytest.raises(ValueError, match=r"added=3.*added=4"):
        other.load_state_dict(saved)
    second = Trainee(seed=1).attach(run, Renamed())
    second.handle.load_state_dict(saved)
    assert_one_model([first, second])


def test_a_state_that_a_user_s_strategy_trips_over_changes_nothing(run):
    trainee = Trainee().attach(run, MajorityVote())
    saved = through_a_file(trainee.handle.state_dict())
    trainee.train(range(2))
    before = copy.deepcopy(trainee.handle.state_dict())
    saved["metadata"]["strategy"]["votes"]["2.bias"] = torch.zeros(99)
    with pytest.raises(ValueError, match="nothing changed"):
        trainee.handle.load_state_dict(saved)
    after = trainee.handle.state_dict()
    assert all_same([*each["tensors"], *each["metadata"]["strategy"]["votes"].values()] for each in (before, after))


def test_the_manual_s_codec_sends_a_bit_a_value_and_feedback_repays_the_rest(run):
    parameters, averagers = gradient_peers(run, 2, 40_000, compression=Signs())
    gradients, received = [random(40_000, seed=rank).sin() for rank in range(2)], 0
    for _ in range(60):
        for each, gradient in zip(parameters, gradients, strict=True):
            each.grad = gradient.clone()
        results = step_all(averagers)
        assert all_same([each.grad] for each in parameters)
        received += parameters[0].grad
    assert relative_error(received / 60, weighted_mean(gradients)) < 0.1 < relative_error(each.grad, received / 60)
    assert results[0].bytes_sent < gradients[0].nbytes / 20


@dataclasses.dataclass
class Whole(averaging.Codec):
    level: int = 0

    def nbytes(self, count, dtype):
        return 2 * count

    def encode(self, values):
        return values.half().view(torch.uint8)

    def decode(self, data, count, dtype):
        return data.view(torch.float16).to(dtype)


def test_peers_whose_codecs_have_other_settings_are_told(run):
    averagers = [run.averager([torch.zeros(1)], compression=Whole(n), min_matchmaking_time=0.3) for n in range(2)]
    with pytest.raises(SchemaMismatchError, match=r"here it is Whole\(level=0\), .* it is Whole\(level=1\)"):
        start_steps(averagers)[0].result()


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"nbytes": lambda self, count, dtype: count}, "must return 1001 uint8"),
        ({"decode": lambda self, data, count, dtype: data.view(torch.float16)}, "values of torch.float32"),
        ({"encode": lambda self, values: values.mul_(2).half().view(torch.uint8)}, "must not change"),
    ],
)
def test_a_codec_that_breaks_its_contract_is_refused_at_attach(run, methods, words):
    trainee = Trainee()
    before = copies(trainee.weights)
    with pytest.raises(ValueError, match=words):
        trainee.attach(run, SyncGradients(), compression=type("Wrong", (Whole,), methods)())
    assert all_same([before, trainee.attach(run, SyncGradients()).weights])


def test_a_setting_that_peers_cannot_compare_is_refused(run):
    with pytest.raises(TypeError, match=r"pull of Elastic is a function.*settings\(\)"):
        Trainee().attach(run, Elastic(lambda: 1))
