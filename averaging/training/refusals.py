"""The setups that `attach` refuses because they would train wrongly, each with its remedy."""

import inspect

import torch
from torch import nn

from averaging.replica.joint import members_of
from averaging.replica.replica import Replica
from averaging.strategies import Strategy

_READ_THE_LOSS = ("LBFGS", "AliG", "BSAM")  # from the closure, which sees only this peer's batch


def check(replica: Replica, strategy: Strategy) -> None:
    for optimizer in members_of(replica.optimizer):
        _check_optimizer(optimizer, replica, strategy)


def _check_optimizer(optimizer: torch.optim.Optimizer, replica: Replica, strategy: Strategy) -> None:
    kind = type(optimizer).__name__
    if hasattr(optimizer, "fused_backward"):
        raise TypeError(
            f"{kind} updates the weights during backward and never calls step(), so no round would start. "
            "Use an optimizer that steps."
        )
    if not strategy.is_synchronous:
        return
    remedy = f"{strategy.name} cannot follow that. Use LocalSGD or DiLoCo"
    if any(each.__name__ in _READ_THE_LOSS for each in type(optimizer).__mro__):
        raise TypeError(f"{kind} evaluates the loss on this peer's batch within a step, and {remedy}.")
    if "hessian" in inspect.signature(optimizer.step).parameters:
        raise TypeError(f"{kind} takes second derivatives of this peer's batch, and {remedy}.")
    modules = replica.view.model.modules()
    tables = {each.weight for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse}
    for name, parameter in replica.named_parameters().items():
        if parameter.requires_grad and (parameter in tables or isinstance(optimizer, torch.optim.SparseAdam)):
            raise TypeError(f"{name} has sparse gradients, and {remedy}, or sparse=False with a dense optimizer.")
