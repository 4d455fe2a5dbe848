import pytest

from averaging.testing import LocalSwarm
from tests.conftest import Run


@pytest.fixture
def crowd(internet):
    with LocalSwarm(16 if internet else 5, internet=internet) as swarm:
        yield swarm


@pytest.fixture
def nodes(crowd):
    return crowd.nodes


@pytest.fixture
def run(nodes):
    with Run(nodes) as current:
        yield current
