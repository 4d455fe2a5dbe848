"""Whose learning rate and other settings the members of a round take, where theirs differ."""

import collections
from collections.abc import Collection, Mapping

from averaging.protocol.run.positions import Claim


def guide_of(claims: Mapping[str, Claim], organisers: Collection[str] | None) -> str:
    """Return the member that has been there the longest. An organiser's trainers come first, and then the majority.

    :param organisers: those of the members that are the organiser's, or None if the run has no organiser.
    """
    training = [peer for peer, each in claims.items() if not each.is_flushing] or list(claims)

    def most_senior(peers: Collection[str]) -> str:
        return max(peers, key=lambda peer: (claims[peer].seniority, peer), default="")

    if organisers is None or not claims:
        return most_senior(training)
    if own := [peer for peer in training if peer in organisers]:
        return most_senior(own)
    votes = collections.Counter(claims[peer].options for peer in training)
    most = max(votes.values())
    rates = sorted(
        (claims[peer].rate, claims[peer].options) for peer in training if votes[claims[peer].options] == most
    )
    rate, options = rates[(len(rates) - 1) // 2]
    # A trainer that has finished may have no loop to lower its rate.
    if organisers and rate > claims[finished := most_senior(organisers)].rate:
        return finished
    return most_senior([peer for peer in training if claims[peer].options == options])
