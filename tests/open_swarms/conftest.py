import pytest

from averaging.testing import LocalSwarm
from tests.conftest import Run


@pytest.fixture(scope="module")
def crowd():
    with LocalSwarm(16) as swarm:
        yield swarm


@pytest.fixture
def nodes(crowd):
    return crowd.nodes


@pytest.fixture
def run(nodes):
    with Run(nodes) as current:
        yield current
