"""Work that is too slow for the event loop, or that may block."""

import asyncio
import atexit
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from averaging.timeouts import EXIT_SECONDS
from peers.loop import BackgroundThread

T = TypeVar("T")

INLINE_BYTES = 64 << 10  # less than this is handled sooner than a thread wakes

_exiting = threading.Event()
_unfinished: dict[object, threading.Event] = {}


@contextlib.contextmanager
def finished_before_exit() -> Iterator[None]:
    """Guard a background thread's calls into torch, which abort the process if Python exits during one."""
    key = object()
    finished = _unfinished[key] = threading.Event()
    try:
        if _exiting.is_set():
            raise SystemExit
        yield
    finally:
        finished.set()
        _unfinished.pop(key, None)


async def compute(work: Callable[[], T], nbytes: int = INLINE_BYTES) -> T:
    """Run `work`, which handles about `nbytes` and waits for no user code, on the process's worker thread."""
    if nbytes < INLINE_BYTES:
        return work()
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    _worker_queue(os.getpid()).put(functools.partial(_report, finished_before_exit()(work), outcome))
    return await outcome


async def in_thread(work: Callable[[], T], name: str) -> T:
    """Run `work`, which may block for any time, on a thread of its own."""
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    BackgroundThread(functools.partial(_report, work, outcome), name).start()
    return await outcome


def _report(work: Callable[[], T], outcome: asyncio.Future[T]) -> None:
    if outcome.cancelled():
        return
    try:
        settle = functools.partial(outcome.set_result, work())
    except Exception as error:
        settle = functools.partial(outcome.set_exception, error)
    outcome.get_loop().call_soon_threadsafe(lambda: outcome.done() or settle())


@functools.cache
def _worker_queue(_process: int) -> queue.SimpleQueue[Callable[[], None]]:
    # Not a ThreadPoolExecutor, whose threads make exit wait for everything that is queued.
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def work() -> None:
        while True:
            jobs.get()()

    BackgroundThread(work, "worker").start()
    return jobs


@atexit.register
def _wait_for_unfinished() -> None:
    _exiting.set()
    for finished in list(_unfinished.values()):
        finished.wait(EXIT_SECONDS)


os.register_at_fork(after_in_child=_unfinished.clear)
