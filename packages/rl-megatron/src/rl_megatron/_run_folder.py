"""A run's output folder. One rank writes it."""

import json
import math
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rl_megatron._config import TrainerConfig
from rl_megatron._config_file import dump_config
from rl_megatron._errors import InputError
from rl_megatron._files import remove_folder, replace_text, writing
from rl_megatron._manifest import MANIFEST

_LOGS = ("metrics.jsonl", "samples.jsonl")
_FOLDERS = ("checkpoints", "hf", "tensorboard")
_RESULTS = (*_LOGS, *_FOLDERS)
_CONFIG = "resolved.toml"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "hf"
        self._board: Any = None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The whole checkpoints, oldest first."""
        paths = self.path.glob("checkpoints/step-*")
        whole = [path for path in paths if re.fullmatch(r"step-\d+", path.name)]
        return sorted(whole, key=lambda path: int(path.name.removeprefix("step-")))

    def starting_point(self, resume: bool | str | Path, overwrite: bool) -> Path | None:
        """The checkpoint to go on from, if any. Refuses to disturb another run; writes nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path}: this is a file, not a folder")
        if resume and overwrite and self.is_own(resume):
            raise InputError("--resume keeps this run and --overwrite discards it; give only one")
        if resume and self.is_own(resume):
            found = self.checkpoints()
            if not found and self.model.exists() and not (self.path / "checkpoints").exists():
                raise InputError(f"--resume: {self.path} has a trained model but no checkpoint")
            return found[-1] if found else None
        if not overwrite and any((self.path / name).exists() for name in _RESULTS):
            raise InputError(
                f"--out {self.path} already holds a run. Go on with --resume, discard it with "
                "--overwrite, or choose another folder"
            )
        if isinstance(resume, bool):
            return None
        source = Path(resume)
        found = [source] if (source / MANIFEST).exists() else RunFolder(source).checkpoints()
        if not found:
            raise InputError(f"--resume {resume}: no checkpoint there")
        return found[-1]

    def begin(self, config: TrainerConfig, checkpoint: Path | None, step: int) -> None:
        """Drop whatever was logged after `step`, or everything unless the run goes on here."""
        with writing(self.path):
            if checkpoint is None or not self.is_own(checkpoint):
                for name in _FOLDERS:
                    remove_folder(self.path / name)
                for name in _LOGS:
                    (self.path / name).unlink(missing_ok=True)
            self.path.mkdir(parents=True, exist_ok=True)
            for log in (self.path / name for name in _LOGS):
                if log.exists():
                    _cut_after(log, step)
        replace_text(self.path / _CONFIG, dump_config(config))

    def log(self, metrics: Mapping[str, float]) -> None:
        """JSON has no NaN or infinity, so those are written as null."""
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append("metrics.jsonl", [finite])

    def log_samples(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._append("samples.jsonl", rows)

    def log_to_tensorboard(self, metrics: Mapping[str, float]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        step = int(metrics["step"])
        with writing(self.path / "tensorboard"):
            if self._board is None:
                self._board = SummaryWriter(self.path / "tensorboard", purge_step=step)
            for name in metrics.keys() - {"step"}:
                self._board.add_scalar(name, metrics[name], step)
            self._board.flush()

    def before_saving(self) -> None:
        """With this folder there, a model with no checkpoint is known for a save cut short."""
        with writing(self.path):
            (self.path / "checkpoints").mkdir(exist_ok=True)

    def drop_old_checkpoints(self) -> None:
        for path in self.checkpoints()[:-1]:
            remove_folder(path)
        for pattern in ("step-*.partial", "step-*.old"):
            for path in (self.path / "checkpoints").glob(pattern):
                shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def would_replace(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to((self.path / n).resolve()) for n in _RESULTS)

    def is_own(self, resume: bool | str | Path) -> bool:
        if isinstance(resume, bool):
            return True
        source, own = Path(resume).resolve(), self.path.resolve()
        return source == own or source.parent == own / "checkpoints"

    def _append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(row, default=str) + "\n" for row in rows)
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text)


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
