"""What a peer says about itself when a link opens."""

import enum

import msgspec


class Role(enum.Enum):
    MEMBER = 0
    ASSISTANT = 1  # helps the members, and relays between those that cannot reach each other
    OBSERVER = 2  # only asks, and nobody waits for it


class Profile(msgspec.Struct, frozen=True, array_like=True):
    role: Role = Role.MEMBER
    listens: bool = True
