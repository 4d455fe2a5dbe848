"""Makes one step of the run out of the steps of several optimizers, in whatever order the loop calls them."""

import contextlib
import functools
from collections.abc import Sequence

import torch

from averaging.replica import param_groups
from averaging.replica.joint import JointOptimizer
from averaging.torch_glue.step_gate import StepGate, StepListener

_Marks = list[tuple[int, int]]


class JointGate:
    """The first call steps all the optimizers, so no loop can leave half a step. The other calls are only checked."""

    def __init__(self, optimizer: JointOptimizer, given: Sequence[object], listener: StepListener) -> None:
        self._optimizer = optimizer
        self._listener = listener
        self._is_stepping = False
        self._uncalled: dict[torch.optim.Optimizer, tuple[param_groups.Numbers, _Marks]] = {}  # each as it was stepped
        self._cleanup = contextlib.ExitStack()
        for member, wrapper in zip(optimizer.members, given, strict=True):
            own = StepListener(
                self._is_own_step, functools.partial(self._on_call, member), lambda: None, listener.on_error
            )
            gate = StepGate(member, wrapper, own)
            gate.hooks.go_first()  # or the user's would run for the loop's call and again for ours
            self._cleanup.callback(gate.remove)

    def remove(self) -> None:
        self._cleanup.close()

    def _is_own_step(self) -> bool:
        return self._is_stepping or self._listener.is_own_step()

    def _on_call(self, member: torch.optim.Optimizer) -> None:
        if member in self._uncalled:
            return _check_unchanged(member, *self._uncalled.pop(member))
        missed, self._uncalled = self._uncalled, {}
        if missed:
            raise RuntimeError(
                f"{type(member).__name__} steps again, and {type(next(iter(missed))).__name__} has not stepped. "
                "Optimizers that are attached together step once each after every backward pass. "
                "Attach those that do not apart, each with a run name of its own."
            )
        if scope := self._listener.before_step():
            self._is_stepping = True
            try:
                with scope:
                    self._optimizer.step()
            finally:
                self._is_stepping = False
        self._listener.after_step()
        others = (each for each in self._optimizer.members if each is not member)
        self._uncalled = {each: (param_groups.numbers_of(each), _gradient_marks(each)) for each in others}


def _check_unchanged(member: torch.optim.Optimizer, numbers: param_groups.Numbers, marks: _Marks) -> None:
    is_under_scaler = "found_inf" in vars(member)  # whose check for overflow writes to the gradients
    if param_groups.numbers_of(member) != numbers or not (is_under_scaler or _gradient_marks(member) == marks):
        raise RuntimeError(
            f"The gradients or rates of {type(member).__name__} changed after another optimizer's step(). Optimizers "
            "that are attached together all step at the first call, so clip and set rates before that. If each has its "
            "own backward pass, attach them apart, each with a run name of its own."
        )


def _gradient_marks(optimizer: torch.optim.Optimizer) -> _Marks:
    gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
    return [(id(each), each._version) for each in gradients if each is not None]
