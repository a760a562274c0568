"""What a launcher tells its ranks. It needs no torch, so a lone command stays quick to refuse."""

import os


def launched_size() -> int | None:
    """The number of ranks, if `torchrun` or a launcher like it started this process."""
    given = all(name in os.environ for name in ("MASTER_ADDR", "RANK", "WORLD_SIZE"))
    return int(os.environ["WORLD_SIZE"]) if given else None
