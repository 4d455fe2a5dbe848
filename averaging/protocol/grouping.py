"""Which of the peers that want to average can be in one group, and whether a leader's plan is sound."""

import math
from collections.abc import Mapping

from averaging.protocol.messages import AveragingMode, Join, Offer, Plan


def choose_group(leader: str, joins: Mapping[str, Join]) -> list[str]:
    """Return the members, leader first, or nobody. Those who joined earlier are preferred.

    Every two members have a link, unless both are clients, and the size suits each of them.
    """
    candidates = [peer for peer in joins if peer != leader]
    while True:
        group = [leader]
        for peer in candidates:
            has_room = len(group) < min(joins[member].max_size for member in [*group, peer])
            if has_room and all(_can_talk(peer, member, joins) for member in group):
                group.append(peer)
        unhappy = [member for member in group if joins[member].min_size > len(group)]
        if leader in unhappy:
            return []
        if not unhappy:
            has_values = any(joins[member].offer.mode is not AveragingMode.AUX for member in group)
            return group if has_values else []
        candidates.remove(max(unhappy, key=lambda member: joins[member].min_size))


def flaw_in(plan: Plan, me: str, join: Join) -> str:
    """Return what is wrong with a plan that answers `join`, or an empty string."""
    own = next((seat for seat in plan.seats if seat.peer == me), None)
    if len(set(plan.peers)) != len(plan.seats):
        return "it lists a member twice"
    if own is None or own.ticket != join.ticket or _terms(own.offer) != _terms(join.offer):
        return "it does not hold this peer's offer"
    if not join.min_size <= len(plan.seats) <= join.max_size:
        return "its size is not one that this peer asked for"
    if any(len(seat.offer.active) != len(join.offer.active) for seat in plan.seats):
        return "its members list different numbers of tensors"
    voters = plan.voters
    if any(seat.share > 1 or (seat.share and seat.peer not in voters) for seat in plan.seats):
        return "it gives a member a share that it cannot reduce"
    if not math.isclose(sum(seat.share for seat in plan.seats), 1):
        return "its shares do not add up to 1"
    return ""


def _terms(offer: Offer) -> tuple[object, ...]:
    return (
        offer.mode,
        offer.weight,
        offer.excluded,
        offer.active,
        offer.last_round,
        offer.references,
    )  # not the metrics: NaN never equals itself


def _can_talk(one: str, other: str, joins: Mapping[str, Join]) -> bool:
    if joins[one].offer.mode is joins[other].offer.mode is AveragingMode.CLIENT:
        return True
    return other in joins[one].linked and one in joins[other].linked
