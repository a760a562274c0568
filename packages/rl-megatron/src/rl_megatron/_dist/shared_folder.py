"""Whether all hosts see one folder. Otherwise a checkpoint would lack the other hosts' parts."""

import socket
import time
import uuid
from pathlib import Path

from rl_megatron._dist.agree import on_first_rank, together
from rl_megatron._errors import InputError
from rl_megatron._files import scratch, writing

_PATIENCE_SECONDS = 60.0  # how long NFS may go on believing that a path does not exist


def check_shared(folder: Path) -> None:
    """Make the folder, and raise on every rank unless each sees a file that rank 0 puts there."""
    # A new name each time, so that no host can find the probe of an earlier run on its own disk.
    probe = scratch(folder / "probe", on_first_rank(lambda: uuid.uuid4().hex))

    def create() -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()

    def find() -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not probe.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"{folder}: {socket.gethostname()} does not see what rank 0 writes there; "
                    "it must be on a file system that all hosts share"
                )
            time.sleep(0.1)

    on_first_rank(create)
    try:
        together(find)
    finally:
        probe.unlink(missing_ok=True)
