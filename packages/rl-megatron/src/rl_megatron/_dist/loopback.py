"""Keeping ranks that share one host off the network.

gloo listens on the address of the host's name, and asks nothing of whoever connects.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

ADDRESS = "127.0.0.1"
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_INTERFACE = "lo"


def gloo_environment() -> dict[str, str]:
    """The variables for such ranks, unless the user has named an interface."""
    return {} if INTERFACE_VARIABLE in os.environ else {INTERFACE_VARIABLE: _INTERFACE}


@contextmanager
def making_groups(world_size: int) -> Iterator[None]:
    """A lone rank is the caller's process, whose later jobs may span hosts. So this is undone."""
    added = gloo_environment() if world_size == 1 else {}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
