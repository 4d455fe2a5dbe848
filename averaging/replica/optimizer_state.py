"""A trainer's whole state: how a donor lists it, and how a joiner checks and installs it."""

import functools
import itertools
from collections.abc import Collection
from typing import Any

import torch

from averaging.replica import param_groups, portable
from averaging.replica.joint import USUAL_ENTRIES, JointOptimizer, members_of, name_of
from averaging.replica.source import OptimizerSource
from averaging.tensors.devices import copy_all
from averaging.tensors.slots import AVERAGED, repeats_elements
from averaging.tensors.snapshot import is_finite
from averaging.transfer.state import OptimizerState

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg")
# Attributes that torch, GradScaler or a launcher has set, and that say nothing about the run.
_LOCAL_ATTRIBUTES = (*param_groups.LOCAL_OPTIONS, "_opt", "_warned", "_step_", "_accelerate", "grad_scale", "found_inf")


class MoreGroupsError(ValueError):
    """The donor has added a parameter group that this peer has not."""


class _Ids(list[int]):
    """torch searches a group's ids once for each tensor that it loads, which in a plain list takes quadratic time."""

    @functools.cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(self)

    def __contains__(self, item: object) -> bool:
        return item in self._members


def export(source: OptimizerSource) -> OptimizerState:
    """Raises UnsendableError."""
    optimizer = source.optimizer
    kind = name_of(optimizer)
    package = portable.package_of(optimizer)
    saved = optimizer.state_dict()
    is_usual = saved.keys() >= USUAL_ENTRIES  # a wrapper lays its state out as it likes
    # In a fixed order, so that equal states make equal snapshots.
    state = {key: _sorted(state) for key, state in _sorted(saved["state"]).items()} if is_usual else {}
    more = {key: value for key, value in saved.items() if not (is_usual and key in USUAL_ENTRIES)}
    tensors = source.shared_tensors()
    return OptimizerState(
        tensors=[tensor.detach() for tensor in tensors.values()],
        names=list(tensors),
        optimizer=kind,
        state=portable.encode(state, f"The state of {kind}", package),
        groups=param_groups.options_of(optimizer, saved["param_groups"] if is_usual else None),
        group_sizes=_group_sizes(optimizer),
        more=portable.encode(more, f"The state_dict of {kind}", package),
        attributes=portable.encode(_counters(optimizer), f"An attribute of {kind}"),
    )


def fits(source: OptimizerSource, name: str, own: torch.Tensor, theirs: object) -> bool:
    if not isinstance(theirs, torch.Tensor) or own.dtype != theirs.dtype:
        return False
    return own.shape == theirs.shape or source.may_resize(name)


def overwrite(own: list[torch.Tensor], theirs: list[torch.Tensor]) -> None:
    pairs = zip(own, theirs, strict=True)
    copy_all([each if each.shape == value.shape else each.resize_(value.shape) for each, value in pairs], theirs)


def validate(source: OptimizerSource, given: OptimizerState) -> None:
    """Raise ValueError unless `install` will succeed. The tensors may be on the meta device."""
    tensors = given.tensors
    if isinstance(source.optimizer, JointOptimizer):
        source.optimizer.order_like(given.more.get("places", ()))
    receivers = _receivers(source, given)
    for own, theirs in itertools.zip_longest(receivers.items(), tensors):
        if own is None or theirs is None:
            odd = min(receivers.keys() ^ given.names, default="")
            raise ValueError(f"it has {len(tensors)} tensors, and this peer has {len(receivers)}: only one has {odd}")
        name, tensor = own
        if not isinstance(theirs, torch.Tensor) or theirs.layout != torch.strided:
            raise ValueError(f"its {name} is not a dense tensor")
        if not fits(source, name, tensor, theirs):
            raise ValueError(f"{name} is {_kind(tensor)} here and {_kind(theirs)} there")
        if not tensor.is_contiguous() and repeats_elements(tensor):
            raise ValueError(f"{name} is an expanded view here, so it cannot be written")
    for name, their_name in itertools.zip_longest(receivers, given.names):
        if name != their_name:
            raise ValueError(f"where this peer has {name}, it has {their_name}")
    if given.optimizer != (kind := name_of(source.optimizer)):
        raise ValueError(f"it uses {given.optimizer}, and this peer uses {kind}")
    sizes = given.group_sizes
    has_options = len(given.groups) == len(sizes)
    if not (
        has_options and len(sizes) >= source.first_groups and sizes == _group_sizes(source.optimizer)[: len(sizes)]
    ):
        raise ValueError("its optimizer has other parameter groups")
    _check_moments(source, _renumbered(source, given))
    states = [state for state in given.state.values() if isinstance(state, dict)]
    statistics = [item for state in states for item in state.items() if isinstance(item[1], torch.Tensor)]
    for name, tensor in [*zip(given.names[: sum(sizes)], tensors, strict=False), *statistics]:
        if not tensor.is_meta and tensor.dtype in AVERAGED and not is_finite(tensor):
            raise ValueError(f"its {name} holds NaN or infinity")


