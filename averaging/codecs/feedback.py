"""Error feedback: what a codec rounds away is owed, and is sent with the next round."""

import torch

from averaging.codecs.base import Codec, decoded, encoded

LEAST_SCALE_TO_REPAY = 1e-4  # a lighter member would have to send its residual enormously magnified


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
