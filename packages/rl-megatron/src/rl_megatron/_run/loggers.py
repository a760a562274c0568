"""Where a step's metrics and episodes go. Only rank 0 has loggers."""

import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from rl_envs.support import described, load_named
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._errors import InputError
from rl_megatron._files import writing

Episodes = Sequence[Mapping[str, Any]]

# Controls, line breaks and halves of characters. All other text is left readable.
_UNREADABLE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_SHOWN = {
    "reward": "{:.3f}",
    "eval_reward": "{:.3f}",
    "turns": "{:.2f}",
    "loss": "{:.4f}",
    "value_loss": "{:.4f}",
    "grad_norm": "{:.3f}",
    "entropy": "{:.3f}",
    "tokens_per_second": "{:.0f}",
}


class Logger(Protocol):
    """Sends a run's progress somewhere, such as a dashboard.

    Name your class in the setting `loggers`. Rank 0 builds it with the `RunConfig`.
    """

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        """Take one step's row of `metrics.jsonl`, and its rows of `samples.jsonl`."""

    def close(self) -> None:
        """Called once, however the run ends. A logger with nothing to close may leave it out."""
        return None


class JsonLines(Logger):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        if episodes:
            self._append("samples.jsonl", episodes)
        # JSON has no NaN or infinity.
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append("metrics.jsonl", [finite])

    def _append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        text = "".join(json.dumps(row, default=str, ensure_ascii=False) + "\n" for row in rows)
        text = _UNREADABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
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
            for name in metrics.keys() - {"step"}:
                self._writer.add_scalar(name, metrics[name], step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Console(Logger):
    def __init__(self, config: TrainerConfig | None = None) -> None:
        self._config = config

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        shown = [f"{k} {form.format(metrics[k])}" for k, form in _SHOWN.items() if k in metrics]
        write(f"step {metrics['step']}: " + ", ".join(shown))
        if metrics["skipped"]:
            write(f"step {metrics['step']}: the gradient was not finite, so its update was skipped")
        firsts: dict[object, Mapping[str, Any]] = {}
        for episode in episodes:
            firsts.setdefault(episode["group_index"], episode)
        for episode in list(firsts.values())[:2]:
            prompt = episode["prompt"]
            asked = _short(prompt if isinstance(prompt, str) else prompt[-1]["content"])
            reward = "none" if episode["reward"] is None else f"{episode['reward']:g}"
            write(f"    {' -> '.join([asked, *map(_short, _replies(episode))])} (reward {reward})")


class UsersLogger(Logger):
    """A logger from the settings. Once it is built, its failures do not end the run."""

    def __init__(self, name: str, config: RunConfig) -> None:
        self._name, make = name, load_named(name, "logger", Callable)
        try:
            self._logger = make(config)
        except Exception as error:
            raise InputError(f"the logger {name} raised {described(error)}") from error
        if not callable(getattr(self._logger, "log", None)):
            raise InputError(f"the logger {name} has no method log(metrics, episodes)")

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        self._try(lambda: self._logger.log(dict(metrics), episodes))

    def close(self) -> None:
        self._try(getattr(self._logger, "close", lambda: None))

    def _try(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            write(f"the logger {self._name} raised {described(error)}; the run goes on")


def write(text: str) -> None:
    """Print a line above the progress bar."""
    tqdm.write(text)
    sys.stdout.flush()


def _replies(episode: Mapping[str, Any]) -> list[str]:
    """The last few messages from the model's first turn on."""
    messages = episode.get("messages", ())
    later = itertools.dropwhile(lambda message: message["role"] != "assistant", messages)
    return [message["content"] for message in later][-3:] or [episode["response"]]


def _short(text: str) -> str:
    line = " ".join(text.split())
    return repr(line if len(line) <= 70 else line[:67] + "...")
