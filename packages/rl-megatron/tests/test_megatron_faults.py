"""Whatever ends a run, and whenever, `--resume` ends as the unbroken run does."""

import collections
import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from megatron_faults import HELD_OUT, STEPS, TRAINED, Job, leftovers, results, warm, write_task
from megatron_fixtures import command, read_metrics
from megatron_server import Server, settings, write_run

from rl_megatron.cli import main

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")

LAYOUTS = [(), (), (), ("--dp", 2), ("--tp", 2), ("--cp", 2), ("--pp", 2), ("--max-tokens", 8)]
LAYOUTS.append(("--dp", 2, "--distributed-optimizer"))
FAULTS = ["kill", "kill one", "full disk", "SIGTERM", "SIGUSR1", "SIGINT"]
BEGUN = "log-probability kernel"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_task(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def unbroken(config):
    assert warm(lambda: main(["train", str(config), "--out", str(config.parent / "out")])) == 0
    metrics, *_ = found = results(config.parent / "out")
    assert [row["lag"] for row in metrics] == [0] + [1] * (STEPS - 1)
    assert max(row["turns"] for row in metrics) > 1
    assert min(row["grad_norm"] for row in metrics) > 0
    return found


def train(config, out, *flags, **environment):
    return Job("train", config, "--out", out, "--resume", *flags, OUT=out, **environment)


def finish(config, out, *flags):
    job = train(config, out, *flags)
    assert job.status() == 0, job.output
    assert leftovers(out) == []
    assert os.listdir(out / "checkpoints") == [f"step-{STEPS:06d}"]
    return results(out)


def strike(job, fault, rng):
    """Returns the statuses that may follow. A run may have ended, or never need the room."""
    if fault == "full disk":
        job.fill_disk(int(2 ** rng.uniform(6, 16)))
        return {0, 1}
    if fault.startswith("kill"):
        for process in job.members()[-1:] if fault == "kill one" else job.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return {0, 1, -signal.SIGKILL}
    number = getattr(signal, fault)
    (job.signal_all if rng.random() < 0.5 else job.process.send_signal)(number)
    return {0, 130 if fault == "SIGINT" else 75}


def play_rounds(config, folder, unbroken, seeds):
    """Each round has two faults. Returns how many of each kind ended a run."""
    torch.set_num_threads(1)
    hits = collections.Counter()
    main(["train", str(config), "--out", str(folder / "warm-up")])
    started = time.monotonic()
    finish(config, folder / "timed")
    step_seconds = (time.monotonic() - started) / STEPS
    for seed in seeds:
        rng, out = random.Random(seed), folder / str(seed)
        for fault in (FAULTS[seed % len(FAULTS)], rng.choice(FAULTS)):
            job = train(config, out, *rng.choice(LAYOUTS))
            # A moment within a random step, so that a slow machine spreads the faults as widely.
            job.wait_for(BEGUN)
            if logged := rng.randrange(STEPS):
                job.wait_for(f"step {logged}: reward")
            time.sleep(rng.uniform(0, step_seconds))
            allowed, status = strike(job, fault, rng), job.status()
            assert status in allowed, (seed, fault, job.output)
            hits[fault] += status != 0
        assert finish(config, out, *rng.choice(LAYOUTS)) == unbroken, seed
    return hits


@pytest.mark.parametrize("rounds", [3, pytest.param(100, marks=pytest.mark.slow)])
def test_faults_at_random_moments_change_nothing(config, unbroken, tmp_path, rounds):
    hits = warm(play_rounds, config, tmp_path, unbroken, range(1, 1 + rounds), timeout=60 * rounds)
    print(f"{rounds} rounds; runs ended by each fault: {dict(hits)}")
    assert hits.total() >= rounds / 2


def stop_in_a_reward(config, out, flags, labels, send):
    job = train(config, out, *flags, HANG=" ".join(labels), HANG_AFTER=1, TMPDIR=out.parent)
    assert job.wait_for("hanging in"), job.output
    send(job)
    status = job.status(seconds=30)
    left = leftovers(out) + [path.name for path in out.parent.glob("rl-megatron-*")]
    saved = os.listdir(out / "checkpoints"), len(read_metrics(out))
    return status, job.output, left, saved, finish(config, out)


def to_command(number):
    return lambda job: job.process.send_signal(number)


def to_the_other_rank(job):
    hanging = int(re.search(r"hanging in (\d+)", job.output)[1])
    next(rank for rank in job.members()[1:] if rank.pid != hanging).terminate()


@pytest.mark.parametrize(
    ("flags", "labels", "send", "status", "step"),
    [
        (("--tp", 2), TRAINED, to_command(signal.SIGTERM), 75, 1),
        ((), HELD_OUT, to_command(signal.SIGUSR1), 75, 2),
        (("--dp", 2), HELD_OUT, lambda job: job.signal_all(signal.SIGINT), 130, 2),
        (("--dp", 2), HELD_OUT[:1], to_the_other_rank, 75, 2),
    ],
    ids=["SIGTERM in sampling", "SIGUSR1 in an evaluation", "Ctrl-C", "one rank"],
)
def test_a_signal_saves_the_last_finished_step(
    config, unbroken, tmp_path, flags, labels, send, status, step
):
    found, output, left, saved, resumed = warm(
        stop_in_a_reward, config, tmp_path / "out", flags, labels, send
    )
    assert (found, left) == (status, []), output
    assert f"saved step {step}" in output
    assert saved == ([f"step-{step:06d}"], 1)  # step 2 is logged with its evaluation
    assert resumed == unbroken


def test_a_second_ctrl_c_does_not_wait_for_the_update(config, tmp_path):
    def interrupt_twice():
        job = train(config, tmp_path / "out", *lingering(tmp_path, 'print("in"); time.sleep(600)'))
        for text in ("\nin\n", "Ctrl-C again"):
            assert job.wait_for(text), job.output
            job.signal_all(signal.SIGINT)
        return job.status(seconds=30)

    assert warm(interrupt_twice) == 130


OWN_SIGNALS = """
import multiprocessing, os, signal, time

calls = []

def reward(response):
    calls.append(response)
    if len(calls) == 1:  # as code that is run with a time limit is
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join()
    if len(calls) == 20:
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(600)
    return len(response)
"""


def test_a_run_on_servers_stops_for_its_own_signal_and_not_for_a_child_s(tmp_path):
    config = write_run(tmp_path)
    (tmp_path / "signals.py").write_text(OWN_SIGNALS)
    with Server(tmp_path / "model") as server:
        flags = settings(sampling__engine="vllm", sampling__urls=[server.url], sampling__lag=1)
        flags += settings(data__reward=f"{tmp_path}/signals.py:reward")
        status, _, error = command("train", config, "--out", tmp_path / "out", *flags)
    assert status == 75, error
    step = len(read_metrics(tmp_path / "out"))
    assert f"stopped by SIGUSR1\nStep {step} is saved" in error
    assert os.listdir(tmp_path / "out/checkpoints") == [f"step-{step:06d}"]


LINGER = """
import os, signal, time
import torch.distributed as dist

def loss(inputs):
    if dist.get_rank() == 1:
        {}
    return inputs.log_probs
"""


def lingering(folder, line):
    """Flags for two ranks, of which the second runs this line in its loss."""
    (folder / "linger.py").write_text(LINGER.format(line))
    return "--dp", 2, "--set", f"algorithm.loss={folder}/linger.py:loss"


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("time.sleep(600)", r"training step 1:\n.*linger.py\", line 7, in loss\n +time.sleep"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "which does not answer"),
    ],
    ids=["asleep", "stopped"],
)
def test_a_hang_names_the_rank_that_is_behind(config, tmp_path, line, told):
    def hang():
        flags = lingering(tmp_path, line)
        job = train(config, tmp_path / "out", *flags, RL_MEGATRON_TIMEOUT_MINUTES=0.1)
        return job.status(), job.output

    status, output = warm(hang)
    assert status == 1
    assert re.search(f"(?s)rl-megatron: rank 0 timed out.* Behind is rank 1, .*{told}", output), (
        output
    )


