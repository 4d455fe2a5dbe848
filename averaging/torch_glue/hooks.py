"""Hooks that run once around each step of an optimizer."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

Call = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments of `step`, from `self` on


def stepping_part(optimizer: object) -> torch.optim.Optimizer | None:
    """Return the optimizer whose step makes the real update.

    That is the base optimizer of SAM and its kin, whose own step also makes a trial move, or the one inside a
    wrapper that has no hooks.
    """
    inner = [getattr(optimizer, name, None) for name in ("optimizer", "optim", "opt", "inner")]
    for candidate in (getattr(optimizer, "base_optimizer", None), optimizer, *inner):
        if isinstance(candidate, torch.optim.Optimizer) and "_optimizer_step_pre_hooks" in vars(candidate):
            return candidate
    return None


class StepHooks:
    def __init__(
        self, optimizer: torch.optim.Optimizer, before: Callable[[Call], Call | None], after: Callable[[], None]
    ) -> None:
        self._before = before
        self._after = after
        self._handles = [optimizer.register_step_pre_hook(self._pre), optimizer.register_step_post_hook(self._post)]

    def go_first(self) -> None:
        handle = self._handles[0]
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _pre(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        return None if _is_nested(optimizer, inspect.currentframe()) else self._before((args, kwargs))

    def _post(self, optimizer: object, *_: object) -> None:
        if not _is_nested(optimizer, inspect.currentframe()):
            self._after()


def _is_nested(optimizer: object, hook: FrameType | None) -> bool:
    """A subclass that calls `super().step()` fires the hooks twice. A counter would stick after an exception."""
    assert hook and hook.f_back
    wrapper = hook.f_back
    frame = wrapper.f_back
    while frame and not (frame.f_code is wrapper.f_code and frame.f_locals.get("self") is optimizer):
        frame = frame.f_back
    return frame is not None
