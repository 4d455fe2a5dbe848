"""How peers and saved states tell that they mean the same strategy or codec."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, ClassVar

from averaging.limits import MAX_NAME

_PLAIN = (bool, int, float, str, type(None))


class Named:
    name: ClassVar[str]
    version: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)  # a subclass must not pass for its parent

    def settings(self) -> dict[str, Any]:
        """Return what all peers must agree on, as numbers, strings and lists of them.

        The default is the fields of a dataclass, or else the plain attributes whose names have no underscore in front.
        """
        if dataclasses.is_dataclass(self):
            return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in vars(self).items() if name[0] != "_" and _is_plain(value)}


def settings_of(named: Named) -> dict[str, Any]:
    """Raises TypeError for a setting that could not be compared or saved."""
    settings = named.settings()
    for name, value in settings.items():
        if not _is_plain(value):
            raise TypeError(
                f"The setting {name} of {named.name} is a {type(value).__name__}, which peers cannot compare. "
                "Override settings() to return numbers, strings and lists of them."
            )
    return {name: _with_lists(value) for name, value in settings.items()}


def describe(name: str, version: int, settings: Mapping[str, Any]) -> str:
    """Return a short text that is equal exactly where the arguments are."""
    listed = ", ".join(f"{key}={_whole(value)!r}" for key, value in sorted(settings.items()))
    text = f"{name}({listed})" if listed else name
    if version != 1:
        text += f", version {version}"
    if len(text) <= MAX_NAME:
        return text
    ending = f"... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return text[: MAX_NAME - len(ending)] + ending


def description_of(named: Named) -> str:
    return describe(named.name, named.version, settings_of(named))


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else type(value) in _PLAIN


def _with_lists(value: object) -> object:
    return list(map(_with_lists, value)) if isinstance(value, list | tuple) else value


def _whole(value: object) -> object:
    """One peer may have typed 1 where another typed 1.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
