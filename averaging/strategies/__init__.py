"""What an attached optimizer averages, and when."""

from averaging.strategies.base import Outcome, Payload, Strategy, StrategyHost
from averaging.strategies.batch import Batch
from averaging.strategies.diloco import DiLoCo
from averaging.strategies.local_sgd import LocalSGD
from averaging.strategies.sparse_loco import SparseLoCo
from averaging.strategies.sync_gradients import SyncGradients

__all__ = [
    "Batch",
    "DiLoCo",
    "LocalSGD",
    "Outcome",
    "Payload",
    "SparseLoCo",
    "Strategy",
    "StrategyHost",
    "SyncGradients",
]
