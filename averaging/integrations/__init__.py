"""Callbacks that attach a training framework's optimizer. Each module needs its framework installed."""
