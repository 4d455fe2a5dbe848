"""Who decides a run's next round: the voters of its last one."""

from collections.abc import Collection, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from averaging.limits import MAX_VOTERS
from averaging.protocol.wire.fields import Name

Voters = Annotated[tuple[Name, ...], Meta(max_length=MAX_VOTERS)]


class Electorate(Struct, frozen=True, array_like=True):
    """It is never stored, because peers that come back from files have other ids."""

    voters: Voters | None = None  # None before the first round of the peers that are here now
    clients: Annotated[tuple[Name, ...], Meta(max_length=2)] = ()  # two of the members that had no vote
    has_assistant: bool = False

    def without(self, gone: Collection[str]) -> "Electorate":
        return replace(self, voters=self.voters and tuple(each for each in self.voters if each not in gone))


NOBODY_YET = Electorate()


def is_quorum(voters: Sequence[str], votes: Collection[str]) -> bool:
    """More than half, or exactly half with the first voter, so that any two quorums overlap."""
    surplus = 2 * sum(each in votes for each in voters) - len(voters)
    return surplus > 0 or (surplus == 0 and voters[0] in votes)