@torch.no_grad()
def install(source: OptimizerSource, given: OptimizerState) -> None:
    """Load the optimizer's part of a state that has passed `validate`, or raise ValueError and change nothing."""
    if any(tensor.is_meta for tensor in given.tensors):
        raise ValueError("its tensors are on the meta device, so they have no values")
    optimizer = source.optimizer
    package = portable.package_of(optimizer)
    before = [(each, each.state, each.param_groups) for each in map(holder_of_state, members_of(optimizer))]
    copies: list[tuple[torch.Tensor, str, torch.Tensor]] = []
    try:
        own = optimizer.state_dict()
        more = portable.decode(given.more, package)
        counters = _counters_from(given.attributes, optimizer)
        if own.keys() >= USUAL_ENTRIES:
            theirs = param_groups.decoded(optimizer, given.groups)
            pairs = zip(own["param_groups"], theirs, strict=False)
            options = [ours | {key: each for key, each in other.items() if key not in ours} for ours, other in pairs]
            options += own["param_groups"][len(options) :]
            options = [{**group, "params": _Ids(group["params"])} for group in options]
            saved, copies = _in_own_memory(source, _decoded_state(source, given, own["state"]))
            optimizer.load_state_dict({**own, **more, "state": saved, "param_groups": options})
            _restore_precision_and_format(source, saved)
        else:
            optimizer.load_state_dict(more)
    except Exception as error:
        for holder, own_state, own_groups in before:
            holder.state = own_state
            holder.param_groups = own_groups
        raise ValueError(f"the optimizer refused the donor's state: {error!r}") from error
    for each in before:
        _keep_containers(*each)
    param_groups.set_options(optimizer, given.groups)
    _set_counters(optimizer, counters)
    source.has_trained = False
    copy_all([optimizer.state[parameter][key] for parameter, key, _ in copies], (value for *_, value in copies))


@torch.no_grad()
def install_tensors(source: OptimizerSource, given: OptimizerState, spared: Collection[str] = ()) -> None:
    own = source.shared_tensors()
    theirs = {name: each for name, each in zip(given.names, given.tensors, strict=True) if name not in spared}
    overwrite([own[name] for name in theirs], list(theirs.values()))


def global_state(source: OptimizerSource) -> dict[str, Any]:
    """Return what the optimizer keeps besides its options and its parameters' state, as `export` gives it."""
    given = export(source)
    loose = {key: each for key, each in given.state.items() if key not in range(len(source.parameters()))}
    return {"state": loose, "more": given.more, "attributes": given.attributes}


def load_global_state(source: OptimizerSource, theirs: dict[str, Any]) -> None:
    optimizer = source.optimizer
    package = portable.package_of(optimizer)
    more = portable.decode(theirs["more"], package)
    if more or theirs["state"]:
        before = [(each, each.state, each.param_groups) for each in map(holder_of_state, members_of(optimizer))]
        own = optimizer.state_dict()
        loose = portable.decode(theirs["state"], package, source.parameters()[0].device)
        usual = {**own, "state": {**own["state"], **loose}} if own.keys() >= USUAL_ENTRIES else {}
        optimizer.load_state_dict({**usual, **more})
        for each in before:
            _keep_containers(*each)
    _set_counters(optimizer, _counters_from(theirs["attributes"], optimizer))