def start_cold(program, config, out, **environment):
    environment = {"OUT": out, "TMPDIR": out.parent} | environment
    return psutil.Popen(
        [
            sys.executable,
            *program,
            "-m",
            "rl_megatron",
            "train",
            config,
            "--out",
            out,
            "--resume",
            "--dp=2",
        ],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def until_it_hangs(job):
    assert any("hanging in" in line for line in job.stdout)
    return job.children(recursive=True)


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"--master-port={free.getsockname()[1]}"


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["own", "torchrun"])
def test_sigterm_to_a_whole_job_leaves_a_checkpoint_and_no_process(
    config, unbroken, tmp_path, launcher
):
    out, program = tmp_path / "out", [*TORCHRUN, free_port()] if launcher == "torchrun" else []
    with start_cold(program, config, out, HANG=" ".join(TRAINED), HANG_AFTER=1) as job:
        members = until_it_hangs(job)
        os.killpg(job.pid, signal.SIGTERM)
        output, _ = job.communicate(timeout=30)
    assert "Step 1 is saved" in output
    assert job.returncode == (1 if program else 75)  # torchrun has a status of its own
    assert psutil.wait_procs(members, timeout=10)[1] == []
    assert leftovers(out) == list(tmp_path.glob("rl-megatron-*")) == []
    assert warm(finish, config, out) == unbroken


