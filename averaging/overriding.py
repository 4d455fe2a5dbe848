"""Puts a handler in front of one method of one object of the user's, until it is undone."""

from collections.abc import Callable
from typing import Any


def override(target: Any, name: str, handler: Callable[..., Any]) -> Callable[[], object]:
    """Return what undoes it. `handler` gets the real method, and then the call's arguments.

    It takes a subclass, because a scheduler saves its attributes as its state, and Python ignores `__iter__` there.
    """
    real = getattr(target, name)
    kind = type(target)
    if name in getattr(target, "__dict__", ()):
        setattr(target, name, lambda *args, **kwargs: handler(real, *args, **kwargs))
        return lambda: setattr(target, name, real)
    members = {
        "__slots__": (),
        "__module__": kind.__module__,
        "__reduce_ex__": lambda self, _: (object.__new__, (kind,), self.__getstate__()),  # a copy is a plain one
        name: lambda _, *args, **kwargs: handler(real, *args, **kwargs),
    }
    target.__class__ = type(kind.__name__, (kind,), members)
    return lambda: setattr(target, "__class__", kind)
