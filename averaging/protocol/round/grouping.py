"""How a leader turns the peers that joined it into groups, and whether a leader's plan is sound."""

import collections
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from averaging.limits import MAX_ASSISTANTS, MAX_GROUP
from averaging.protocol.round.pooling import unpooled_part
from averaging.protocol.round.topology import largest_group
from averaging.protocol.run.positions import in_step
from averaging.protocol.wire.messages import AveragingMode, Dismiss, Join, Offer, Plan

NODE, CLIENT, AUX = AveragingMode

Group = dict[str, Offer]


class Seating(NamedTuple):
    groups: list[Group]
    unlinked: set[str]  # the peers that could not reach another, and may yet
    is_split: bool = False  # the members did not fit one group


def arrange(leader: str, joins: Mapping[str, Join], shuns: Mapping[str, Collection[str]]) -> Seating:
    """Return no groups if the leader would not be in one. Where somebody must wait, it is who joined last."""
    joins = _without_banned(leader, {leader: joins[leader], **joins}, shuns)
    wanted = set(joins)
    joins = {peer: join for peer, join in joins.items() if peer == leader or leader in join.linked}
    cut_off = _cut_off(joins)
    joins = {peer: join for peer, join in joins.items() if join.offer.mode is not AUX or peer not in cut_off}
    unlinked = cut_off | (wanted - joins.keys())
    joins = _content(leader, joins)
    if all(join.offer.mode is AUX for join in joins.values()):
        return Seating([], unlinked)
    cut_off = _cut_off(joins)
    # A member that cannot reach all the others can still take part as a client does.
    offers = {
        peer: msgspec.structs.replace(join.offer, mode=CLIENT) if peer in cut_off else join.offer
        for peer, join in joins.items()
    }
    least = max(join.min_size for join in joins.values())
    most = min(join.max_size for join in joins.values())
    groups = _split(offers, least, most)
    is_whole = any(all(peer in group or offer.is_assistant for peer, offer in offers.items()) for group in groups)
    return Seating(groups, unlinked, not is_whole)


def dismissals(seating: Seating, joins: Mapping[str, Join]) -> dict[str, Dismiss]:
    """Return what to tell the attached peers that must not be seated like this."""
    claims = {peer: join.offer.claim for peer, join in joins.items() if join.offer.claim}
    if seating.is_split and any(claim.needs_one_group for claim in claims.values()):
        newest = min(reversed(claims), key=lambda peer: (claims[peer].has_been_seated, claims[peer].seniority))
        return {newest: Dismiss(joins[newest].ticket)}
    found = {}
    for group in seating.groups:
        laggards, donors = _out_of_step(group)
        positions = {claims[peer].position for peer in donors}
        nearest = sorted(donors, key=lambda peer: group[peer].mode is CLIENT)
        checked = [peer for peer in nearest if claims[peer].fingerprint]  # the others may have drifted too
        for peer in laggards:
            has_drifted = peer in claims and claims[peer].position in positions
            found[peer] = Dismiss(
                joins[peer].ticket, tuple((checked if has_drifted else nearest)[:MAX_GROUP]), has_drifted
            )
    return found


def _out_of_step(group: Group) -> tuple[list[str], list[str]]:
    """Return the members that are out of step, and the others. Plain averagers have no history, and so neither."""
    claims = {peer: offer.claim for peer, offer in group.items() if offer.claim}
    if not claims:
        return [], []
    level = in_step(claims, [peer for peer, offer in group.items() if offer.excluded])
    seated = set(level)
    return [peer for peer, offer in group.items() if peer not in seated and offer.mode is not AUX], level


def flaw_in(plan: Plan, me: str, join: Join, shunned: Collection[str]) -> str:
    """Return what is wrong with a plan that answers `join`, or an empty string."""
    if flaw := flaw_for_all(plan):
        return flaw
    own = plan.seats[plan.seat_ids[me]] if me in plan.seat_ids else None
    if own is None or own.ticket != join.ticket or not _is_as_offered(own.offer, join.offer):
        return "it does not hold this peer's offer"
    if not join.min_size <= plan.least <= plan.size <= largest_group(join.min_size, join.max_size):
        return "its size is not one that this peer asked for"
    if any(peer in plan.seat_ids for peer in shunned):
        return "it seats a peer that is left out"
    if plan.is_partial and join.offer.claim and join.offer.claim.needs_one_group:
        return "it splits a run that needs one mean"
    return ""