DIE_ONCE = """
import os, signal, sys
import rl_megatron
from rl_megatron.cli import main

update = rl_megatron.Trainer.update

def die_once(trainer, samples):
    is_first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    if is_first_try and trainer.step == 3 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return update(trainer, samples)

rl_megatron.Trainer.update = die_once
if status := main(sys.argv[1:]):
    sys.exit(status)
"""


@pytest.mark.parametrize("is_forked", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_torchrun_starts_a_killed_job_again(config, unbroken, tmp_path, is_forked):
    def forked():
        from torch.distributed import run

        job = Job(*TORCHRUN[2:], "--start-method=fork", "--run-path", *arguments, entry=run.main)
        return job.status(), job.output

    (tmp_path / "die_once.py").write_text(DIE_ONCE)
    arguments = [free_port(), "--max-restarts=1", tmp_path / "die_once.py", "train", config]
    arguments += ["--out", tmp_path / "out", "--resume", "--dp=2"]
    if is_forked:
        status, output = warm(forked)
    else:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, *TORCHRUN, *arguments], timeout=280, **pipes)
        status, output = done.returncode, done.stdout
    assert status == 0, output
    assert output.count(BEGUN) == 2
    assert results(tmp_path / "out") == unbroken


def test_a_signal_to_torchrun_s_ranks_is_not_undone_by_a_restart(config, tmp_path):
    def forked():
        from torch.distributed import run

        job = Job(*TORCHRUN[2:], "--start-method=fork", "--run-path", *arguments, entry=run.main)
        return job.status(), job.output

    (tmp_path / "stop_once.py").write_text(DIE_ONCE.replace("SIGKILL", "SIGTERM"))
    arguments = [free_port(), "--max-restarts=2", tmp_path / "stop_once.py", "train", config]
    arguments += ["--out", tmp_path / "out", "--resume", "--dp=2", "--steps=9"]
    status, output = warm(forked)
    assert status != 0, output
    assert output.count(BEGUN) == 1
    assert "so it stays stopped" in output
    assert os.listdir(tmp_path / "out/checkpoints") == ["step-000004"]
