"""`attach`, and all that knows about optimizers."""

import importlib

__all__ = ["TrainingAverager"]


def __getattr__(name: str) -> object:
    """This is an earlier home of `TrainingAverager`, from which programs may still import it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("averaging"), name)
