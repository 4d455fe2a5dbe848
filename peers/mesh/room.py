"""How many more links a peer can hold. Members are turned away first, so that the organiser can still get in.

What is kept spare grows with the links, so that a process with few descriptors still gets some.
"""

from peers import descriptors
from peers.limits import MAX_LINKS, SPARE_DESCRIPTORS, SPARE_LINKS
from peers.roles import Role


def has_room_to_answer(links: int, waiting: int) -> bool:
    """Each stream that waits for its handshake holds a descriptor. A whole run arrives when its server restarts."""
    return waiting < MAX_LINKS and descriptors.free() > min(SPARE_DESCRIPTORS, links + waiting) // 2


def room_for(role: Role, links: int, opening: int, waiting: int) -> int:
    """`opening` links have yet to take their descriptor, and `waiting` streams will give theirs back."""
    room = min(MAX_LINKS - links, descriptors.free() + waiting - min(SPARE_DESCRIPTORS, links)) - opening
    return room - min(SPARE_LINKS, links // 4) if role is Role.MEMBER else room
