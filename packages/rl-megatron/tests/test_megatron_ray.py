"""Runs and scripts on a real Ray cluster of two nodes."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import psutil
import pytest
import torch
from megatron_faults import STEPS, TRAINED, Job, results, warm, write_task
from megatron_fixtures import command, make_config, make_samples, read_metrics
from megatron_fixtures import results as numbers
from megatron_ray import Cluster
from megatron_server import settings, write_run
from megatron_server_program import fake_server_python

import rl_megatron
from rl_megatron import Layout, load_config
from rl_megatron._dist.launcher import NoRoom
from rl_megatron._dist.ray_nodes import Demand
from rl_megatron._dist.shipping import Shipment

# Not importorskip: Ray reads the variables that keep it on loopback when it is first imported, and
# the jobs are forked from a process that has loaded this file.
if importlib.util.find_spec("ray") is None:
    pytest.skip("needs Ray", allow_module_level=True)
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")

TWO_CPUS = {"num_cpus": 2}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Its reward imports a package beside it, and reads the variables that ranks are passed."""
    path = write_task(tmp_path_factory.mktemp("ray"))
    task = path.with_name("task.py")
    text = task.read_text().replace('"OUT"', '"RL_OUT"').replace('"HANG', '"RL_HANG')
    task.write_text("from rules import SCALE\n" + text.replace("/ 10", "/ SCALE"))
    (path.parent / "rules").mkdir()
    (path.parent / "rules/__init__.py").write_text("from .numbers import SCALE\n")
    (path.parent / "rules/numbers.py").write_text("SCALE = 10\n")
    return path


@pytest.fixture(scope="module")
def unbroken(config):
    status, _, error = command("train", config, "--out", config.parent / "unbroken")
    assert status == 0, error
    return results(config.parent / "unbroken")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(TWO_CPUS, TWO_CPUS) as running:
        yield running


def on_ray(environment, config, out, *flags, **more):
    flags += ("--out", out, "--launcher", "ray")
    return Job("train", config, *flags, RL_OUT=out, **environment, **more)


def ended(*arguments):
    job = on_ray(*arguments)
    return job.status(), job.output


def test_tp_stays_inside_a_node_and_servers_take_what_is_left():
    nodes = {"head": 0, "small": 3, "large": 8, "middle": 5}
    ranks, servers = Demand("GPU", Layout(dp=3, tp=4), servers=1, per_server=2).place(nodes)
    assert (ranks, servers) == ([("large", 8), ("middle", 4)], [("small", 2)])
    with pytest.raises(NoRoom, match=r"needs 16 GPUs, 4 to a node.* 16 \(8 \+ 5 \+ 3 by") as caught:
        Demand("GPU", Layout(dp=4, tp=4)).place(nodes)
    assert caught.value.room == 12


def test_a_shipment_has_the_named_files_and_their_imports_and_nothing_else(config, tmp_path):
    config.with_name("unrelated.py").write_text("KEY = 'private'\n")
    own = load_config(config)
    shipment = Shipment.of(own)
    assert shipment.is_here()
    shipment.write(tmp_path)
    (copy,) = tmp_path.iterdir()
    found = {str(path.relative_to(copy)) for path in copy.rglob("*.*")}
    assert found == {"task.py", "rules/__init__.py", "rules/numbers.py"}
    moved = shipment.applied(own, tmp_path)
    assert (moved.data.env, moved.data.reward) == (
        f"{copy}/task.py:Guess",
        f"{copy}/task.py:brevity",
    )
    assert (moved.model, moved.data.prompts) == (own.model, own.data.prompts)


def test_a_private_file_is_private_where_it_is_shipped(config, tmp_path):
    (config.parent / "rules/numbers.py").chmod(0o600)
    Shipment.of(load_config(config)).write(tmp_path)
    (copy,) = tmp_path.rglob("numbers.py")
    assert copy.stat().st_mode & 0o777 == 0o600


def test_a_cluster_that_is_too_small_is_named(cluster, config, tmp_path):
    status, output = warm(ended, cluster.environment, config, tmp_path / "out", "--dp=3", "--tp=2")
    assert status == 2, output
    assert "needs 6 CPUs, 2 to a node" in output
    assert "the Ray cluster has 4 (2 + 2 by node)" in output
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_outlives_a_node_with_the_bits_of_an_unbroken_one(config, unbroken, tmp_path):
    def lose_a_node():
        # This path leads to the files only for the command, as if the nodes had other disks.
        os.chdir(config.parent)
        flags = "--dp=2", "--tp=2", "--model", config.parent / "model", "--set", "max_restarts=1"
        with Cluster(TWO_CPUS, TWO_CPUS) as cluster:
            hang = {"RL_HANG": " ".join(TRAINED), "RL_HANG_AFTER": 2}
            job = on_ray(cluster.environment, "/proc/self/cwd/run.toml", out, *flags, **hang)
            assert job.wait_for("hanging in"), job.output
            while not (out / "checkpoints/step-000002").exists():
                time.sleep(0.05)
            cluster.kill_node(1)
            (out / "calm").touch()
            return job.status(), job.output

    out = tmp_path / "out"
    config = shutil.copytree(config.parent, tmp_path / "task") / config.name
    task = config.with_name("task.py")
    once = "log.exists() and not log.with_name('calm').exists():"
    task.write_text(task.read_text().replace("log.exists():", once))
    status, output = warm(lose_a_node)
    assert status == 0, output
    assert "dp 2 tp 2" in output
    assert "lost on the node 127.0.0.1" in output
    assert "restart 1 of 1, at --dp 1" in output
    assert results(out) == unbroken
    stored = tomllib.loads((out / "resolved.toml").read_text())["data"]["reward"]
    assert stored.startswith(f"{out}/shipped/")


