"""Steps that check themselves, and a way to stop a peer's messages at a chosen phase."""

import torch

from averaging.protocol import wire
from peers import loop
from tests.helpers import PATIENCE, random, roster_of

PHASES = ["Announce", "Plan", "Contribution", "Mean", "Ready", "Accepted"]
PATTERN = random(600_000, seed=0)


def start_checked_step(averager, value, **options):
    """Every member sends a multiple of one pattern and gathers its factor, so the result shows the true mean."""
    with averager.get_tensors() as (tensor,):
        torch.mul(PATTERN, value, out=tensor)
    return averager.step(gather=value, wait=False, **{"timeout": PATIENCE, **options})


def finish_checked_step(averager, future):
    result = future.result()
    with averager.get_tensors() as (tensor,):
        torch.testing.assert_close(tensor, PATTERN * (sum(result.values()) / len(result)))
    return result


def checked_round(averagers, first_value=1):
    futures = [start_checked_step(each, first_value + 2**rank) for rank, each in enumerate(averagers)]
    return [finish_checked_step(each, future) for each, future in zip(averagers, futures, strict=True)]


def always_lead(averager):
    rng = averager._parts()[0].driver._participant._rng
    draw = rng.randbytes
    rng.randbytes = lambda count: bytes(4) + draw(count - 4)


class Dam:
    """Lets `passes` messages of one kind out of a peer, and holds back everything from the next one on."""

    def __init__(self, averager, kind, passes=0, on_closed=lambda: None):
        self.is_closed, self._held = False, []
        self._roster, self._kind, self._passes, self._on_closed = roster_of(averager), kind, passes, on_closed
        self._send, self._roster.send = self._roster.send, self._filter

    def _filter(self, peer, parts, bulk_tag=None):
        if not self.is_closed and type(wire.decode(memoryview(parts[0]))[0]).__name__ == self._kind:
            self.is_closed, self._passes = not self._passes, self._passes - 1
            if self.is_closed:
                self._on_closed()
        if self.is_closed:
            self._held.append((self._roster.links.get(peer), parts, bulk_tag))
        else:
            self._send(peer, parts, bulk_tag)

    def release(self):
        self._roster.send = self._send
        for link, parts, bulk_tag in self._held:
            if link and self._roster.links.get(link.peer) is link:
                self._send(link.peer, parts, bulk_tag)

    def release_from_thread(self):
        loop.event_loop().call_soon_threadsafe(self.release)
