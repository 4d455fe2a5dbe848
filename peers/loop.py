"""The one background thread that runs every node of this process."""

import asyncio
import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
logger = logging.getLogger(__name__)

# Keyed by process id: a forked child inherits the loop but not its thread.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


class BackgroundThread(threading.Thread):
    """A thread of ours. It never delays exit, and `in_background` tells it from the user's threads."""

    def __init__(self, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=f"peermean-{name}", daemon=True)


def in_background() -> bool:
    return isinstance(threading.current_thread(), BackgroundThread)


def event_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            # Not the policy's loop, which may be uvloop: that one hangs at shutdown once a DataLoader has forked.
            loop = _loops[os.getpid()] = asyncio.SelectorEventLoop()
            loop.set_exception_handler(_report)
            BackgroundThread(loop.run_forever, "loop").start()
        return _loops[os.getpid()]


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A cancelled DHT lookup abandons tasks that only wait for an event. That is no error for the user's log."""
    task = context.get("task")
    if task is None or getattr(task.get_coro(), "__qualname__", None) != "Event.wait":
        loop.default_exception_handler(context)


def _unlock_in_child() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def submit(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, event_loop())


def run(coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
    """Run `coroutine` on the loop and wait for it. A timeout or Ctrl-C cancels it."""
    future = submit(coroutine)
    try:
        return future.result(timeout)
    finally:
        future.cancel()


class Tasks:
    """Tasks that live no longer than their owner, and whose failures reach the log."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}  # in order, so that a simulation repeats

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._running[task] = None
        task.add_done_callback(self._forget)
        return task

    async def cancel(self) -> None:
        others = [task for task in self._running if task is not asyncio.current_task()]
        for task in others:
            task.cancel()
        if others:
            await asyncio.wait(others, timeout=2)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.pop(task, None)
        if not task.cancelled() and task.exception() is not None:
            logger.error("A background task failed", exc_info=task.exception())