@pytest.mark.slow
def test_a_signal_saves_an_error_comes_back_and_a_kill_leaves_nothing(cluster, config, tmp_path):
    def three_starts():
        hang = {"RL_HANG": " ".join(TRAINED), "RL_HANG_AFTER": 1}
        stopped = on_ray(environment, config, out, "--dp=3", **hang)
        assert stopped.wait_for("hanging in"), stopped.output
        stopped.process.terminate()
        assert (stopped.status(), "Step 1 is saved" in stopped.output) == (75, True), stopped.output

        hang["RL_HANG_AFTER"] = "never"
        flags = "--resume", "--set", "max_restarts=3"
        failed = on_ray(environment, config, out, *flags, **hang)
        assert failed.status() == 2, failed.output
        assert "task.py:" in failed.output.partition("rl-megatron: ")[2]
        assert "restart 1" not in failed.output

        killed = on_ray(environment, config, out, "--resume", **hang | {"RL_HANG_AFTER": 1})
        assert killed.wait_for("hanging in"), killed.output
        rank = psutil.Process(int(killed.output.partition("hanging in ")[2].split()[0]))
        killed.process.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 60
        while rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    out = tmp_path / "out"
    environment = cluster.environment  # the cluster itself cannot be sent to another process
    warm(three_starts)


@pytest.mark.slow
def test_a_script_drives_ranks_on_two_nodes(cluster, tiny):
    def drive():
        os.environ.update(cluster_environment)
        samples = make_samples()
        with rl_megatron.launch(at({"dp": 3}), launcher="ray") as trainer:
            metrics = trainer.update_async(samples)
            with pytest.raises(rl_megatron.RunError, match="ZeroDivisionError"):
                trainer.forward_backward(samples, lambda tokens: 1 / 0)
            weights = dict(trainer.weights())
        alone = rl_megatron.Trainer(at({}))
        assert numbers(metrics.result()) == numbers(alone.update(samples))
        assert weights.keys() == dict(alone.weights()).keys()
        assert all(weights[name].equal(tensor) for name, tensor in alone.weights())

    def at(layout):
        return make_config(model, layout, exact=True, exact_chunk=32)

    model, cluster_environment = tiny("llama"), cluster.environment
    warm(drive)


@pytest.mark.slow
def test_ray_job_submit_runs_it_from_an_uploaded_folder(config, unbroken, tmp_path):
    def submit(out):
        program = [sys.executable, "-m", "rl_megatron", "train", "run.toml", "--launcher", "ray"]
        program += ["--model", config.parent / "model", "--out", out, "--dp", "2"]
        flags = ["--address", cluster.dashboard, "--working-dir", folder]
        return subprocess.run(
            [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", *flags, "--", *program],
            env=os.environ | cluster.environment | {"RAY_ADDRESS": cluster.dashboard},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=240,
        )

    skipped = shutil.ignore_patterns("model", "unbroken")
    folder = shutil.copytree(config.parent, tmp_path / "upload", ignore=skipped)
    # Ray takes the word for it that a node has a GPU, and the ranks there then find none.
    node = {"num_cpus": 1, "num_gpus": 1}
    with Cluster(node | {"include_dashboard": True}, node) as cluster:
        refused, done = submit("relative"), submit(tmp_path / "out")
    assert refused.returncode != 0
    assert "Ray deletes a job's working directory" in refused.stdout
    assert done.returncode == 0, done.stdout
    assert f"step {STEPS}: reward" in done.stdout
    assert len(read_metrics(tmp_path / "out")) == STEPS
    assert results(tmp_path / "out") == unbroken


WAITING = """
import os, pathlib, time

def reward(response):
    out = pathlib.Path(os.environ["RL_OUT"])
    while (out / "metrics.jsonl").exists() and not (out / "calm").exists():
        print("waiting", flush=True)
        time.sleep(1)
    return len(response)
"""


@pytest.mark.slow
def test_servers_are_placed_too_and_the_loss_of_their_node_costs_no_step(tmp_path):
    def lose_the_server():
        with Cluster(TWO_CPUS, {"num_cpus": 1}) as cluster:
            job = on_ray(cluster.environment, config, out, *flags)
            assert job.wait_for("waiting\n"), job.output
            (first,) = servers()
            assert first in cluster.processes(1)
            cluster.kill_node(1)
            assert job.wait_for("a server was lost"), job.output
            (out / "calm").touch()
            assert job.status() == 0, job.output
            assert "saved step 1" in job.output
            assert "restart 1 of 1, at --dp 1" in job.output
            assert servers() == []

    def servers():
        log = (out / "server-logs/server-1.log").read_text()
        pids = map(int, re.findall(r"processes (\d+)", log))
        found = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
        return [process for process in found if process.status() != psutil.STATUS_ZOMBIE]

    config, out = write_run(tmp_path), tmp_path / "out"
    (tmp_path / "waiting.py").write_text(WAITING)
    flags = settings(
        sampling__engine="vllm",
        sampling__servers=1,
        sampling__server_python=str(fake_server_python(tmp_path)),
        data__reward=f"{tmp_path}/waiting.py:reward",
        max_restarts=1,
        steps=2,
    )
    warm(lose_the_server)
    assert [row["step"] for row in read_metrics(out)] == [1, 2]
