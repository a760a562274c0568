"""A run's output folder. One rank writes it."""

import errno
import fcntl
import glob
import json
import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import dump_config
from rl_megatron._config.paths import anchored_path
from rl_megatron._errors import InputError
from rl_megatron._files import (
    being_replaced,
    check_swappable,
    flush,
    ledger,
    put_back,
    remove_scratch,
    replace_text,
    writing,
)
from rl_megatron._store.earlier_releases import adopt
from rl_megatron._store.log_files import LOGS, TAGS, cut_after
from rl_megatron._store.manifest import MANIFEST, SETTINGS, saved_steps
from rl_megatron._store.retention import Retention
from rl_megatron._store.starts import STARTS

_MODELS: dict[str, ledger.Kind] = {"hf": "model", "adapter": "adapter", "critic": "model"}
_RESULTS = (*LOGS, "checkpoints", *_MODELS, "tensorboard")
_ROLLOUTS = "rollouts/step-??????.jsonl"
# Exists until a run's first save is whole, and names the checkpoint that it began from, if any.
_UNSAVED = ".unsaved"
_LOCK = ".lock"
_SIGNATURE = ".started-by"  # not in the lock's file, which people delete when a job seems stuck


class RunFolder:
    """Decides where a run starts from, and clears away only what a run wrote."""

    def __init__(self, path: Path) -> None:
        self.path = anchored_path(path.expanduser())
        self.model = self.path / "hf"
        self._lock: IO[str] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> dict[int, Path]:
        """The whole checkpoints by their step, oldest first."""
        return saved_steps(self.path / "checkpoints")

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
        """Keep other runs out, until `close` or this process's death."""
        with writing(self.path):
            self._lock = (self.path / _LOCK).open("a")
        # A reward's forked child shares the lock, and may outlive the run.
        os.register_at_fork(after_in_child=self.close)
        if _is_held(self._lock):
            raise InputError(f"--out {self.path}: another run is writing there now")
        with writing(self.path):
            put_back(self.path)
            put_back(self.path / "checkpoints")
            adopt(self.path)

    def sign(self, text: str) -> None:
        """Leave it for whoever has the lock next."""
        replace_text(self.path / _SIGNATURE, text)

    def signature(self, patience: float) -> str:
        """The last text of `sign`, after waiting up to so many seconds for its run to end."""
        deadline = time.monotonic() + patience
        lock = self.path / _LOCK
        path = self.path / _SIGNATURE
        # Any other failure is raised. Taken for no signature, it would repeat an `--overwrite`.
        with writing(lock), suppress(FileNotFoundError), lock.open("r+") as file:
            while _is_held(file) and time.monotonic() < deadline:
                time.sleep(0.1)
        with writing(path), suppress(FileNotFoundError):
            return path.read_text(encoding="utf-8", errors="replace")
        return ""

    def check_room(self, config: TrainerConfig, origin: Path | None) -> None:
        """Refuse a run that could not save, or a new one that needs someone else's file's name."""
        is_saved = {"adapter": config.lora.is_on, "critic": config.algorithm.save_critic}
        models = {self.path / x: kind for x, kind in _MODELS.items() if is_saved.get(x, True)}
        for path in models:
            check_swappable(path)
        for path in (*models, self.path / "checkpoints"):
            if os.path.lexists(path) and not path.is_dir():
                raise InputError(f"{path}: the run saves there, and this is not a folder; move it")
        if origin is not None and self.is_own(origin):
            return  # a job that is queued again must go on, so it moves such files aside
        for path in self._in_the_way(config):
            raise ledger.in_the_way(path)
        for path, kind in models.items():
            ledger.check_room(path, kind)

    def begin(self, config: TrainerConfig, origin: Path | None, step: int) -> None:
        """Drop whatever was logged after `step`, or the whole old run unless it goes on here."""
        with writing(self.path):
            # Not in `tidy`, whose thread runs while the next step writes its own files here.
            remove_scratch(self.path)
            if origin is None or not self.is_own(origin):
                self._discard()
                replace_text(self.path / _UNSAVED, str(origin or ""))
            for path in self._in_the_way(config):
                ledger.move_aside(path)
            # TensorBoard picks its file's name, from the host and the process.
            events = f"events.out.tfevents.*.{glob.escape(socket.gethostname())}.{os.getpid()}.*"
            names = [*_fixed_names(config), f"tensorboard/{events}"]
            ledger.claim(self.path, "run", dict.fromkeys(names))
            for log in ledger.written(self.path, "run"):
                if log.name in LOGS:
                    cut_after(log, step)
        replace_text(self.path / SETTINGS, dump_config(config))

    def log_tags(self, step: int, tags: Mapping[str, str]) -> None:
        with writing(self.path / TAGS), (self.path / TAGS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **tags}) + "\n")

    def flush_logs(self) -> None:
        """So that a host's crash cannot leave a checkpoint without the rows of its steps."""
        for log in (self.path / name for name in LOGS):
            if log.exists():
                with writing(log):
                    flush(log)

    def tidy(self, retention: Retention) -> None:
        """Once the run has a whole checkpoint here: remove those not kept, and what kills left."""
        saved = self.checkpoints()
        with writing(self.path):
            (self.path / _UNSAVED).unlink(missing_ok=True)
            for step in retention.dropped(list(saved)):
                ledger.remove_written(saved[step], "checkpoint")
            remove_scratch(self.path / "checkpoints")

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def would_replace(self, path: Path, *, starts_over: bool) -> bool:
        """Whether the run would delete or overwrite this input of its own."""
        places = [self.path / name for name in _RESULTS]
        if starts_over and self._has_results():
            places += self.path.glob(_ROLLOUTS) if self._may_have_saved_rollouts() else ()
        return any(path.expanduser().resolve().is_relative_to(x.resolve()) for x in places)

    def is_own(self, resume: bool | str | Path) -> bool:
        """Whether `resume` names this run or one of its checkpoints."""
        if isinstance(resume, bool):
            return True
        source = Path(resume).expanduser()
        parents = (source.parent.resolve(), source.resolve().parent)  # either may be a link
        return self._is_here(source) or (self.path / "checkpoints").resolve() in parents

    def _is_here(self, source: Path) -> bool:
        return source.resolve() in (self.path.resolve(), (self.path / "checkpoints").resolve())

    def _has_results(self) -> bool:
        return any((self.path / name).exists() for name in _RESULTS)

    def _may_have_saved_rollouts(self) -> bool:
        entries = ledger.read_ledger(self.path).get("run")
        return entries is None or any(name.startswith("rollouts/") for name in entries)

    def _in_the_way(self, config: TrainerConfig) -> list[Path]:
        names = _fixed_names(config)
        if isinstance(config, RunConfig) and config.save_rollouts:
            names.append(_ROLLOUTS)
        existing = {path for name in names for path in self.path.glob(name)}
        return sorted(existing - ledger.written(self.path, "run"))

    def _discard(self) -> None:
        for checkpoint in self.checkpoints().values():
            ledger.remove_written(checkpoint, "checkpoint")
        for name, kind in _MODELS.items():
            ledger.remove_written(self.path / name, kind)
        kept = []
        for path in ledger.written(self.path, "run"):
            if path.name in LOGS or path.parent != self.path:
                path.unlink()
            else:  # the settings, and what the dashboards and the servers clear themselves
                kept.append(path.name)
        for name in ("tensorboard", "images", "rollouts/images", "rollouts"):
            with suppress(OSError):  # unless something else is in it
                (self.path / name).rmdir()
        ledger.write_ledger(self.path, ledger.read_ledger(self.path) | {"run": dict.fromkeys(kept)})

    def _own_starting_point(self, resume: bool | str | Path) -> Path | None:
        latest = next(reversed(self.checkpoints().values()), None)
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


