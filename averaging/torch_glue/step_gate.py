"""Stands between the user's `optimizer.step()` and the optimizer, and can keep it from stepping."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from averaging.torch_glue.gradients import Hidden
from averaging.torch_glue.hooks import Call, StepHooks

# With a GradScaler, Accelerate swaps these in as the optimizer's `step`.
_KEPT_STEPS = ("_optimizer_original_step_method", "_optimizer_patched_step_method")


class StepListener(NamedTuple):
    is_own_step: Callable[[], bool]  # it hears nothing of a `step` that it calls itself
    before_step: Callable[[], contextlib.AbstractContextManager[object] | None]  # around the step, or None to skip it
    after_step: Callable[[], None]
    on_error: Callable[[], None] = lambda: None  # anywhere in the step


class _SkipError(Exception):
    """A hook cannot cancel a step, except by raising."""

    def __init__(self, loss: object) -> None:
        self.loss = loss


class StepGate:
    """`given` is the user's object, which may be a wrapper around `optimizer`."""

    def __init__(self, optimizer: torch.optim.Optimizer, given: object, listener: StepListener) -> None:
        self._optimizer = optimizer
        self._listener = listener
        self._scopes: list[contextlib.ExitStack] = []  # one for each guard on the stack
        self._hidden = Hidden()
        self._cleanup = contextlib.ExitStack()
        # A compiled step must not trace a round.
        before, after = map(torch.compiler.disable, (self._before, self._after))
        self.hooks = StepHooks(optimizer, before, after)
        self._cleanup.callback(self.hooks.remove)
        self._guard(optimizer, "step")
        for name in _KEPT_STEPS:
            if name in vars(given):
                self._guard(given, name)

    def remove(self) -> None:
        self._cleanup.close()

    def _guard(self, owner: object, name: str) -> None:
        """Have a skip end at this attribute. Schedulers wrap a `step` only if it is a method."""
        step = getattr(owner, name)
        was_attribute = name in vars(owner)

        @functools.wraps(getattr(step, "__func__", step))
        def guarded(_: object, *args: Any, **kwargs: Any) -> Any:
            self._scopes.append(contextlib.ExitStack())
            try:
                return step(*args, **kwargs)
            except _SkipError as skip:
                vars(self._optimizer)["_opt_called"] = True  # or a scheduler warns that it was called first
                torch.compiler.disable(self._listener.after_step)()
                return skip.loss
            finally:
                self._scopes.pop().close()

        @functools.wraps(guarded)
        def reporting(*args: Any, **kwargs: Any) -> Any:
            try:
                return guarded(*args, **kwargs)
            except BaseException:
                self._listener.on_error()
                raise

        def restore() -> None:
            if vars(owner).get(name) is method:  # otherwise it has been wrapped again, and only passes calls on
                setattr(owner, name, step) if was_attribute else delattr(owner, name)

        method = types.MethodType(reporting, self._optimizer)
        setattr(owner, name, method)
        self._cleanup.callback(restore)

    def _before(self, call: Call) -> Call | None:
        if self._listener.is_own_step():
            return None
        self._hidden.forget()
        call, loss = _with_closure_evaluated(call)
        scope = self._listener.before_step()
        if scope is None and self._scopes:
            raise _SkipError(loss)
        if scope is None:  # the caller took `step` before we came, and most optimizers ignore what has no gradient
            self._hidden.hide(each for group in self._optimizer.param_groups for each in group["params"])
        elif self._scopes:
            self._scopes[-1].enter_context(scope)
        return call

    def _after(self) -> None:
        if self._listener.is_own_step():
            return
        self._hidden.restore()
        if self._scopes:
            self._scopes[-1].close()
        self._listener.after_step()


def _with_closure_evaluated(call: Call) -> tuple[Call, object]:
    """With a closure there are no gradients yet, so we run it now and hand its loss to the optimizer's first call."""
    args, kwargs = call
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return call, None
    with torch.enable_grad():
        losses = [closure()]

    def replay() -> Any:
        return losses.pop() if losses else closure()

    if "closure" in kwargs:
        return (args, {**kwargs, "closure": replay}), losses[0]
    return ((args[0], replay, *args[2:]), kwargs), losses[0]
