"""Notices when a script rewrites weights between two steps, as by merging an adapter into its base and resetting it."""

from collections.abc import Mapping, Sequence

import torch

from averaging.replica.replica import Replica
from averaging.tensors.slots import AVERAGED

SAMPLED_VALUES = 16  # of each tensor

Samples = list[torch.Tensor]  # a table for each device


class _Probe:
    """A few values of each tensor, in one operation a device and with no wait. A write through `.data` shows too."""

    def __init__(self) -> None:
        self._pointers: list[int] = []
        self._views: dict[torch.device, list[torch.Tensor]] = {}

    @torch.no_grad()
    def read(self, tensors: Sequence[torch.Tensor]) -> Samples:
        plain = [each for each in tensors if is_plain_float(each)]
        if (pointers := [each.data_ptr() for each in plain]) != self._pointers:
            self._pointers, self._views = pointers, {}
            for each in plain:
                self._views.setdefault(each.device, []).append(_view_of(each))
        return [torch.stack(views) for views in self._views.values()]


class Rewrites:
    """A jump that comes at most steps, as from a mask that is applied by hand, is part of training.

    Call `check` when the script hands over, and `mark` before it goes on. Both run on the training thread.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._probe = _Probe()
        self._marked: Samples = []
        self._steps = 0
        self._jumps: Samples = []  # how often each tensor has jumped
        self._sent: Samples = []  # the same, as the running round began
        self._settled: Samples = []  # and as the last one that was applied began
        self._frozen: dict[str, torch.Tensor] = {}
        self.forget()

    def forget(self) -> None:
        """The weights have been replaced, by the run's or a checkpoint's."""
        self._settled = self._jumps
        self._frozen = {name: _view_of(each).clone() for name, each in frozen_weights(self._replica).items()}
        self._marked = []

    def mark(self, *, has_stepped: bool = False) -> None:
        self._steps += has_stepped
        self._marked = self._read()

    def check(self) -> None:
        marked, self._marked = self._marked, []
        now = self._read() if marked else []
        if not marked or _shapes(now) != _shapes(marked):
            return
        jumped = [2 * (new - old).abs().sum(1) > old.abs().sum(1) for old, new in zip(marked, now, strict=True)]
        if _shapes(jumped) != _shapes(self._jumps):
            self._jumps = self._sent = self._settled = [torch.zeros_like(each, dtype=torch.int64) for each in jumped]
        self._jumps = [count + each for count, each in zip(self._jumps, jumped, strict=True)]

    def any_pending(self) -> bool:
        """Return whether there has been one that no round has carried."""
        pairs = zip(self._jumps, self._settled, strict=True)
        return any(bool(((now > before) & (2 * now < self._steps)).any()) for now, before in pairs)

    def for_round(self) -> set[str] | None:
        """Return None if nothing was rewritten, and otherwise the frozen weights that have changed too."""
        self._sent = self._jumps
        if not self.any_pending():
            return None
        frozen = frozen_weights(self._replica).items()
        return {name for name, each in frozen if not _is_same(_view_of(each), self._frozen.get(name))}

    def on_applied(self) -> None:
        self._settled = self._sent

    def _read(self) -> Samples:
        return self._probe.read([each for each in self._replica.own_parameters() if each.requires_grad])


def frozen_weights(replica: Replica) -> Mapping[str, torch.Tensor]:
    """Return the model's float parameters that are not trained."""
    named = replica.view.parameters.items()
    return {name: each for name, each in named if not each.requires_grad and is_plain_float(each)}


def is_plain_float(tensor: torch.Tensor) -> bool:
    return tensor.dtype in AVERAGED and tensor.numel() > 0 and not hasattr(tensor, "__tensor_flatten__")


def _view_of(tensor: torch.Tensor) -> torch.Tensor:
    stride = 0 if 0 in tensor.stride() else tensor.numel() // SAMPLED_VALUES
    return tensor.detach().as_strided((SAMPLED_VALUES,), (stride,))


def _shapes(samples: Samples) -> list[tuple[torch.Size, torch.device]]:
    return [(each.shape, each.device) for each in samples]


def _is_same(one: torch.Tensor, other: torch.Tensor | None) -> bool:
    return other is not None and torch.equal(one, other.to(one))
