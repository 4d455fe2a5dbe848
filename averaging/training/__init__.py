"""`TrainingAverager`: rounds and shared state for a PyTorch optimizer."""

from averaging.training.averager import TrainingAverager

__all__ = ["TrainingAverager"]
