"""Checks on what users pass in, with errors that name the argument."""

import logging
import math
import operator
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from averaging.limits import MAX_METRICS, MAX_NAME, MAX_PEER_NAME
from averaging.protocol.wire.messages import AveragingMode

logger = logging.getLogger(__name__)
T = TypeVar("T")


def number(value: Any, name: str) -> float:
    """Accept a Python, NumPy or torch number."""
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"{name} must be a single number, not {value!r}") from None


def amount(value: Any, name: str) -> float:
    checked = number(value, name)
    if not 0 <= checked < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but it is {checked}")
    return checked


def positive(value: Any, name: str) -> float:
    if not (checked := amount(value, name)):
        raise ValueError(f"{name} must be above 0")
    return checked


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip() for name in ([value] if isinstance(value, str) else value)))


def seconds(value: Any, name: str) -> float | None:
    """None and infinity both mean no limit."""
    return None if value is None or number(value, name) == math.inf else amount(value, name)


def count(value: Any, name: str, least: int = 1) -> int:
    try:
        checked = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if checked < least:
        raise ValueError(f"{name} must be at least {least}, but it is {checked}")
    return checked


def group_sizes(least: Any, target: Any) -> tuple[int, int | None]:
    least = count(least, "min_group_size")
    if target is not None and count(target, "target_group_size") < least:
        raise ValueError(f"target_group_size ({target}) is below min_group_size ({least}), so no group could form")
    return least, None if target is None else int(target)


def run_name(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    if not 0 < len(value.strip()) <= MAX_NAME:
        raise ValueError(f"{name} must have 1 to {MAX_NAME} characters")
    return value.strip()


def peer_name(value: Any, name: str) -> str:
    """Spaces and the way that accents were typed make no other name."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    plain = " ".join(unicodedata.normalize("NFC", value).split())
    if not 0 < len(plain) <= MAX_PEER_NAME or any(unicodedata.category(each) in ("Cc", "Cs") for each in plain):
        raise ValueError(f"{name} must have 1 to {MAX_PEER_NAME} characters, and no control character")
    return plain


def mode_of(client_mode: bool | None, auxiliary: bool, node_is_client: bool, never_listens: bool) -> AveragingMode:
    client_mode = never_listens if client_mode is None else client_mode
    if never_listens and not client_mode:
        raise ValueError("client_mode=False needs a node that accepts connections, and this one is in client mode")
    if auxiliary and (client_mode or node_is_client):
        raise ValueError("An auxiliary peer must accept connections, so it cannot be in client mode")
    return AveragingMode.CLIENT if client_mode else AveragingMode.AUX if auxiliary else AveragingMode.NODE


def listener(on_round: Callable[[T], object] | None) -> Callable[[T], None]:
    """A logger that fails must not cost a round, so its errors are only logged."""
    if on_round is not None and not callable(on_round):
        raise TypeError(f"on_round must be a function that takes a RoundResult, not {on_round!r}")

    def call(result: T) -> None:
        try:
            if on_round is not None:
                on_round(result)
        except Exception:
            logger.exception("on_round raised, and training goes on")

    return call


def metric_pairs(metrics: Mapping[str, Any] | None) -> tuple[tuple[str, float], ...]:
    if metrics is None:
        return ()
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must map names to numbers, such as {{'loss': 0.3}}, not {metrics!r}")
    if len(metrics) > MAX_METRICS:
        raise ValueError(f"There are {len(metrics)} metrics, and the limit is {MAX_METRICS}")
    return tuple(
        (run_name(name, "A metric's name"), number(value, f"metrics[{name!r}]")) for name, value in metrics.items()
    )
