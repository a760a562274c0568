"""Where a step's metrics and episodes go. Only rank 0 has loggers."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from rl_envs.support import described, load_named
from rl_megatron._config import RunConfig
from rl_megatron._errors import InputError
from rl_megatron._files import writing

Episodes = Sequence[Mapping[str, Any]]

# Controls, line breaks and halves of characters. All other text is left readable.
_UNREADABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Logger(Protocol):
    """Sends a run's progress somewhere, such as a dashboard.

    Name your class in the setting `loggers`. Rank 0 builds it with the `RunConfig`.
    """

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        """Take one step's row of `metrics.jsonl`, and its rows of `samples.jsonl`."""

    def log_held_out(self, step: int, metrics: Mapping[str, float], episodes: Episodes) -> None:
        """Take an evaluation's figures and its rows of `eval_samples.jsonl`. It may be left out."""
        return None

    def close(self) -> None:
        """Called once, however the run ends. A logger with nothing to close may leave it out."""
        return None


class JsonLines(Logger):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        if episodes:
            self._append("samples.jsonl", episodes)
        self._append("metrics.jsonl", [without_nan(metrics)])

    def log_held_out(self, step: int, metrics: Mapping[str, float], episodes: Episodes) -> None:
        if episodes:
            self._append("eval_samples.jsonl", episodes)

    def _append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        text = json_lines(rows)
        with (
            writing(self._folder / name),
            (self._folder / name).open("a", encoding="utf-8") as file,
        ):
            file.write(text)


class TensorBoard(Logger):
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"
        self._writer: Any = None

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        from torch.utils.tensorboard import SummaryWriter

        step = int(metrics["step"])
        with writing(self._folder):
            if self._writer is None:
                self._writer = SummaryWriter(self._folder, purge_step=step)
            for name, value in curves(metrics).items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Guarded(Logger):
    """Keeps a logger's failures from ending the run. One that repeats is told once."""

    def __init__(self, name: str, logger: Any) -> None:
        self._name = name
        self._logger = logger
        self._last_failure = ""

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        self._try(lambda: self._logger.log(dict(metrics), episodes))

    def log_held_out(self, step: int, metrics: Mapping[str, float], episodes: Episodes) -> None:
        if hasattr(self._logger, "log_held_out"):
            self._try(lambda: self._logger.log_held_out(step, dict(metrics), episodes))

    def close(self) -> None:
        self._try(getattr(self._logger, "close", lambda: None))

    def _try(self, call: Callable[[], object]) -> None:
        failure = ""
        try:
            call()
        except (Exception, SystemExit) as error:
            if (failure := described(error)) != self._last_failure:
                write(f"the logger {self._name} raised {failure}; the run goes on")
        self._last_failure = failure


def users_logger(name: str, config: RunConfig) -> Logger:
    """One that cannot be built is a mistake in the settings, found before the first step."""
    make = load_named(name, "logger", Callable)
    try:
        logger = make(config)
    except Exception as error:
        raise InputError(f"the logger {name} raised {described(error)}") from error
    if not callable(getattr(logger, "log", None)):
        raise InputError(f"the logger {name} has no method log(metrics, episodes)")
    return Guarded(name, logger)


def curves(metrics: Mapping[str, float]) -> dict[str, float]:
    """The metrics that are worth drawing."""
    return {k: v for k, v in metrics.items() if k != "step" and not k.endswith("_digest")}


def json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    text = "".join(json.dumps(row, default=str, ensure_ascii=False) + "\n" for row in rows)
    return _UNREADABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def without_nan(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN or infinity."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def write(text: str) -> None:
    """Print a line above the progress bar."""
    tqdm.write(text)
    sys.stdout.flush()
