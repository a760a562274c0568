"""Weights & Biases and MLflow. Their own environment variables say where the data goes."""

import importlib.util
import json
import math
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_megatron._config import RunConfig
from rl_megatron._config.files import dotted_settings
from rl_megatron._errors import InputError
from rl_megatron._files import replace_text, writing
from rl_megatron._logs.loggers import Episodes, Guarded, Logger, curves, write

_IDS = "dashboards.json"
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
    with writing(out / _IDS):
        (out / _IDS).unlink(missing_ok=True)


class Dashboard(Logger):
    """Sends from a thread, since a client may retry an unreachable server for minutes."""

    def __init__(self, name: str, config: RunConfig, out: Path) -> None:
        client = {"wandb": _WandB, "mlflow": _MLflow}[name](name, config, out)
        self._name, self._client, self._steps = name, Guarded(name, client), config.steps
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

    _ids_lock = threading.Lock()

    def __init__(self, name: str, config: RunConfig, out: Path) -> None:
        self._name, self._config, self._out = name, config, out
        self._unsent: list[Mapping[str, float]] = []
        self._id: str | None = None
        self._has_finished = False

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        self._unsent.append(metrics)
        self._has_finished = metrics["step"] >= self._config.steps
        if self._id is None:
            self._id = self._open(self._stored_ids().get(self._name))
            with self._ids_lock:
                ids = self._stored_ids() | {self._name: self._id}
                replace_text(self._out / _IDS, json.dumps(ids))
        while self._unsent:
            self._send(int(self._unsent[0]["step"]), curves(self._unsent[0]))
            del self._unsent[0]

    def _stored_ids(self) -> dict[str, str]:
        try:
            return dict(json.loads((self._out / _IDS).read_bytes()))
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
        if known_id is not None:  # its parameters cannot change, so they stay those of the start
            self._client.update_run(known_id, status="RUNNING")
            return known_id
        if (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")) is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name)
        run = self._client.create_run(experiment, run_name=self._out.resolve().name).info.run_id
        settings = dotted_settings(self._config).items()
        self._client.log_batch(run, params=[Param(_plain(k), str(v)) for k, v in settings])
        return str(run)

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now, finite = int(time.time() * 1000), (x for x in metrics.items() if math.isfinite(x[1]))
        self._client.log_batch(self._id, [Metric(_plain(k), v, now, step) for k, v in finite])

    def close(self) -> None:
        if self._id is not None:
            self._client.set_terminated(self._id, "FINISHED" if self._has_finished else "KILLED")


def _plain(name: str) -> str:
    """MLflow takes few characters in a name, and reads it as a path."""
    parts = re.sub(r"[^\w\-. /]", "_", name[:250]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)
