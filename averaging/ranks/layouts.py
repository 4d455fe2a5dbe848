"""How a model lies on its ranks: which layouts are supported, and which part of a tensor each rank holds."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from averaging.objects import instances_of
from averaging.replica.joint import members_of
from averaging.replica.optimizer_state import holder_of_state

_SUPPORTED = "Only DDP and FSDP2 (fully_shard) are supported."


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to load
    return isinstance(value, getattr(module, "DTensor", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return the part that this process holds. Writing to it changes the tensor."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]  # noqa: SLF001


def part_of(whole: torch.Tensor, like: Any, rank: int) -> torch.Tensor:
    """Return a view of what the process with this global rank holds, of a tensor that is sharded as `like` is."""
    mesh = like.device_mesh.mesh
    for placement, place, count in zip(like.placements, (mesh == rank).nonzero()[0].tolist(), mesh.shape, strict=True):
        if type(placement).__name__ == "Shard":
            length = whole.shape[placement.dim]
            most = -(-length // count)
            start = min(length, place * most)
            whole = whole.narrow(placement.dim, start, min(most, length - start))
        elif not placement.is_replicate():
            raise TypeError(f"A gradient or statistic is placed as {placement}, which cannot be gathered. {_SUPPORTED}")
    return whole


def sharded_modules(model: nn.Module | None) -> list[Any]:
    """Return FSDP2's."""
    modules = list(filter(_is_sharded_module, model.modules() if model is not None else ()))
    reshard(modules)
    return modules


def reshard_around(optimizer: torch.optim.Optimizer) -> None:
    """Put sharded parameters back into their modules, which cannot be found by them otherwise."""
    if any(is_sharded(each) for group in optimizer.param_groups for each in group["params"]):
        reshard(filter(_is_sharded_module, instances_of(nn.Module)))


def _is_sharded_module(module: nn.Module) -> bool:
    return any(each.__name__ == "FSDPModule" for each in type(module).__mro__)


def reshard(modules: Iterable[Any]) -> None:
    """After a forward pass with no backward, FSDP2 keeps whole copies of some parameters in their place."""
    for module in modules:
        module.reshard()


def group_for(
    optimizer: torch.optim.Optimizer,
    model: nn.Module | None,
    modules: list[Any],
    given: dist.ProcessGroup | None,
    wrappers: list[nn.Module],
) -> dist.ProcessGroup | None:
    """Return the ranks that are one peer, if there are any. Raises for a layout that would train wrongly."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if given is not None and not isinstance(given, dist.ProcessGroup):
        raise TypeError(f"process_group must be one that this rank is in, such as dist.group.WORLD, not {given!r}")
    _refuse_other_sharding(optimizer, parameters)
    held = parameters if model is None else [*parameters, *model.parameters()]
    sharded: list[Any] = list(filter(is_sharded, held))
    if not sharded:
        if given is None:
            _refuse_ddp(wrappers)
        return given
    _check_sharding(optimizer, modules, sharded)
    mesh = sharded[0].device_mesh
    group = given or (mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD)
    ranks = sorted(dist.get_process_group_ranks(group))
    if any(sorted(each.mesh.flatten().tolist()) != ranks for each in {each.device_mesh for each in sharded}):
        raise ValueError(f"The parameters must all be spread over the ranks {ranks}. Pass theirs as process_group.")
    return group


def _refuse_other_sharding(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> None:
    if any(hasattr(each, "_fsdp_flattened") or hasattr(each, "_is_flat_param") for each in parameters):
        raise TypeError(f"The model is wrapped in FullyShardedDataParallel (FSDP1). {_SUPPORTED}")
    if any(hasattr(each, "ds_id") or hasattr(each, "_hp_mapping") for each in parameters):
        raise TypeError(f"The model is sharded by DeepSpeed ZeRO. {_SUPPORTED}")
    if any(type(each).__name__ == "ZeroRedundancyOptimizer" for each in members_of(optimizer)):
        raise TypeError(f"ZeroRedundancyOptimizer keeps each parameter's state on one rank only. {_SUPPORTED}")


def _check_sharding(optimizer: torch.optim.Optimizer, modules: list[Any], sharded: list[Any]) -> None:
    for placements in {each.placements for each in sharded}:
        kinds = [type(each).__name__ for each in placements]
        if not set(kinds[:-1]) <= {"Replicate"} or kinds[-1] not in ("Shard", "Replicate"):
            raise TypeError(f"A parameter is placed as {placements}, as under tensor parallelism. {_SUPPORTED}")
    if not modules:
        raise TypeError(f"The model has DTensors and no FSDP2 module, as under tensor parallelism. {_SUPPORTED}")
    for member in members_of(optimizer):
        if type(member).__module__.startswith(("torchao.", "bitsandbytes.")):
            raise TypeError(
                f"{type(member).__name__} quantises each shard's state by itself, so under FSDP2 it cannot be gathered "
                "for a joiner or a checkpoint. Use torch's own optimizer, or DDP."
            )
        if holder_of_state(member) is not member:
            raise TypeError(f"{type(member).__name__} wraps another optimizer, which is not supported under FSDP2.")


def _refuse_ddp(wrappers: list[nn.Module]) -> None:
    """The other ranks may never call `attach`, so to wait for them could hang."""
    if any(isinstance(each, DistributedDataParallel) and each.process_group.size() > 1 for each in wrappers):
        raise ValueError(
            "This model is in DistributedDataParallel, and only the rank that attaches would get the swarm's results. "
            "Call attach on every rank, with process_group=torch.distributed.group.WORLD."
        )
