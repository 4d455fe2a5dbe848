import functools
import gc
import os
import uuid
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import hypothesis
import pytest
import torch

from averaging import DecentralizedAverager, TrainingAverager, attach
from averaging.testing import Internet, LocalSwarm
from peers import Node
from peers.admission import access
from tests.simulation.virtual_time import VirtualTime

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of torch


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _each_key_is_stretched_once():
    """All peers of a test derive the same key, which is slow on purpose."""
    real = access.Scrypt
    once = functools.cache(
        lambda **terms: SimpleNamespace(derive=functools.cache(lambda key: real(**terms).derive(key)))
    )
    with mock.patch.object(access, "Scrypt", once):
        yield


@pytest.fixture(autouse=True)
def internet(request):
    """For a test that is marked as simulated, the network in memory. A node that is told nothing else is a home."""
    if not request.node.get_closest_marker("simulated") or request.node.get_closest_marker("real"):
        yield None
        return
    made = Internet()
    with VirtualTime(os.environ.get("PEERMEAN_TEST_SEED", "") + request.node.nodeid), homes_on(made):
        yield made


def homes_on(internet):
    return mock.patch.dict(Node.__init__.__kwdefaults__, network=lambda settings: internet.home()(settings))


@pytest.fixture(scope="session")
def _real_swarm():
    with LocalSwarm(5) as swarm:
        yield swarm


@pytest.fixture
def shared_swarm(request, internet):
    """Five nodes. Real ones are slow to start, so all tests share those."""
    with LocalSwarm(5, internet=internet) if internet else nullcontext(request.getfixturevalue("_real_swarm")) as swarm:
        yield swarm


@pytest.fixture
def swarm(internet):
    """A swarm that the test may damage."""
    with LocalSwarm(0, internet=internet) as own:
        yield own


class Run:
    """Makes the averagers of one run, each on the next node."""

    def __init__(self, nodes):
        self.prefix, self.averagers = uuid.uuid4().hex, []
        self._nodes = iter(nodes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for averager in self.averagers:
            averager.shutdown()

    def averager(self, tensors, kind=DecentralizedAverager, **options):
        options = {"prefix": self.prefix, "dht": options.get("dht") or next(self._nodes), **options}
        self.averagers.append(kind(tensors, **options))
        return self.averagers[-1]

    def trainer(self, optimizer, **options):
        options = {"average_parameters": True, "average_gradients": False, **options}
        return self.averager(optimizer, options.pop("kind", TrainingAverager), **options)

    def attach(self, optimizer, strategy, **options):
        node = options.pop("node", None) or next(self._nodes)
        self.averagers.append(attach(optimizer, run=self.prefix, strategy=strategy, node=node, **options))
        return self.averagers[-1]

    def group(self, tensor_lists, **options):
        return [self.averager(tensors, **exactly(len(tensor_lists)), **options) for tensors in tensor_lists]

    def trainers(self, optimizers, **options):
        return [self.trainer(optimizer, **exactly(len(optimizers)), **options) for optimizer in optimizers]


def exactly(size):
    return {"min_group_size": size, "target_group_size": size}


@pytest.fixture
def run(shared_swarm):
    with Run(shared_swarm.nodes) as current:
        yield current
        shared_swarm.heal()
        for node in shared_swarm.nodes:
            shared_swarm.resume(node), shared_swarm.shape(node)