def _group_sizes(optimizer: torch.optim.Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _receivers(source: OptimizerSource, given: OptimizerState) -> dict[str, torch.Tensor]:
    """Return our tensors in the donor's order. It lacks those of a parameter group that we have added before it."""
    own = source.receivers_for(given.names)
    sizes = _group_sizes(source.optimizer)
    theirs = given.group_sizes
    if len(theirs) > len(sizes) and theirs[: len(sizes)] == sizes:
        raise MoreGroupsError("its optimizer has more parameter groups. Call add_param_group as the others did")
    common = max(source.first_groups, len(theirs))
    added = source.listed_parameters().keys() - source.listed_parameters(common).keys()
    places = {name: index for index, name in enumerate(given.names)}
    names = [name for name in own if name in places or name not in added]
    is_same_set = places.keys() == set(names)
    return {name: own[name] for name in (given.names if is_same_set else names)}


def _renumbered(source: OptimizerSource, given: OptimizerState) -> dict[Any, Any]:
    """Return the donor's state by our numbers. It may list the parameters of a group in another order."""
    sizes = given.group_sizes
    own = {name: index for index, name in enumerate(source.listed_parameters(len(sizes)))}
    numbers = {index: own.get(name, -1) for index, name in enumerate(given.names[: sum(sizes)])}
    groups = [place for place, size in enumerate(sizes) for _ in range(size)]
    if moved := [(theirs, ours) for theirs, ours in numbers.items() if theirs != ours]:
        if any(ours < 0 or groups[theirs] != groups[ours] for theirs, ours in moved):
            raise ValueError("its optimizer has other parameter groups")
        if given.more and portable.package_of(source.optimizer):
            raise ValueError(f"its {given.optimizer} lists the parameters in another order")
    return {numbers.get(key, key): each for key, each in given.state.items()}


def _decoded_state(source: OptimizerSource, given: OptimizerState, own: dict[Any, Any]) -> dict[Any, Any]:
    """Odd values go to their parameter's device here, and tensors when they are loaded."""
    package = portable.package_of(source.optimizer)
    devices = {index: each.device for index, each in enumerate(source.parameters())}
    state = {key: each for key, each in own.items() if key in devices and key >= sum(given.group_sizes)}
    for key, entries in _renumbered(source, given).items():
        if key in devices and isinstance(entries, dict):
            state[key] = {
                name: each if isinstance(each, torch.Tensor) else portable.decode(each, package, devices[key])
                for name, each in entries.items()
            }
        else:
            state[key] = portable.decode(entries, package, devices[0])
    return state


def _counters(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Some optimizers count in attributes, which their `state_dict` leaves out. A later member's begin with dots."""
    return {
        "." * position + key: each
        for position, member in enumerate(members_of(optimizer))
        if portable.package_of(member)
        for key, each in vars(member).items()
        if not key.startswith(_LOCAL_ATTRIBUTES) and _is_numeric(each)
    }


def _set_counters(optimizer: torch.optim.Optimizer, counters: dict[str, Any]) -> None:
    for key, value in counters.items():
        name = key.lstrip(".")
        vars(members_of(optimizer)[len(key) - len(name)])[name] = value


def _is_numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, float | int) for each in value)
    return value is None or isinstance(value, float | int) or (type(value) is torch.Tensor and value.ndim == 0)


def _counters_from(theirs: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    device = optimizer.param_groups[0]["params"][0].device
    known: Collection[str] = _counters(optimizer)
    return {
        key: portable.decode(each, "", device) for key, each in theirs.items() if key in known and _is_numeric(each)
    }


def holder_of_state(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """A wrapper's groups are a property, and belong to the optimizer inside."""
    inner = [each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    return optimizer if "param_groups" in vars(optimizer) or not inner else holder_of_state(inner[0])


def _in_own_memory(
    source: OptimizerSource, saved: dict[Any, Any]
) -> tuple[dict[Any, Any], list[tuple[torch.Tensor, str, torch.Tensor]]]:
    """Put our own tensors in the place of like ones, so that the device never holds two states. List what to copy."""
    saved = dict(saved)
    copies = []
    for index, parameter in enumerate(source.parameters()):
        if not isinstance(saved.get(index), dict):
            continue
        own = source.optimizer.state.get(parameter, {})
        for key, value in saved[index].items():
            like = own.get(key)
            if type(like) is torch.Tensor and type(value) is torch.Tensor and like.ndim and _kind(like) == _kind(value):
                saved[index] = {**saved[index], key: like}
                copies.append((parameter, key, value))
    return saved, copies


def _check_moments(source: OptimizerSource, saved: dict[Any, Any]) -> None:
    """torch's optimizers load anything, and fail at their next step. Others' moments may have shapes of their own."""
    if not all(type(each).__module__.startswith("torch.optim") for each in members_of(source.optimizer)):
        return
    for index, (name, parameter) in enumerate(source.listed_parameters().items()):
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
        old.update(new | {key: each for key, each in old.items() if isinstance(each, torch.Tensor)})
    optimizer.state = state
    optimizer.param_groups = groups


def _restore_precision_and_format(source: OptimizerSource, saved: dict[Any, Any]) -> None:
    """load_state_dict casts every statistic to its parameter's dtype, and rebuilds whatever it can iterate over.

    Fused steps need the parameter's memory format.
    """
    for index, parameter in enumerate(source.parameters()):
        for key, value in saved.get(index, {}).items():
            loaded = source.optimizer.state[parameter].get(key)
            if key == "step" or loaded is None:
                continue
            if not (type(value) is torch.Tensor and isinstance(loaded, torch.Tensor)):
                source.optimizer.state[parameter][key] = value
            elif value.shape == parameter.shape and not parameter.is_contiguous() and value.is_contiguous():
                source.optimizer.state[parameter][key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            elif loaded.dtype != value.dtype:
                source.optimizer.state[parameter][key] = value.to(loaded.device)


def _sorted(mapping: Any) -> Any:
    return dict(sorted(mapping.items(), key=lambda item: str(item[0]))) if isinstance(mapping, dict) else mapping


def _kind(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
