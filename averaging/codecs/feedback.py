"""Error feedback: what a codec rounds away is owed, and is sent with the next round."""

import torch

from averaging.codecs.base import Codec, decoded, encoded

LEAST_SCALE_TO_REPAY = 1e-4  # a lighter member would have to send its residual enormously magnified
WITH_DEBT = 1.6  # times one rounding's error. Two independent ones add up to 1.4.
REPAYING_MARGIN = 1.02
AUDIT_MARGIN = 1.1  # which is wider, because machines round differently


def encoded_with_feedback(
    codec: Codec, values: torch.Tensor, owed: torch.Tensor, scale: float, still_owed: torch.Tensor
) -> torch.Tensor:
    """Encode `values` for a mean that multiplies them by `scale`. It fills `still_owed`.

    A residual is kept as what it took from the mean, so it is repaid whatever the weights become.
    """
    repays = scale >= LEAST_SCALE_TO_REPAY
    values = torch.add(values, owed, alpha=codec.error_decay / scale if repays else 0)
    data = encoded(codec, values.nan_to_num_())
    values -= decoded(codec, data, len(values), values.dtype)
    if repays:
        torch.mul(values, scale, out=still_owed)
    else:
        torch.add(owed, values, alpha=scale, out=still_owed)
    return data


def mean_with_feedback(
    codec: Codec, mean: torch.Tensor, owed: torch.Tensor, *, is_taken_back: bool, is_audited: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Encode a mean with what its reducer owes from earlier ones. Return the bytes, and what it owes now.

    :param is_taken_back: where the result is zero, the senders owe the mean.
    :param is_audited: repay only as much as an audit accepts, which does not know the debt.
    """
    limit = allowed_error(codec, mean, REPAYING_MARGIN, may_repay=True).norm(dtype=torch.float64) if is_audited else 0
    for part in (1.0, 0.25, 0.0):
        data = encoded(codec, torch.add(mean, owed, alpha=part).nan_to_num_())
        result = decoded(codec, data, len(mean), mean.dtype)
        error = mean - result
        if not is_audited or error.norm(dtype=torch.float64) <= limit:
            break
    return data, (error.mul_(result != 0) if is_taken_back else error).add_(owed).nan_to_num_()


def allowed_error(codec: Codec, mean: torch.Tensor, margin: float, *, may_repay: bool) -> torch.Tensor:
    """Return `margin` times the error that the codec makes here. A debt adds a second rounding to what it keeps."""
    result = decoded(codec, encoded(codec, mean.nan_to_num()), len(mean), mean.dtype)
    error = (result - mean).abs_().mul_(margin)
    if not may_repay:
        return error
    return torch.where(result != 0, WITH_DEBT * error, error) if codec.is_sparse else error.mul_(WITH_DEBT)
