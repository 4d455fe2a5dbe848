"""Why a step failed. Whichever it is, the step has changed no tensor."""

from averaging.limits import MAX_MEMBERS


class AveragingError(RuntimeError):
    """A step failed. The message gives the cause and what to do."""


class NoGroupError(AveragingError):
    """No group formed in time. The message says who was seen and what was wrong."""


class SchemaMismatchError(NoGroupError):
    """The other peers average different tensors. The message names the first that differs."""


class NonFiniteError(AveragingError):
    """Every contribution with any weight held NaN or infinite values."""


class RoundInDoubtError(AveragingError):
    """This peer applied nothing, and could not learn whether the others applied the round."""


class MissedRoundError(RoundInDoubtError):
    """The round has committed, and this peer lacks its result. Its values may be in it."""


class OriginError(AveragingError):
    """This peer has weights that the run did not come from, and neither may replace the other."""


class RankError(AveragingError):
    """Another rank of this peer has gone, or is out of step with this one. The peer has left the run."""


class RunStoppedError(AveragingError, SystemExit):
    """The organiser has stopped the run, and this peer holds the final model. Uncaught, it exits with status 0."""


class RunUpgradedError(AveragingError, SystemExit):
    """The run has moved on to a new recipe, which `peermean join` starts next. Uncaught, it exits with status 0."""


class TooManyPeersError(NoGroupError):
    def __init__(self, strategy: str, limit: int) -> None:
        super().__init__(
            f"{strategy} needs one mean over all peers, so this run takes at most {limit} peers "
            f"(target_group_size, at most {MAX_MEMBERS}). Use fewer peers, or LocalSGD, which can average in groups."
        )


class StrandedError(AveragingError):
    """An attached peer has no quorum in sight. Its history deals with that, so no user sees this."""


class DismissedError(AveragingError):
    """The leader gave an attached peer no seat. Its history deals with that, so no user sees this."""

    def __init__(self, donors: tuple[str, ...], has_drifted: bool) -> None:
        super().__init__(f"This peer's weights {'have drifted from' if has_drifted else 'are behind'} the swarm's")
        self.donors = donors
        self.has_drifted = has_drifted


AllreduceException = AveragingError
