"""The swarm's time of day, by which DHT records and invitations expire. It is that of an initial peer."""

import time

TOLERATED_SECONDS = 30.0  # a clock that is closer to the swarm's is used as it is

_offset = 0.0


def now() -> float:
    return time.time() + _offset


def follow(theirs: float) -> None:
    global _offset  # hivemind's DHT has one clock for the process
    skew = theirs - time.time()
    _offset = skew if abs(skew) > TOLERATED_SECONDS and 0 < theirs < 1 << 32 else 0.0