def _is_held(lock: IO[str]) -> bool:
    """Whether another process has the lock. If not, this one now has."""
    try:
        # Not lockf, which is dropped when the process closes any other handle of the file.
        # Not filelock, whose fallback for a file system without locks stays held after a kill.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)  # else the file system has no locks
    return False


def find_checkpoint(name: str | Path, flag: str = "--resume") -> Path:
    """The checkpoint itself, or a run's latest."""
    source = anchored_path(Path(name).expanduser())
    found = [source] if (source / MANIFEST).exists() else RunFolder(source).checkpoints().values()
    if not found:
        is_model = (source / "config.json").exists()
        hint = "; it holds a model, which --model takes" if is_model else ""
        raise InputError(f"{flag} {name}: no checkpoint there{hint}")
    return list(found)[-1]


def rollouts_name(step: int) -> str:
    return f"rollouts/step-{step:06d}.jsonl"


def _fixed_names(config: TrainerConfig) -> list[str]:
    """What a run with these settings writes directly into its folder."""
    names = [SETTINGS, STARTS, "metrics.jsonl"]
    names += [TAGS] if config.exact else []
    if isinstance(config, RunConfig):
        names += ["samples.jsonl", "dashboards.json"]
        names += ["eval_samples.jsonl"] if config.data.has_held_out else []
        names += ["server-weights"] if config.sampling.uses_servers else []
    return names
