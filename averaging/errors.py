"""Why a step failed. Whichever it is, the step has changed no tensor."""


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


AllreduceException = AveragingError
