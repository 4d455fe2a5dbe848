"""How large a peer's contribution is. Where contributions are bounded, each member states that in its claim."""

import collections
import math
from collections.abc import Iterable, Mapping

import torch
from msgspec.structs import replace

from averaging.protocol.run.positions import MOST_SAMPLES, Claim
from averaging.replica.replica import Replica
from averaging.tensors.devices import moved

REMEMBERED_ROUNDS = 8


class Sizes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._last: collections.deque[float] = collections.deque(maxlen=REMEMBERED_ROUNDS)

    @torch.no_grad()
    def stated(self, claim: Claim, common: Mapping[str, torch.Tensor] | None) -> Claim:
        """Add the norm of the change since the `common` weights or, where there are none, of the gradient."""
        named = self._replica.named_parameters()
        if not claim.samples:
            return replace(claim, usual_size=max(self._last, default=0.0))
        if common is None:
            size = _norm(each.grad for each in named.values() if each.grad is not None)
        else:
            names = [name for name, each in named.items() if each.requires_grad and name in common]
            live = moved((named[name] for name in names), (common[name].device for name in names))
            size = _norm(each - common[name].to(each.dtype) for name, each in zip(names, live, strict=True))
        self._last.append(size)
        return replace(claim, size=size)


def _norm(tensors: Iterable[torch.Tensor]) -> float:
    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in tensors]
    total = math.hypot(*torch.stack([each.to(norms[0]) for each in norms]).tolist()) if norms else 0.0
    return total if total <= MOST_SAMPLES else MOST_SAMPLES
