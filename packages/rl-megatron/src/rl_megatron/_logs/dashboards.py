"""Weights & Biases and MLflow. Their own environment variables say where the data goes."""

import importlib.util
import itertools
import json
import math
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rl_megatron._config import RunConfig
from rl_megatron._config.files import dotted_settings
from rl_megatron._errors import InputError
from rl_megatron._files import replace_text, writing
from rl_megatron._logs.loggers import Episodes, Guarded, Logger, curves, write

_STATE = "dashboards.json"  # what a resume needs to go on with the same runs and curves
_PROJECT = "rl-megatron"
_CLOSING_SECONDS = 60
_STOPPING_SECONDS = 10  # a run that is cut short may have little time


def check_dashboard(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise InputError(
            f"the logger {name} is not installed; install rl-megatron's `{name}` extra"
        )


def forget_dashboards(out: Path) -> None:
    """A new run in this folder gets new runs in the dashboards."""
    with writing(out / _STATE):
        (out / _STATE).unlink(missing_ok=True)


class Dashboard(Logger):
    """Sends from a thread, since a client may retry an unreachable server for minutes."""

    def __init__(self, name: str, config: RunConfig, out: Path) -> None:
        client = {"wandb": _WandB, "mlflow": _MLflow}[name](name, config, out)
        self._name = name
        self._client = Guarded(name, client)
        self._steps = config.steps
        self._rows: queue.SimpleQueue[Mapping[str, float] | None] = queue.SimpleQueue()
        self._has_finished = False
        self._thread = threading.Thread(target=self._send, name=name, daemon=True)
        self._thread.start()

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        self._rows.put(dict(metrics))
        self._has_finished = metrics["step"] >= self._steps

    def close(self) -> None:
        self._rows.put(None)
        self._thread.join(_CLOSING_SECONDS if self._has_finished else _STOPPING_SECONDS)
        if self._thread.is_alive():
            write(f"the logger {self._name} does not answer; metrics.jsonl has every step")

    def _send(self) -> None:
        while (row := self._rows.get()) is not None:
            self._client.log(row, ())
        self._client.close()


class _Client(Logger):
    """Connects at the first step that it can, and then sends those that have had to wait."""

    _state_lock = threading.Lock()  # each dashboard has a thread, and they share the file

    def __init__(self, name: str, config: RunConfig, out: Path) -> None:
        self._name = name
        self._config = config
        self._out = out
        self._unsent: list[Mapping[str, float]] = []
        self._id: str | None = None
        self._has_finished = False

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        self._unsent.append(metrics)
        self._has_finished = metrics["step"] >= self._config.steps
        if self._id is None:
            self._id = self._open(self._stored().get(self._name))
            self._store(self._name, self._id)
        while self._unsent:
            self._send(int(self._unsent[0]["step"]), curves(self._unsent[0]))
            del self._unsent[0]

    def _store(self, key: str, value: object) -> None:
        with self._state_lock:
            replace_text(self._out / _STATE, json.dumps(self._stored() | {key: value}))

    def _stored(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self._out / _STATE).read_bytes()))
        except (OSError, TypeError, ValueError):
            return {}

    def _open(self, known_id: str | None) -> str:
        raise NotImplementedError

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        raise NotImplementedError


class _WandB(_Client):
    def _open(self, known_id: str | None) -> str:
        import wandb

        self._run = wandb.init(
            id=known_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", self._out.resolve().name),
            dir=os.environ.get("WANDB_DIR", self._out),
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        self._run.config.update(dotted_settings(self._config), allow_val_change=True)
        # Its own counter cannot go back, and a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")
        return str(self._run.id)

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step} | metrics)

    def close(self) -> None:
        if self._id is not None:
            self._run.finish(exit_code=int(not self._has_finished))


class _MLflow(_Client):
    def _open(self, known_id: str | None) -> str:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client: Any = MlflowClient()
        self._names: dict[str, str] = self._stored().get("mlflow_names", {})
        if known_id is not None and self._exists(known_id):
            # A run's parameters cannot change, so they stay those of the first start.
            self._client.update_run(known_id, status="RUNNING")
            return known_id
        run = self._client.create_run(self._experiment(), run_name=self._out.resolve().name)
        settings = dotted_settings(self._config)
        names = _mlflow_names(settings, {})
        params = [Param(names[key], str(value)) for key, value in settings.items()]
        self._client.log_batch(run.info.run_id, params=params)
        return str(run.info.run_id)

    def _exists(self, run_id: str | None) -> bool:
        """False for a run that was deleted, purged, or made on another server."""
        from mlflow.exceptions import MlflowException

        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise  # a server that is only down must not cost us the run
            return False

    def _experiment(self) -> str:
        if (given := os.environ.get("MLFLOW_EXPERIMENT_ID")) is not None:
            return given
        # A deleted experiment takes no new run, yet keeps its name.
        names = _numbered(os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT))
        while found := self._client.get_experiment_by_name(name := next(names)):
            if found.lifecycle_stage == "active":
                return found.experiment_id
        return self._client.create_experiment(name)

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        if metrics.keys() - self._names.keys():
            self._names = _mlflow_names(metrics, self._names)
            self._store("mlflow_names", self._names)
        now = int(time.time() * 1000)
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        batch = [Metric(self._names[name], value, now, step) for name, value in finite.items()]
        try:
            self._client.log_batch(self._id, batch)
        except Exception:
            if not self._exists(self._id):  # deleted in mid-run, so the next step opens another
                self._id = None
            raise

    def close(self) -> None:
        if self._id is not None:
            self._client.set_terminated(self._id, "FINISHED" if self._has_finished else "KILLED")


def _mlflow_names(names: Iterable[str], known: dict[str, str]) -> dict[str, str]:
    """Add to `known` a spelling of each name that MLflow takes, and that no other name has."""
    spellings = dict(known)
    # Names that need no change go first, so that they keep their own spelling.
    for name in sorted(set(names) - known.keys(), key=lambda name: (name != _plain(name), name)):
        taken = set(spellings.values())
        spellings[name] = next(text for text in _numbered(_plain(name)) if text not in taken)
    return spellings


def _plain(name: str) -> str:
    """MLflow takes few characters in a name, at most 250 of them, and reads it as a path."""
    parts = re.sub(r"[^\w\-. /]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250].rstrip("/")


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name[:240]}-{number}" for number in itertools.count(2))
