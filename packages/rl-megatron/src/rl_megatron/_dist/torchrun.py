"""What a launcher tells its ranks. It needs no torch, so a lone command stays quick to refuse."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def launched_size() -> int | None:
    """The number of ranks, if `torchrun` or a launcher like it started this process."""
    given = all(name in os.environ for name in ("MASTER_ADDR", "RANK", "WORLD_SIZE"))
    return int(os.environ["WORLD_SIZE"]) if given else None


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def has_all_ranks() -> bool:
    """Whether all of torchrun's ranks on this host are alive, so it has no cause to restart."""
    with suppress(psutil.Error, KeyError):
        ranks = psutil.Process(os.getppid()).children()
        alive = sum(x.status() != psutil.STATUS_ZOMBIE and not _is_helper(x) for x in ranks)
        return alive >= int(os.environ["LOCAL_WORLD_SIZE"])
    return False


def _is_helper(process: psutil.Process) -> bool:
    """`multiprocessing` starts one beside the ranks of `--run-path`."""
    return "multiprocessing.resource_tracker" in " ".join(process.cmdline())


def remember_stop(number: int) -> None:
    """Leave word for the next attempt that this one was stopped by a signal.

    `torchrun --max-restarts` starts its ranks again after any status but 0, and 0 would say that
    the run is complete.
    """
    if marker := _stop_marker(attempts_ago=0):
        with suppress(OSError):
            marker.with_suffix(f".{number}").touch()


def earlier_stop() -> int | None:
    """The signal that stopped this job's previous attempt, if one did."""
    marker = _stop_marker(attempts_ago=1)
    found = marker.parent.glob(f"{marker.name}.*") if marker else ()
    return next((int(path.suffix[1:]) for path in found), None)


def _stop_marker(attempts_ago: int) -> Path | None:
    """It lies among torchrun's own files, which last as long as the job does on this host."""
    error_file = Path(
        os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    )  # .../attempt_N/RANK/error.json
    attempt = error_file.parent.parent
    if not (number := attempt.name.removeprefix("attempt_")).isdecimal():
        return None
    return attempt.with_name(f"attempt_{int(number) - attempts_ago}") / "rl-megatron-stopped"
