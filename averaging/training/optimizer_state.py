"""A trainer's whole state: how a donor lists it, and how a joiner checks and installs it."""

import copy
import itertools
from typing import Any

import torch

from averaging.engine.state.image import State
from averaging.strategies.schedule import set_option
from averaging.tensors.average import write
from averaging.tensors.slots import FLOATS, repeats_elements
from averaging.tensors.snapshot import is_finite
from averaging.training.source import OptimizerSource

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg")
_LOCAL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")  # they suit one machine, not the run


def export(source: OptimizerSource) -> tuple[dict[str, Any], list[torch.Tensor]]:
    saved = source.optimizer.state_dict()
    metadata = {
        "optimizer": type(source.optimizer).__name__,
        "names": list(source.shared_tensors()),
        # In a fixed order, so that equal states make equal snapshots.
        "state": {key: _sorted(state) for key, state in _sorted(saved["state"]).items()},
        "groups": [{key: group[key] for key in group if key not in _LOCAL_OPTIONS} for group in saved["param_groups"]],
        "group_sizes": [len(group["params"]) for group in saved["param_groups"]],
    }
    return metadata, [tensor.detach() for tensor in source.shared_tensors().values()]


def group_options(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return copy.deepcopy([{key: group[key] for key in group if key not in _LOCAL_OPTIONS} for group in groups])


def set_group_options(optimizer: torch.optim.Optimizer, options: list[dict[str, Any]]) -> None:
    if len(options) != len(optimizer.param_groups):
        raise ValueError("its optimizer has other parameter groups")
    for group, theirs in zip(optimizer.param_groups, options, strict=True):
        for key in theirs.keys() - _LOCAL_OPTIONS:
            set_option(group, key, theirs[key])


def validate(source: OptimizerSource, state: State) -> None:
    """Raise ValueError unless `install` will succeed. The tensors may be on the meta device."""
    metadata, tensors = state
    match metadata:
        case {
            "optimizer": str(),
            "state": dict(),
            "groups": list(),
            "group_sizes": list(),
            "step": int(),
            "names": list(),
        }:
            pass
        case _:
            raise ValueError("its state is not that of a TrainingAverager")
    for own, theirs in itertools.zip_longest(source.shared_tensors().items(), tensors):
        if own is None or theirs is None:
            raise ValueError(f"it has {len(tensors)} tensors, and this peer has {len(source.shared_tensors())}")
        name, tensor = own
        if not isinstance(theirs, torch.Tensor) or theirs.layout != torch.strided:
            raise ValueError(f"its {name} is not a dense tensor")
        if (tensor.shape, tensor.dtype) != (theirs.shape, theirs.dtype):
            raise ValueError(f"{name} is {_kind(tensor)} here and {_kind(theirs)} there")
        if not tensor.is_contiguous() and repeats_elements(tensor):
            raise ValueError(f"{name} is an expanded view here, so it cannot be written")
    for name, their_name in itertools.zip_longest(source.shared_tensors(), metadata["names"]):
        if name != their_name:
            raise ValueError(f"where this peer has {name}, it has {their_name}")
    if metadata["optimizer"] != (kind := type(source.optimizer).__name__):
        raise ValueError(f"it uses {metadata['optimizer']}, and this peer uses {kind}")
    sizes = [len(group["params"]) for group in source.optimizer.param_groups]
    groups = metadata["groups"]
    if metadata["group_sizes"] != sizes or len(groups) != len(sizes) or not all(type(each) is dict for each in groups):
        raise ValueError("its optimizer has other parameter groups")
    _check_moments(source, metadata["state"])
    states = [state for state in metadata["state"].values() if isinstance(state, dict)]
    statistics = [item for state in states for item in state.items() if isinstance(item[1], torch.Tensor)]
    for name, tensor in [*zip(source.named_parameters(), tensors, strict=False), *statistics]:
        if not tensor.is_meta and tensor.dtype in FLOATS and not is_finite(tensor):
            raise ValueError(f"its {name} holds NaN or infinity")


@torch.no_grad()
def install(source: OptimizerSource, state: State) -> None:
    """Load the state whole, or raise ValueError and change nothing."""
    validate(source, state)
    metadata, tensors = state
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("its tensors are on the meta device, so they have no values")
    optimizer = source.optimizer
    own_groups = optimizer.state_dict()["param_groups"]
    groups = [
        {**own, **{key: value for key, value in theirs.items() if key not in _LOCAL_OPTIONS}}
        for own, theirs in zip(own_groups, metadata["groups"], strict=True)
    ]
    before = optimizer.state, optimizer.param_groups
    try:
        saved, copies = _in_own_memory(source, metadata["state"])
        optimizer.load_state_dict({"state": saved, "param_groups": groups})
        _restore_precision_and_format(source, saved)
    except Exception as error:
        optimizer.state, optimizer.param_groups = before
        raise ValueError(f"the optimizer refused the donor's state: {error!r}") from error
    _keep_containers(optimizer, *before)
    source.has_trained = False
    for parameter, key, value in copies:
        write(optimizer.state[parameter][key], value)
    for own, theirs in zip(source.shared_tensors().values(), tensors, strict=True):
        write(own, theirs)


def _in_own_memory(
    source: OptimizerSource, saved: dict[Any, Any]
) -> tuple[dict[Any, Any], list[tuple[torch.Tensor, str, torch.Tensor]]]:
    """Put our own tensors in the place of like ones, so that the device never holds two states. List what to copy."""
    saved = dict(saved)
    copies = []
    for index, parameter in enumerate(source.parameters()):
        own = source.optimizer.state.get(parameter, {})
        for key, value in saved[index].items() if isinstance(saved.get(index), dict) else ():
            like = own.get(key)
            if (
                type(like) is torch.Tensor
                and isinstance(value, torch.Tensor)
                and like.ndim
                and _kind(like) == _kind(value)
            ):
                saved[index] = {**saved[index], key: like}
                copies.append((parameter, key, value))
    return saved, copies


def _check_moments(source: OptimizerSource, saved: dict[Any, Any]) -> None:
    """torch's optimizers load anything, and fail at their next step. Others' moments may have shapes of their own."""
    if not type(source.optimizer).__module__.startswith("torch.optim"):
        return
    for index, (name, parameter) in enumerate(source.named_parameters().items()):
        state = saved.get(index, {})
        if not isinstance(state, dict):
            raise ValueError(f"its optimizer's state for {name} is malformed")
        for key in _MOMENTS:
            if state.get(key) is not None and getattr(state[key], "shape", None) != parameter.shape:
                raise ValueError(f"its {key} does not have the shape of {name}")


def _keep_containers(optimizer: torch.optim.Optimizer, state: Any, groups: list[dict[str, Any]]) -> None:
    """load_state_dict replaces the state and the groups, but a wrapper such as SAM shares the old ones."""
    if optimizer.state is not state:
        state.clear()
        state.update(optimizer.state)
    for old, new in zip(groups, optimizer.param_groups, strict=True):
        old.update(new)
    optimizer.state = state
    optimizer.param_groups = groups


def _restore_precision_and_format(source: OptimizerSource, saved: dict[Any, Any]) -> None:
    """load_state_dict casts every statistic to its parameter's dtype, and fused steps need its memory format."""
    for index, parameter in enumerate(source.parameters()):
        for key, value in saved.get(index, {}).items():
            loaded = source.optimizer.state[parameter].get(key)
            if not (isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor)) or key == "step":
                continue
            if value.shape == parameter.shape and not parameter.is_contiguous() and value.is_contiguous():
                source.optimizer.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif loaded.dtype != value.dtype:
                source.optimizer.state[parameter][key] = value.to(loaded.device)


def _sorted(mapping: Any) -> Any:
    return dict(sorted(mapping.items(), key=lambda item: str(item[0]))) if isinstance(mapping, dict) else mapping


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
