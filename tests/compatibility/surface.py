"""Lists what programs may rely on: names, arguments with their places and defaults, flags and the fields of JSON."""

import importlib
import inspect

import msgspec

from averaging.cli import main
from averaging.watching.summary import PeerStatus, Round, RunStatus

PACKAGES = [
    "averaging",
    "averaging.testing",
    "averaging.strategies",
    "peers",
]
CALLBACKS = ["averaging.integrations.lightning", "averaging.integrations.transformers"]
MADE_BY_US = {"Attachment", "RoundResult", "Peer", "PeerProcess", "PeerFailedError"}  # never by a user


def surface():
    lines = {line for name, command in main.commands.items() for line in _command(name, command)}
    for record in (RunStatus, PeerStatus, Round):
        lines |= {f"status --json {record.__name__}.{field.encode_name}" for field in msgspec.structs.fields(record)}
    for package in [*PACKAGES, *CALLBACKS]:
        module = importlib.import_module(package)
        for name in ["PeermeanCallback"] if package in CALLBACKS else module.__all__:
            is_alias = package != "averaging" and name in importlib.import_module("averaging").__all__
            public = getattr(module, name)
            lines |= {f"{package}.{name}"} if is_alias else set(_object(f"{package}.{name}", public))
    return lines


def _command(name, command):
    yield f"peermean {name}"
    for parameter in command.params:
        yield from (f"peermean {name} {flag}" for flag in parameter.opts)


def _object(path, public):
    yield path
    if inspect.isfunction(public):
        yield from _arguments(path, public)
    if not inspect.isclass(public):
        return
    if issubclass(public, Exception):
        yield from (f"{path} is a {base.__name__}" for base in public.__mro__[1:-2])
    for name, member in inspect.getmembers(public):
        owner = next((base for base in public.__mro__ if name in vars(base)), object)
        if not owner.__module__.startswith(("averaging", "peers")):
            continue
        if name == "__init__" and public.__name__ not in MADE_BY_US:
            yield from _arguments(path, member)
        elif name[0] != "_" or name in ("__enter__", "__exit__"):
            yield from _object(f"{path}.{name}", member if inspect.isfunction(member) else None)


def _arguments(path, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self" or each.name[0] == "_":
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({each.kind.description})"
            continue
        where = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
        yield f"{path}({where}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"
        yield f"{path}({where}{each.name})"  # one that was required may gain a default