def flaw_for_all(plan: Plan) -> str:
    if len(plan.seat_ids) != len(plan.seats):
        return "it lists a member twice"
    if any(seat_id >= len(plan.seats) for seat_id in plan.hubs):
        return "it names a hub that it does not seat"
    if len({len(seat.offer.active) for seat in plan.seats}) > 1:
        return "its members list different numbers of tensors"
    if _out_of_step({seat.peer: seat.offer for seat in plan.seats})[0]:
        return "it seats members that are not in step"
    has_broker = plan.seats[0].offer.is_assistant or plan.size <= 1
    if any(seat.share > 1 for seat in plan.seats) or (plan.home_reducers and not has_broker):
        return "it gives a member a share that it cannot reduce"
    if not math.isclose(sum(seat.share for seat in plan.seats), 1):
        return "its shares do not add up to 1"
    return ""


def _is_as_offered(seated: Offer, offered: Offer) -> bool:
    # Not the metrics: NaN never equals itself.
    terms = "weight", "excluded", "active", "last_round", "references", "is_assistant", "allows_gaps"
    has_role = seated.mode is offered.mode or (offered.mode, seated.mode) == (NODE, CLIENT)
    has_claim = unpooled_part(seated.claim) == unpooled_part(offered.claim)
    return has_role and has_claim and all(getattr(seated, term) == getattr(offered, term) for term in terms)


def _without_banned(leader: str, joins: dict[str, Join], shuns: Mapping[str, Collection[str]]) -> dict[str, Join]:
    """Drop whoever is in the most quarrels, so that accusing everybody only removes the accuser."""
    quarrels = [
        (one, other) for one in joins for other in sorted(shuns.get(one, ())) if other in joins and other != one
    ]
    while quarrels:
        counts = collections.Counter(peer for accuser, accused in quarrels for peer in (accused, accuser))
        dropped = next(peer for peer, _ in counts.most_common() if peer != leader)
        del joins[dropped]
        quarrels = [pair for pair in quarrels if dropped not in pair]
    return joins


def _cut_off(joins: Mapping[str, Join]) -> set[str]:
    """Return the members, other than clients and the leader, that lack a link to another member."""
    everyone = set(joins)
    clients = {peer for peer, join in joins.items() if join.offer.mode is CLIENT}
    reducers = everyone - clients
    ends: set[str] = set()
    for peer, join in joins.items():
        if missing := (reducers if peer in clients else everyone) - join.linked - {peer}:
            ends |= {peer, *missing}
    return ends - clients - set(list(joins)[:1])


def _content(leader: str, joins: dict[str, Join]) -> dict[str, Join]:
    """Drop members until the size suits all the rest."""
    while True:
        count = sum(not join.offer.is_assistant for join in joins.values())
        most_demanding = max(joins, key=lambda peer: joins[peer].min_size)
        smallest = min(joins, key=lambda peer: joins[peer].max_size)
        if joins[most_demanding].min_size <= min(count, joins[smallest].max_size):
            return joins
        if most_demanding == leader and joins[leader].min_size > count:
            return {}
        del joins[smallest if most_demanding == leader else most_demanding]


def _split(offers: Group, least: int, most: int) -> list[Group]:
    assistants = [peer for peer, offer in offers.items() if offer.is_assistant]
    members = [peer for peer in offers if peer not in assistants]
    voters = [peer for peer in members if offers[peer].mode is not CLIENT]
    trainers = sum(offers[peer].mode is not AUX for peer in members)
    company = min(2, most)
    bounds = math.ceil(len(members) / most), len(members) // least, trainers // company, len(voters + assistants)
    count = max(1, min(bounds))
    members = list(dict.fromkeys([*voters[:count], *members]))[: count * largest_group(least, most)]
    if count > 1:
        # Dealt out like cards, those who were together last time part now. On a full grid that is Moshpit's exact mean.
        members.sort(key=lambda peer: (offers[peer].mode is AUX, offers[peer].last_group, -offers[peer].weight, peer))
    hands = [members[start::count] for start in range(count)]
    for hand in hands:
        if not any(peer in voters for peer in hand):
            _give_a_reducer(hand, hands, voters, assistants)
    for position, assistant in enumerate(assistants[: count * (MAX_ASSISTANTS - 1)]):
        hands[position % count].append(assistant)
    order = {
        peer: place for place, peer in enumerate(offers)
    }.__getitem__  # so that the leader is the first voter, who breaks ties
    groups = [{peer: offers[peer] for peer in sorted(hand, key=order)} for hand in hands]
    return groups if all(any(offer.mode is not AUX for offer in group.values()) for group in groups) else []


def _give_a_reducer(hand: list[str], hands: list[list[str]], voters: list[str], assistants: list[str]) -> None:
    if assistants:
        hand.append(assistants.pop(0))
        return
    for other in hands:
        if spare := [position for position, peer in enumerate(other) if peer in voters][1:]:
            hand[-1], other[spare[-1]] = other[spare[-1]], hand[-1]
            return
