"""Weights & Biases offline, and MLflow on a local file, with the real packages."""

import json
import os
import struct
import sys
import threading
import time

import pytest
from megatron_fixtures import PRELOAD, command, read_metrics
from megatron_server import settings, write_run

from rl_megatron import load_config
from rl_megatron._logs import dashboards
from rl_megatron.cli import main
from rl_testing import run_ranks


@pytest.fixture
def local(tmp_path, monkeypatch):
    """The environment that keeps both packages on this machine."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    } | {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return variables


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("dashboards"))


def wandb_rewards(out):
    """Each run's (step, reward) pairs. Its file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = {}
    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        data, at, parts = path.read_bytes(), 7, b""
        while at < len(data):
            if (room := -at % 32768) < 7:
                at += room
            _, size, kind = struct.unpack_from("<IHB", data, at)
            parts, at = parts + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # a whole record, or its last part
                items, parts = Record.FromString(parts).history.item, b""
                if row := {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}:
                    runs.setdefault(path.stem, []).append((row["step"], row["reward"]))
    return runs


def test_a_resumed_run_goes_on_in_the_same_dashboard_runs(config, local, tmp_path):
    def train(*flags):
        flags = [config, *flags, "--out", out, *settings(loggers=["wandb", "mlflow"])]
        assert main(["train", *map(str, flags)]) == 0

    def check():
        os.environ.update(local)  # this process is forked from one that is older than the test
        os.chdir(tmp_path)
        from mlflow import MlflowClient

        train("--steps", 1)
        train("--steps", 2, "--resume")
        rewards = [(row["step"], row["reward"]) for row in read_metrics(out)]
        assert list(wandb_rewards(out).values()) == [rewards]
        client = MlflowClient()
        experiment = [client.get_experiment_by_name("rl-megatron").experiment_id]
        (run,) = client.search_runs(experiment)
        history = client.get_metric_history(run.info.run_id, "reward")
        assert [(metric.step, metric.value) for metric in history] == rewards
        assert (run.info.status, run.data.params["optimizer.lr"]) == ("FINISHED", "0.002")
        train("--steps", 1, "--overwrite")
        assert (len(client.search_runs(experiment)), len(wandb_rewards(out))) == (2, 2)

    out = tmp_path / "out"
    run_ranks(check, 1, backend=None, preload=PRELOAD, timeout=240)


def log_to_mlflow(config, out, *rows):
    """One start of a run. Returns MLflow's run as it is afterwards."""
    from mlflow import MlflowClient

    logger = dashboards.Dashboard("mlflow", load_config(config, {"steps": rows[-1]["step"]}), out)
    for row in rows:
        logger.log(row, ())
    logger.close()
    return MlflowClient().get_run(json.loads((out / "dashboards.json").read_text())["mlflow"])


def test_a_resume_whose_mlflow_run_was_deleted_gets_a_new_one(config, local, tmp_path):
    from mlflow import MlflowClient

    removals = [
        lambda run: MlflowClient().delete_run(run.info.run_id),
        lambda run: MlflowClient().delete_experiment(run.info.experiment_id),
        lambda _: (tmp_path / "dashboards.json").write_text(json.dumps({"mlflow": "0" * 32})),
    ]
    run = log_to_mlflow(config, tmp_path, {"step": 1, "reward": 1.0})
    for step, remove in enumerate(removals, start=2):
        remove(old := run)
        run = log_to_mlflow(config, tmp_path, {"step": step, "reward": float(step)})
        assert run.info.run_id != old.info.run_id
        assert (run.info.status, run.data.metrics) == ("FINISHED", {"reward": step})


def test_names_that_mlflow_would_spell_alike_stay_apart_over_a_resume(config, local, tmp_path):
    long = "x" * 250
    row = {"step": 1, "pass@1": 1.0, "pass_1": 2.0, f"{long}a": 3.0, f"{long}b": 4.0}
    expected = {"pass_1-2": 1.0, "pass_1": 2.0, long: 3.0, f"{long[:240]}-2": 4.0}
    assert log_to_mlflow(config, tmp_path, row).data.metrics == expected
    run = log_to_mlflow(config, tmp_path, {"step": 2, "pass#1": 5.0, "pass@1": 6.0})
    assert run.data.metrics == expected | {"pass_1-3": 5.0, "pass_1-2": 6.0}


@pytest.mark.slow
def test_steps_wait_while_mlflow_cannot_be_reached(config, local, tmp_path, monkeypatch, capsys):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-store://")
    logger = dashboards.Dashboard("mlflow", load_config(config, {"steps": 2}), tmp_path)
    logger.log({"step": 1, "eval_reward/../a@b": 0.5, "grad_norm": float("nan")}, ())
    printed, deadline = "", time.monotonic() + 60
    while "the run goes on" not in printed and time.monotonic() < deadline:
        printed += capsys.readouterr().out
        time.sleep(0.01)
    assert "the logger mlflow raised" in printed
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local["MLFLOW_TRACKING_URI"])
    logger.log({"step": 2, "reward": 1.0}, ())
    logger.close()
    run = MlflowClient().get_run(json.loads((tmp_path / "dashboards.json").read_text())["mlflow"])
    assert run.data.metrics == {"eval_reward/_/a_b": 0.5, "reward": 1.0}


def test_a_dashboard_that_hangs_holds_nothing_up(config, local, tmp_path, monkeypatch, capsys):
    import wandb

    monkeypatch.setattr(wandb, "init", lambda **_: threading.Event().wait())
    monkeypatch.setattr(dashboards, "_STOPPING_SECONDS", 0.01)
    logger = dashboards.Dashboard("wandb", load_config(config), tmp_path)
    logger.log({"step": 1, "reward": 1.0}, ())
    logger.close()
    assert "the logger wandb does not answer" in capsys.readouterr().out


def test_a_missing_package_is_named_before_the_run(config, tmp_path):
    flags = ["--out", tmp_path / "out", *settings(loggers=["wandb"])]
    status, _, error = command(
        "train", config, *flags, before=lambda: sys.modules.update(wandb=None)
    )
    assert (status, "`wandb` extra" in error, (tmp_path / "out").exists()) == (2, True, False)
