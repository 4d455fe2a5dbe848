"""Watches every round that any peer applies, and says when a run has forked or has counted a sample twice."""

from averaging.protocol.run.positions import best_of


class Ledger:
    def __init__(self):
        self.rounds = set()
        self._parents, self._children = {}, {}
        self._credited = {}  # at each position, how far into each name's samples the credit reaches
        self._offered = {}

    def on_claim(self, name, claim, samples_so_far):
        self._offered[name, claim.position, claim.new_samples, claim.steps] = samples_so_far

    def on_applied(self, record, held):
        """`held` are the positions of the live trainers. Return what is wrong, or None."""
        claims = list(record.claims.values())
        if (
            len({each.position.id for each in claims}) > 1
            or len({each.fingerprint[:16] for each in claims} - {b""}) > 1
        ):
            return f"seated apart: {claims}"  # drift cannot be seen without a fingerprint
        is_new = record.digest not in self.rounds
        self.rounds.add(record.digest)
        if record.is_partial:
            return None
        start, end = best_of(each.position for each in claims), record.position
        self._parents[end] = start
        self._children.setdefault(start, set()).add(end)
        if any(self._leads_to(rival, each) for rival in self._children[start] - {end} for each in held):
            return f"forked: two rounds were applied at round {start.rounds}, and live peers hold both"
        return self._count(record, start) if is_new else None

    def _leads_to(self, earlier, position):
        while position not in (None, earlier):
            position = self._parents.get(position)
        return position is not None

    def _count(self, record, start):
        reach = self._credited[record.position] = dict(self._credited.get(start, {}))
        earned = dict(record.earned)
        for claim in (each for each in record.claims.values() if earned.get(each.name)):
            so_far = self._offered[claim.name, claim.position, claim.new_samples, claim.steps]
            if so_far - claim.new_samples < reach.get(claim.name, 0) - 1e-6:
                return f"counted twice: {claim.new_samples} of {claim.name}'s {so_far} samples, after {reach}"
            reach[claim.name] = so_far - claim.new_samples + earned[claim.name]
        return None
