"""A folder that the ranks write together, and that appears whole or not at all."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch.distributed as dist

from rl_megatron._dist.agree import from_all, on_first_rank, together
from rl_megatron._errors import RunError
from rl_megatron._files import check_swappable, checksum, flush, start_folder, writing
from rl_megatron._files.ledger import Kind, check_room, publish

# Each of this rank's files by name, as a function that writes it to a path without other ranks.
Files = Mapping[str, Callable[[Path], object]]
# Each file's size and checksum.
Listing = dict[str, tuple[int, int]]


def write_folder(
    folder: Path,
    kind: Kind,
    files: Files,
    group: dist.ProcessGroup | None = None,
    seal: Callable[[Path, Listing], object] | None = None,
    *,
    may_refuse: bool = True,
) -> None:
    """All ranks call it, over `group`. With `seal`, rank 0 adds a last file about the others.

    A folder with someone else's weights is refused. A run has checked that before its first step,
    and must not lose its work now, so without `may_refuse` they are moved aside.
    """

    def start() -> Path:
        if may_refuse:
            check_room(folder, kind)
            check_swappable(folder)
        return start_folder(folder)

    staging = on_first_rank(start, group)

    def write_own() -> Listing:
        with writing(folder):
            for name, write in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                write(staging / name)
                # safetensors makes files that only their owner can read.
                (staging / name).chmod(staging.stat().st_mode & 0o666)
                flush(staging / name)
            paths = {name: staging / name for name in (files if seal else ())}
            return {name: (path.stat().st_size, checksum(path)) for name, path in paths.items()}

    def finish(listings: list[Listing]) -> None:
        if seal is not None:
            with writing(folder):
                seal(staging, dict(sorted(item for one in listings for item in one.items())))
        publish(staging, folder, kind)

    try:
        # The swap waits for this exchange, so it never shows a folder that lacks a rank's files.
        listings = from_all(together(write_own, group), group)
        on_first_rank(lambda: finish(listings), group)
    except RunError:
        shutil.rmtree(staging, ignore_errors=True)  # on a full disk, give the room back
        raise
