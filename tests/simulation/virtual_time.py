"""Runs the product's own threads one at a time, on a clock that jumps whenever they all wait.

Within the block, the calling thread and every thread that it starts belong to the simulation. Their locks, sleeps,
clocks, random bytes and event loop are swapped for ours, so the code that ships runs with its real timeouts, and a
seed decides who goes next. Other threads of the process notice nothing.
"""

import _thread
import asyncio
import contextlib
import functools
import heapq
import itertools
import math
import os
import queue
import random
import sys
import threading
import time
from unittest import mock

from averaging import background
from averaging.replica import randomness
from peers import loop

READING_SECONDS = 1e-7  # that a look at the clock takes, so that no two times are equal
LOCKS_A_TURN, TURN_SECONDS = 16, 0.002  # a thread that never waits still lets time pass

_here = threading.local()


def _current():
    return getattr(_here, "actor", None)


class _Actor:
    def __init__(self, world):
        self.world, self.locks_taken, self.alarm = world, 0, None
        self.baton, self.finished = _thread.allocate_lock(), _Lock()
        self.baton.acquire(), self.finished.acquire(blocking=False)


class _Lock:
    """Outside a simulation it is an ordinary lock, because it may outlive one."""

    def __init__(self):
        self._real, self._waiting = _thread.allocate_lock(), []
        self.locked, self._at_fork_reinit = self._real.locked, self._real._at_fork_reinit

    def acquire(self, blocking=True, timeout=-1):
        if (actor := _current()) is None or not blocking:
            return self._real.acquire(blocking, timeout)
        world = actor.world
        deadline = math.inf if timeout < 0 else world.now + timeout
        actor.locks_taken += 1
        if actor.locks_taken % LOCKS_A_TURN == 0 and not (loop.in_background() or _is_importing()):
            world.wait(world.now + TURN_SECONDS)
        while not self._real.acquire(blocking=False):
            if world.now >= deadline:
                return False
            self._waiting.append(actor)
            try:
                world.wait(deadline)
            finally:
                self._waiting.remove(actor)
        return True

    def release(self, *_):
        self._real.release()
        for actor in self._waiting:
            actor.world.wake(actor)

    __enter__, __exit__ = acquire, release


def _is_importing():
    """Python's import lock is a real one, so nobody else may run while it is held."""
    frame = sys._getframe()
    while frame and "importlib" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


class _EventLoop(asyncio.BaseEventLoop):
    def __init__(self, world):
        super().__init__()
        self._world, self._selector, self._actor = world, self, None

    def select(self, timeout):
        if timeout != 0:
            self._actor = _current()
            self._world.wait(math.inf if timeout is None else self._world.now + timeout)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        if self._actor:
            self._world.wake(self._actor)


class VirtualTime(contextlib.ExitStack):
    def __init__(self, seed):
        super().__init__()
        self.now, self._epoch = 1000.0, time.time() - 1000
        self._turns, self._bytes = random.Random(f"turns {seed}"), random.Random(f"bytes {seed}")
        self._ready, self._alarms, self._numbers, self._threads = [], [], itertools.count(), {}
        self._is_over = False

    def __enter__(self):
        start, join = threading.Thread.start, threading.Thread.join
        swaps = [
            (time, "monotonic", self._read_clock),
            (threading, "_time", self._read_clock),
            (queue, "time", self._read_clock),
            (time, "time", lambda: self._epoch + self._read_clock()),
            (time, "time_ns", lambda: int(1e9 * (self._epoch + self._read_clock()))),
            (time, "sleep", lambda seconds: self._sleep(self.now + seconds)),
            (os, "urandom", self._bytes.randbytes),
            (random, "_urandom", self._bytes.randbytes),
            (threading, "Lock", _Lock),
            (threading, "_allocate_lock", _Lock),
            (threading, "RLock", threading._PyRLock),
            (threading.Thread, "start", lambda thread: self._start(thread, start)),
            (threading.Thread, "join", lambda thread, timeout=None: self._join(thread, timeout, join)),
            (loop, "event_loop", lambda: self._loop),
            (background, "_worker_queue", functools.cache(background._worker_queue.__wrapped__)),
        ]
        for owner, name, ours in swaps:
            self.enter_context(mock.patch.object(owner, name, _for_actors(ours, getattr(owner, name))))
        self.enter_context(mock.patch.object(queue, "SimpleQueue", queue._PySimpleQueue))
        self._main = _here.actor = _Actor(self)
        self.enter_context(mock.patch.object(randomness, "_generators_lock", threading.RLock()))
        self._loop = _EventLoop(self)
        loop.BackgroundThread(self._loop.run_forever, "loop").start()
        self.callback(self._end)
        return self

    def wait(self, deadline):
        """Let the others run, until somebody wakes this thread or the time comes."""
        if self._is_over:
            raise SystemExit
        actor = _current()
        actor.alarm = next(self._numbers)
        if deadline < math.inf:
            heapq.heappush(self._alarms, (deadline, actor.alarm, actor))
        self._pass_on()
        actor.baton.acquire()
        if self._is_over:
            raise TimeoutError("Every thread waits for ever") if actor is self._main else SystemExit

    def wake(self, actor):
        if actor.alarm is not None:
            actor.alarm = None
            self._ready.append(actor)

    def _pass_on(self):
        while self._alarms and (not self._ready or self._alarms[0][0] <= self.now):
            deadline, alarm, actor = heapq.heappop(self._alarms)
            if actor.alarm == alarm:
                self.now = max(self.now, deadline) + READING_SECONDS
                self.wake(actor)
        self._is_over = not self._ready
        (self._ready.pop(self._turns.randrange(len(self._ready))) if self._ready else self._main).baton.release()

    def _read_clock(self):
        self.now += READING_SECONDS
        return self.now

    def _sleep(self, deadline):
        self.wait(deadline)
        while self.now < deadline:
            self.wait(deadline)

    def _start(self, thread, start):
        actor, work = _Actor(self), thread.run

        def run():
            actor.baton.acquire()
            _here.actor = actor
            try:
                with contextlib.suppress(SystemExit):
                    self._is_over or work()
            finally:
                actor.finished.release()
                if not self._is_over:
                    del self._threads[thread]
                    self._pass_on()

        thread.run, self._threads[thread] = run, actor
        starter, _here.actor = _current(), None
        thread._started = threading.Event()  # a real one, which the new thread sets before its turn
        start(thread)
        _here.actor = starter
        self._ready.append(actor)

    def _join(self, thread, timeout, join):
        if (actor := self._threads.get(thread)) and not actor.finished.acquire(
            True, -1 if timeout is None else timeout
        ):
            return
        if actor:
            actor.finished.release()
        join(thread)

    def _end(self):
        """Threads that are still waiting end by an exception, one after another."""
        with contextlib.suppress(TimeoutError, SystemExit):
            self._loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(self._loop)])
            self._sleep(self.now + 1)
        self._is_over, _here.actor = True, None
        for thread, actor in list(self._threads.items()):
            with contextlib.suppress(RuntimeError):  # it was running when the test timed out
                actor.baton.release()
            thread.join(10)
        self._threads.clear()
        self._loop.close()


def _for_actors(ours, real):
    return lambda *arguments, **named: (ours if _current() else real)(*arguments, **named)
