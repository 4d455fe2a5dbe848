"""Average tensors with other peers, in rounds that apply whole or not at all."""

import importlib
from typing import TYPE_CHECKING

from averaging.errors import (
    AllreduceException,
    AveragingError,
    NoGroupError,
    NonFiniteError,
    OriginError,
    RankError,
    RoundInDoubtError,
    RunStoppedError,
    RunUpgradedError,
    SchemaMismatchError,
)

if TYPE_CHECKING:
    from averaging.codecs.base import Codec
    from averaging.compat.decentralized import DecentralizedAverager
    from averaging.compat.optimizer.grad_scaler import GradScaler
    from averaging.compat.optimizer.optimizer import Optimizer
    from averaging.compat.training_averager import TrainingAverager
    from averaging.protocol.wire.messages import AveragingMode
    from averaging.rounds.result import RoundResult
    from averaging.strategies import DiLoCo, LocalSGD, SparseLoCo, Strategy, SyncGradients
    from averaging.training.attachment import Attachment, attach
    from averaging.watching.following import Follower, follow

__all__ = [
    "AllreduceException",
    "Attachment",
    "AveragingError",
    "AveragingMode",
    "Codec",
    "DecentralizedAverager",
    "DiLoCo",
    "Follower",
    "GradScaler",
    "LocalSGD",
    "NoGroupError",
    "NonFiniteError",
    "Optimizer",
    "OriginError",
    "RankError",
    "RoundInDoubtError",
    "RoundResult",
    "RunStoppedError",
    "RunUpgradedError",
    "SchemaMismatchError",
    "SparseLoCo",
    "Strategy",
    "SyncGradients",
    "TrainingAverager",
    "attach",
    "follow",
]

# Imported on first use, so that `peermean --help` does not wait for torch.
_HOMES = {
    "attach": "averaging.training.attachment",
    "Attachment": "averaging.training.attachment",
    "follow": "averaging.watching.following",
    "Follower": "averaging.watching.following",
    "Codec": "averaging.codecs.base",
    "Strategy": "averaging.strategies",
    "DiLoCo": "averaging.strategies",
    "LocalSGD": "averaging.strategies",
    "SparseLoCo": "averaging.strategies",
    "SyncGradients": "averaging.strategies",
    "AveragingMode": "averaging.protocol.wire.messages",
    "DecentralizedAverager": "averaging.compat.decentralized",
    "GradScaler": "averaging.compat.optimizer.grad_scaler",
    "Optimizer": "averaging.compat.optimizer.optimizer",
    "RoundResult": "averaging.rounds.result",
    "TrainingAverager": "averaging.compat.training_averager",
}


def __getattr__(name: str) -> object:
    if name in ("strategies", "testing"):
        return importlib.import_module(f"averaging.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'averaging' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
