"""Tensors' names without what a wrapper adds, so that it may wrap the model on one peer only."""

import functools
import re
from collections.abc import Callable, Iterable

# Those of torch.compile, DataParallel and DistributedDataParallel, activation checkpointing, and pruning.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_checkpoint_wrapped_module)\.|_orig$")


def unwrapper(names: Iterable[str]) -> Callable[[str], str]:
    """Return what strips the wrappers from a name. It strips nothing if two of `names` would become one."""
    distinct = set(names)
    return functools.cache(_unwrapped) if len(set(map(_unwrapped, distinct))) == len(distinct) else str


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
