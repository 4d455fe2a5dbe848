"""Finds objects that nothing leads to, such as the model around a parameter."""

import gc
import itertools
from typing import Any, TypeVar

T = TypeVar("T")


def instances_of(*bases: type[T]) -> list[T]:
    """It looks through all objects, in one call into C. Holding another thread's unfinished tuple would break that."""
    kinds = set(bases)
    unseen = list(bases)
    while unseen:
        new = set(type.__subclasses__(unseen.pop())) - kinds
        kinds |= new
        unseen += new
    objects: list[Any] = []
    gathering = map(objects.extend, map(gc.get_objects, [None]))
    choosing = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
    found: list[Any] = list(itertools.chain(gathering, choosing, map(list.clear, [objects])))
    return found[1:-1]  # the two ends are None
