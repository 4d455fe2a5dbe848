"""What has happened between two looks at a run, in words."""

from collections.abc import Iterator

from averaging.watching.summary import Departed, PeerStatus, RunStatus

_STATES = {
    "paused": "The organiser paused the run",
    "stopped": "The organiser stopped the run",
    "finished": "The run finished",
}


def changes(before: RunStatus, after: RunStatus) -> Iterator[tuple[str, bool]]:
    """Yield each event, and whether it is trouble."""
    earlier = {peer.id: peer for peer in before.peers}
    for peer in after.peers:
        if text := _change_of(earlier.get(peer.id), peer):
            yield f"{_label(peer)} {text}", peer.role == "silent"
    for gone in after.departures:
        how = f"was lost: {gone.cause}" if gone.cause else "finished and left" if gone.has_finished else "left"
        yield f"{_label(gone)} {how}", bool(gone.cause)
    at = "" if after.step is None else f" at step {after.step:,}"
    if after.state != before.state and after.state in _STATES:
        yield _STATES[after.state] + at, False
    elif after.state == "training" and before.state in ("paused", "stopped"):
        yield f"The run went on{at}", False
    if after.lr_scale != before.lr_scale and after.lineage:
        yield f"The learning rate is now {after.lr_scale:g} times the schedule's", False


def _change_of(before: PeerStatus | None, after: PeerStatus) -> str:
    if before is None:
        return "is joining" if after.state == "joining" else "joined"
    if (before.role == "silent") != (after.role == "silent"):
        return "does not answer" if after.role == "silent" else "answers again"
    if after.alone and not before.alone:
        return f"trains alone, because {after.alone}"
    if before.state != after.state and after.state == "behind":
        return "has fallen behind, and sits out"
    return "has loaded the run's state" if (before.state, after.state) == ("joining", "training") else ""


def _label(peer: PeerStatus | Departed) -> str:
    return f"{peer.name} ({peer.id})" if peer.name else peer.id
