"""An optimizer's odd values as plain ones, which can be sent, and saved under `weights_only`.

Decoding imports nothing and calls no constructor. It builds only tensor subclasses, enums, and plain objects of the
optimizer's own package, of classes that are already loaded.
"""

import collections
import enum
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from averaging.replica.joint import members_of
from averaging.transfer.image import DTYPES

KIND = "peermean:kind"


class UnsendableError(TypeError):
    def __init__(self, where: str, what: str) -> None:
        super().__init__(
            f"{where} is {what}, which cannot be sent to a peer that joins. "
            "Keep it outside the optimizer, scheduler and model, or store it as tensors and plain values."
        )


def package_of(optimizer: torch.optim.Optimizer) -> str:
    """Return those of its members, other than torch, with spaces between."""
    return " ".join({type(each).__module__.partition(".")[0] for each in members_of(optimizer)} - {"torch"})


def check_tensor(tensor: torch.Tensor, where: str) -> None:
    if tensor.dtype not in DTYPES.values():
        raise UnsendableError(where, f"a tensor of {tensor.dtype}")


def encode(value: Any, where: str, package: str = "") -> Any:
    """Tensors stay live. `where` names the value in an `UnsendableError`."""
    try:
        return _encode(value, where, package)
    except RecursionError:
        raise UnsendableError(where, "an object that contains itself") from None


def _encode(value: Any, where: str, package: str) -> Any:
    def inner(item: Any) -> Any:
        return _encode(item, where, package)

    def entries(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        if odd := [key for key in mapping if not isinstance(key, str | int | float | tuple | np.integer)]:
            raise UnsendableError(where, f"a dict with a {type(odd[0]).__name__} as a key")
        return {inner(key): _encode(each, f"{where}[{key!r}]", package) for key, each in mapping.items()}

    kind = type(value)
    match value:
        case enum.Enum():
            return {KIND: "enum", "class": _name_of(kind), "name": value.name}
        case np.generic():
            return inner(value.item())
        case None | bool() | int() | float() | str() | bytes():
            return value
        case complex():
            return {KIND: "complex", "parts": [value.real, value.imag]}
        case torch.Tensor() if hasattr(value, "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            parts = [entries({name: getattr(value, name) for name in names}), inner(context)]
            return {KIND: "tensor", "class": _name_of(kind), "parts": [*parts, list(value.shape), list(value.stride())]}
        case torch.Tensor() if package and value.ndim > 1 and value.mT.is_contiguous() and not value.is_contiguous():
            return {KIND: "transposed", "tensor": inner(value.mT)}  # as LAPACK leaves it. Products round by layout.
        case torch.Tensor():
            check_tensor(value, where)
            return value
        case np.ndarray() if value.dtype.name in DTYPES:
            return {KIND: "array", "tensor": torch.from_numpy(value.copy())}
        case torch.dtype():
            return {KIND: "dtype", "name": str(value).removeprefix("torch.")}
        case torch.device():
            return {KIND: "device"}
        case torch.Size():
            return {KIND: "size", "items": list(value)}
        case collections.deque():
            return {KIND: "deque", "items": inner(list(value)), "length": value.maxlen}
        case set() | frozenset():
            return {KIND: "set", "items": inner(sorted(value, key=repr))}
        case Mapping():
            return entries(value)
        case list():
            return [inner(each) for each in value]
        case tuple():
            return tuple(inner(each) for each in value)
    if _is_plain_class(kind, package) and hasattr(value, "__dict__"):
        return {KIND: "object", "class": _name_of(kind), "attributes": entries(vars(value))}
    raise UnsendableError(where, f"a {kind.__name__}")


def decode(value: Any, package: str = "", device: torch.device | None = None) -> Any:
    """Tensors go to `device`, and a device that was encoded becomes that one. Malformed input may raise anything."""
    if isinstance(value, torch.Tensor):
        return value.to(device or value.device)
    if type(value) in (list, tuple):
        return type(value)(decode(each, package, device) for each in value)
    if not isinstance(value, dict):
        return value
    value = {key: decode(each, package, device) for key, each in value.items()}
    match value.get(KIND):
        case None:
            return value
        case "complex":
            return complex(*value["parts"])
        case "transposed":
            return value["tensor"].mT
        case "array":
            return value["tensor"].cpu().numpy()
        case "dtype" if isinstance(dtype := vars(torch).get(value["name"]), torch.dtype):
            return dtype
        case "device":
            return device or torch.device("cpu")
        case "size":
            return torch.Size(value["items"])
        case "deque":
            return collections.deque(value["items"], value["length"])
        case "set":
            return set(value["items"])
        case "enum" if issubclass(kind := _loaded_class(value["class"]), enum.Enum):
            return kind[value["name"]]
        case "tensor" if issubclass(kind := _loaded_class(value["class"]), torch.Tensor):
            return kind.__tensor_unflatten__(*value["parts"])  # type: ignore[attr-defined]
        case "object" if _is_plain_class(kind := _loaded_class(value["class"]), package):
            made: object = object.__new__(kind)
            vars(made).update(value["attributes"])
            return made
    raise ValueError(f"it holds a {value.get('class', value[KIND])}, which this peer does not build")


def _is_plain_class(kind: type, package: str) -> bool:
    is_own = kind.__module__.partition(".")[0] in package.split() and "<locals>" not in kind.__qualname__
    return is_own and not (hasattr(kind, "__del__") or issubclass(kind, torch.optim.Optimizer | torch.nn.Module))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _loaded_class(name: str) -> type:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        raise ValueError(f"it holds a {name}, and this peer has no such class")
    return found
