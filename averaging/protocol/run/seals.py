"""Whether to believe a donor, given what the other members testify."""

import collections
import enum
from collections.abc import Collection, Sequence

from averaging.protocol.wire.state_messages import Testimony


class Verdict(enum.Enum):
    BELIEVED = ""
    INVENTED = "it claims a history that the other members have not seen"
    FALSE = "its state differs from the one that most members have signed"
    UNCONFIRMED = "too few members could confirm its state"


def verdict_on(offered: Sequence[bytes], testimonies: Collection[Testimony], *, is_vouched: bool = False) -> Verdict:
    """The donor counts as one witness. Where replicas round differently, no digest has a majority to refute it.

    :param is_vouched: the organiser's server has confirmed the round that led there.
    """
    witnesses = [each for each in testimonies if each.knows_position is not None]
    knowing = [each for each in witnesses if each.knows_position]
    # A few laggards do not know a true one either.
    if len(witnesses) - len(knowing) >= 2 * (len(knowing) + 1) and not is_vouched:
        return Verdict.INVENTED
    signed = [offered, *(each.digests for each in knowing if len(each.digests) == len(offered))]
    for part in zip(*signed, strict=True):
        digest, votes = collections.Counter(part).most_common(1)[0]
        if digest != part[0] and 2 * votes > len(signed):
            return Verdict.FALSE
    return Verdict.UNCONFIRMED if 2 * len(signed) < len(knowing) + 1 else Verdict.BELIEVED


def is_confirmed(offered: Sequence[bytes], testimonies: Collection[Testimony], asked: int) -> bool:
    """Return whether those that have yet to answer can no longer refute it."""
    agreeing = sum(each.digests == tuple(offered) for each in testimonies)
    return 2 * (agreeing + 1) > asked + 1
