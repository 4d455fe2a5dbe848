"""What an attached optimizer averages, and when."""

from averaging.strategies.diloco import DiLoCo
from averaging.strategies.local_sgd import LocalSGD
from averaging.strategies.sync_gradients import SyncGradients

__all__ = ["DiLoCo", "LocalSGD", "SyncGradients"]
