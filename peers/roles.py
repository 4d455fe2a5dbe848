"""What a peer says about itself when a link opens."""

import enum

import msgspec

PROTOCOL_VERSION = 4  # covers everything that travels on a link


class Role(enum.Enum):
    MEMBER = 0
    ASSISTANT = 1  # helps the members, and relays between those that cannot reach each other
    OBSERVER = 2  # only asks, and nobody waits for it
    KEEPER = 3  # stores and serves the state, and takes no part in rounds


class Departure(enum.Enum):
    GOODBYE = enum.auto()
    CLOSED = enum.auto()  # its process has probably died
    SILENT = enum.auto()  # it, or we, may only be cut off


class Profile(msgspec.Struct, frozen=True, array_like=True):
    role: Role = Role.MEMBER
    listens: bool = True
    keeps: bool = False  # an assistant may be a keeper too
    punches: bool = False  # other members may learn its address
    is_caller: bool = False  # an observer that has come for the server alone, and needs no relay
