"""A run's output folder. One rank writes it."""

import errno
import fcntl
import re
from pathlib import Path
from typing import IO

from rl_megatron._config import TrainerConfig
from rl_megatron._config.files import changed_settings, dump_config
from rl_megatron._errors import InputError
from rl_megatron._files import (
    being_replaced,
    flush,
    put_back,
    remove_folder,
    remove_scratch,
    replace_text,
    writing,
)
from rl_megatron._store.keeping import Keeping
from rl_megatron._store.manifest import MANIFEST, saved_steps

_LOGS = ("metrics.jsonl", "samples.jsonl")
_FOLDERS = ("hf", "adapter", "tensorboard")
_RESULTS = (*_LOGS, "checkpoints", *_FOLDERS)
_CONFIG = "resolved.toml"
# Exists until a run's first save is whole, and names the checkpoint that it began from, if any.
_UNSAVED = ".unsaved"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.model = self.path / "hf"
        self._lock: IO[str] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The whole checkpoints, oldest first."""
        return list(saved_steps(self.path / "checkpoints").values())

    def starting_point(self, resume: bool | str | Path, overwrite: bool) -> Path | None:
        """The checkpoint to go on from, if any. Refuses to disturb another run; writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path}: this is a file, not a folder")
        if resume and overwrite and self.is_own(resume):
            raise InputError("--resume keeps this run and --overwrite discards it; give only one")
        if resume and self.is_own(resume):
            return self._own_starting_point(resume)
        if not overwrite and self._has_results():
            raise InputError(
                f"--out {self.path} already holds a run. Go on with --resume, discard it with "
                "--overwrite, or choose another folder"
            )
        return None if isinstance(resume, bool) else find_checkpoint(resume)

    def lock(self) -> None:
        """Keep other processes out, until `close` or this one's death."""
        with writing(self.path):
            self._lock = (self.path / ".lock").open("a")
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # else the file system has no locks
                raise InputError(f"--out {self.path}: another run is writing there now") from None
        with writing(self.path):
            put_back(self.path / "checkpoints")

    def begin(self, config: TrainerConfig, checkpoint: Path | None, step: int) -> list[str]:
        """Drop whatever was logged after `step`, or everything unless the run goes on here.

        Returns the settings that differ from those of the checkpoint's run.
        """
        changes = []
        if checkpoint is not None:
            changes = changed_settings(checkpoint.parent.parent / _CONFIG, config)
        with writing(self.path):
            if checkpoint is None or not self.is_own(checkpoint):
                for path in (*self.checkpoints(), *(self.path / name for name in _FOLDERS)):
                    remove_folder(path)
                for name in _LOGS:
                    (self.path / name).unlink(missing_ok=True)
                replace_text(self.path / _UNSAVED, str(checkpoint.absolute()) if checkpoint else "")
            for log in (self.path / name for name in _LOGS):
                if log.exists():
                    _cut_after(log, step)
        replace_text(self.path / _CONFIG, dump_config(config))
        return changes

    def flush_logs(self) -> None:
        """So that a host's crash cannot leave a checkpoint without the rows of its steps."""
        for log in (self.path / name for name in _LOGS):
            if log.exists():
                with writing(log):
                    flush(log)

    def tidy(self, keeping: Keeping) -> None:
        """Once the run has a whole checkpoint here: remove those not kept, and what kills left."""
        saved = saved_steps(self.path / "checkpoints")
        with writing(self.path):
            (self.path / _UNSAVED).unlink(missing_ok=True)
            for step in keeping.dropped(list(saved)):
                remove_folder(saved[step])
            for parent in (self.path, self.path / "checkpoints"):
                remove_scratch(parent)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def would_replace(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to((self.path / n).resolve()) for n in _RESULTS)

    def is_own(self, resume: bool | str | Path) -> bool:
        if isinstance(resume, bool):
            return True
        source = Path(resume).expanduser()
        parents = (source.parent.resolve(), source.resolve().parent)  # either may be a link
        return self._is_here(source) or (self.path / "checkpoints").resolve() in parents

    def _is_here(self, source: Path) -> bool:
        return source.resolve() in (self.path.resolve(), (self.path / "checkpoints").resolve())

    def _has_results(self) -> bool:
        return any((self.path / name).exists() for name in _RESULTS)

    def _own_starting_point(self, resume: bool | str | Path) -> Path | None:
        latest = next(reversed(self.checkpoints()), None)
        if not isinstance(resume, bool) and not self._is_here(Path(resume).expanduser()):
            named = find_checkpoint(resume)
            if latest is not None and named.resolve() != latest.resolve():
                raise InputError(
                    f"--resume {resume}: the run's latest checkpoint is {latest}. To go on from "
                    "another, give another --out"
                )
            return named
        if latest is not None or not (self._has_results() or (self.path / _UNSAVED).exists()):
            return latest
        if being_replaced(self.path / "checkpoints"):
            return None  # `lock` puts it back, and the question is then asked again
        try:
            origin = (self.path / _UNSAVED).read_text(encoding="utf-8")
        except OSError:
            raise InputError(
                f"--resume: {self.path} holds results but no checkpoint to go on from. Discard "
                "them with --overwrite, or choose another --out"
            ) from None
        return find_checkpoint(origin) if origin else None


def find_checkpoint(name: str | Path, flag: str = "--resume") -> Path:
    """The checkpoint itself, or a run's latest."""
    source = Path(name).expanduser()
    found = [source] if (source / MANIFEST).exists() else RunFolder(source).checkpoints()
    if not found:
        raise InputError(f"{flag} {name}: no checkpoint there")
    return found[-1]


def _cut_after(log: Path, step: int) -> None:
    with log.open("r+b") as file:
        kept = 0
        for line in file:
            if not line.endswith(b"\n"):  # a killed run may leave half a line
                break
            logged = re.match(rb'\{"step": (\d+)', line)  # any other line is the user's, and stays
            if logged and int(logged[1]) > step:
                break
            kept += len(line)
        file.truncate(kept)
