"""The `local_swarm` fixture. pytest loads this in every project, so it imports nothing heavy until a test asks."""

import threading
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from averaging.timeouts import TEST_SECONDS

if TYPE_CHECKING:
    import pluggy

    from averaging.testing import LocalSwarm


_HANG = pytest.StashKey[str]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "local_swarm(peers=4, processes=False, timeout=300, **node_options): sets up the local_swarm fixture"
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, "pluggy.Result[pytest.TestReport]", None]:
    report = (yield).get_result()
    if report.when == "call" and _HANG in item.stash:
        report.outcome = "failed"
        report.longrepr = f"{item.stash[_HANG]}\n{report.longreprtext}"


@pytest.fixture
def local_swarm(request: pytest.FixtureRequest) -> Iterator["LocalSwarm"]:
    """A `LocalSwarm` of four peers, or as the `local_swarm` marker says.

    If the test outlasts the marker's `timeout`, the swarm is shut down, and the test fails with every peer's stack.
    """
    from averaging.testing import LocalSwarm
    from averaging.testing.runners import stack_of

    marker = request.node.get_closest_marker("local_swarm")
    test_thread = threading.current_thread()
    args, options = (marker.args, dict(marker.kwargs)) if marker else ((), {})
    timeout = options.pop("timeout", TEST_SECONDS)

    def give_up() -> None:
        request.node.stash[_HANG] = (
            f"The test hung for {timeout} s.\n\nThe test:\n{stack_of(test_thread)}{swarm.stacks()}"
        )
        swarm.shutdown()

    with LocalSwarm(*args, **options) as swarm:
        watchdog = threading.Timer(timeout, give_up)
        watchdog.daemon = True
        watchdog.start()
        yield swarm
        watchdog.cancel()
        watchdog.join()
