"""What can go wrong below the averager."""


class NodeError(RuntimeError):
    """This node could not start, or has stopped working."""


class BootstrapError(NodeError):
    """None of the initial peers answered."""


class ShutDownError(NodeError):
    """Its owner has stopped it, or the process is ending."""


class LinkError(ConnectionError):
    """A connection to one peer failed, or the peer broke the rules of the link."""


def no_answer(failures: dict[str, str]) -> BootstrapError:
    causes = "; ".join(f"{address}: {failure}" for address, failure in failures.items())
    return BootstrapError(
        f"None of the initial peers answered. Check that one is running and that its port is open. {causes}"
    )


def duplicate_identity(peer_id: object) -> NodeError:
    return NodeError(
        f"Duplicate identity: another running node already has the peer id {peer_id}. "
        "Give every node its own identity file."
    )
