"""How a model lies on its ranks: which layouts are supported, and which part of a tensor each rank holds."""

import functools
import gc
import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from averaging.replica.joint import members_of
from averaging.replica.optimizer_state import holder_of_state

logger = logging.getLogger(__name__)

_SUPPORTED = "Only DDP and FSDP2 (fully_shard) are supported."


def is_sharded(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor") or sys.modules.get("torch.distributed._tensor")  # slow to load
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


def sharded_modules(optimizer: torch.optim.Optimizer, model: nn.Module | None) -> list[Any]:
    """Return FSDP2's modules around these parameters. Nothing on a parameter leads to them."""
    trained = {each for group in optimizer.param_groups for each in group["params"]}
    if model is None and not any(map(is_sharded, trained)):
        return []
    candidates = gc.get_objects() if model is None else model.modules()
    kinds: Callable[[type], bool] = functools.cache(
        lambda kind: any(each.__name__ == "FSDPModule" for each in kind.__mro__)
    )
    modules = [each for each in candidates if kinds(type(each))]
    reshard(modules)
    return [each for each in modules if model is not None or not trained.isdisjoint(each.parameters())]


def reshard(modules: Iterable[Any]) -> None:
    """After a forward pass with no backward, FSDP2 keeps whole copies of some parameters in their place."""
    for module in modules:
        module.reshard()


def group_for(
    optimizer: torch.optim.Optimizer, model: nn.Module | None, modules: list[Any], given: dist.ProcessGroup | None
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
            _warn_of_ddp(parameters)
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
        if holder_of_state(member) is not member:
            raise TypeError(f"{type(member).__name__} wraps another optimizer, which is not supported under FSDP2.")


def _warn_of_ddp(parameters: Iterable[torch.Tensor]) -> None:
    """The wrapper is seldom what `attach` is given, and nothing on a parameter leads to it."""
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    trained = set(parameters)
    if any(each.process_group.size() > 1 and not trained.isdisjoint(each.parameters()) for each in wrappers):
        logger.warning(
            "This model is in DistributedDataParallel, and only the rank that attaches gets the swarm's results. "
            "Call attach on every rank, with process_group=torch.distributed.group.WORLD."
        )
