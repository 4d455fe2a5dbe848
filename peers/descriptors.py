"""File descriptors, of which each link takes one. A process that runs out of them can neither accept nor save."""

import contextlib
import os
import resource


def free() -> int:
    """Return how many more this process may open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return (limit if limit != resource.RLIM_INFINITY else 1 << 30) - len(os.listdir("/dev/fd"))
    except OSError:  # the listing takes one too
        return 0


def raise_limit() -> None:
    """Allow as many as the system does. Only our own commands call this, because the library is a guest."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS says that there is no limit, and has one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
