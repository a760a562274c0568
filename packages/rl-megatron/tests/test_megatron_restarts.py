"""With `max_restarts`, a run that loses a rank goes on by itself, and ends as an unbroken one."""

import json
import shutil

import pytest
import torch
from megatron_faults import STEPS, Job, leftovers, results, warm, write_task
from test_megatron_faults import TORCHRUN, free_port

import rl_megatron
from rl_megatron import Layout, RunError
from rl_megatron._dist import local
from rl_megatron._dist.launch import launch_with_restarts
from rl_megatron._dist.launcher import NoRoom, RankLost
from rl_megatron._run.restarts import Signature
from rl_megatron._store.folder import RunFolder
from rl_megatron.cli import main

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")

# FAULTS has a line of code for each of some steps. The last rank runs each once, in that update.
FAULTY = """
import json, os, pathlib, signal, time
import torch.distributed as dist

def loss(inputs):
    out = pathlib.Path(os.environ["OUT"])
    log = out / "metrics.jsonl"
    step = 1 + (log.read_text().count("\\n") if log.exists() else 0)
    line = json.loads(os.environ.get("FAULTS", "{}")).get(str(step))
    done = out.with_name(f"fault-{step}")
    if line and dist.get_rank() == dist.get_world_size() - 1 and not done.exists():
        while step > 2 and not (out / "checkpoints/step-000002").exists():
            time.sleep(0.01)
        done.touch()
        exec(line)
    return -inputs.advantages * inputs.log_probs
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
ABORT = "os.abort()"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_task(tmp_path_factory.mktemp("restarts"))
    path.with_name("faulty.py").write_text(FAULTY)
    path.write_text('algorithm.loss = "faulty.py:loss"\n' + path.read_text())
    return path


def train(config, out, *flags, restarts=0, faults=(), entry=main, **environment):
    flags += ("--out", out, "--set", f"max_restarts={restarts}")
    environment |= {"OUT": out, "FAULTS": json.dumps(dict(faults))}

    def run():
        job = Job("train", config, *flags, entry=entry, **environment)
        return job.status(), job.output

    return warm(run)


@pytest.fixture(scope="module")
def unbroken(config):
    status, output = train(config, config.parent / "unbroken")
    assert status == 0, output
    return results(config.parent / "unbroken")


def test_a_run_goes_on_after_each_lost_rank_and_with_fewer_after_a_kill(config, unbroken, tmp_path):
    out = tmp_path / "out"
    status, output = train(config, out, "--dp", 2, restarts=2, faults={1: ABORT, 4: KILL})
    assert status == 0, output
    first, second, third = output.split("rl-megatron: rank 1 died of ")
    assert second.startswith("SIGABRT\nrestart 1 of 2, at --dp 2\n")
    assert third.startswith("SIGKILL")
    assert "restart 2 of 2, at --dp 1\n" in third
    assert f"resumed from {out}/checkpoints/step-000002" in third
    assert "step 1:" not in first + third
    assert results(out) == unbroken
    assert leftovers(out) == []


def test_train_returns_the_steps_of_all_its_starts_even_on_one_rank(config, tmp_path):
    def from_python(_):
        settings = {"out": str(out), "max_restarts": 1}
        rl_megatron.train(rl_megatron.load_config(config, settings | {"steps": 1}))
        history = rl_megatron.train(rl_megatron.load_config(config, settings), resume=True)
        print("returned", [row["step"] for row in history])

    out = tmp_path / "out"
    status, output = train(config, out, faults={4: KILL}, entry=from_python)
    assert status == 0, output
    assert "restart 1 of 1, at --dp 1" in output
    assert "returned [2, 3, 4]" in output
    assert results(out)[0][-1]["step"] == STEPS


def test_a_signature_outlasts_a_deleted_lock(tmp_path):
    signature = Signature()
    folder = RunFolder(tmp_path)
    folder.lock()
    signature.write(folder, 3)
    folder.close()
    (tmp_path / ".lock").unlink()
    assert signature.find(tmp_path) == 3
    assert Signature().find(tmp_path) is None


def test_a_signature_that_cannot_be_read_is_not_taken_for_none(tmp_path):
    assert Signature().find(tmp_path) is None
    (tmp_path / ".lock").mkdir()  # it fails to open, as a file on a troubled server does
    with pytest.raises(RunError, match=r"\.lock"):
        Signature().find(tmp_path)


def test_a_restart_never_resumes_the_run_that_overwrite_discards(config, unbroken, tmp_path):
    def dying_before_the_old_run_is_gone(arguments):
        begin = RunFolder.begin

        def die_once(*given):
            if not (mark := tmp_path / "died").exists():
                mark.touch()
                exec(f"import os, signal; {KILL}")
            begin(*given)

        RunFolder.begin = die_once
        return main(arguments)

    out = tmp_path / "out"
    shutil.copytree(config.parent / "unbroken", out)
    options = {"restarts": 2, "faults": {4: KILL}, "entry": dying_before_the_old_run_is_gone}
    status, output = train(config, out, "--overwrite", **options)
    assert status == 0, output
    _, second, third = output.split("rl-megatron: rank 0 died")
    assert "resumed from" not in second
    assert "step 1:" in second
    assert "resumed from" in third  # and what is its own by then is not discarded
    assert results(out) == unbroken


@pytest.mark.parametrize(
    ("faults", "status", "restarts", "told"),
    [
        ({1: "1 / 0"}, 1, 0, "ZeroDivisionError"),
        ({1: "from rl_megatron import InputError; raise InputError('bad')"}, 2, 0, "bad"),
        ({1: "os.kill(os.getpid(), signal.SIGTERM)"}, 75, 0, "stopped by SIGTERM"),
        ({1: ABORT, 4: ABORT}, 1, 1, "max_restarts (1) is used up"),
    ],
    ids=["a mistake", "bad input", "a stop", "too many losses"],
)
def test_what_is_not_tried_again(config, tmp_path, faults, status, restarts, told):
    found, output = train(config, tmp_path / "out", "--dp", 2, restarts=1, faults=faults)
    assert (found, output.count("restart 1 of")) == (status, restarts), output
    assert told in output


@pytest.mark.slow
def test_a_rank_that_hangs_is_lost_too(config, unbroken, tmp_path):
    options = {"restarts": 1, "faults": {4: "time.sleep(600)"}, "RL_MEGATRON_TIMEOUT_MINUTES": 0.2}
    status, output = train(config, tmp_path / "out", "--dp", 2, **options)
    assert (status, "Behind is rank 1" in output) == (0, True), output
    assert results(tmp_path / "out") == unbroken


class LosingGpus(local.LocalLauncher):
    """The real choice of a layout, on a host whose first start fails."""

    def run(self, layout, calls):
        if self._room is None:
            raise RankLost("a GPU has failed")
        if layout.world_size > self._room:
            self.start(layout).__enter__()
        return calls[0]()


@pytest.mark.parametrize(
    ("sizes", "left", "expected"),
    [
        ({"dp": 4, "tp": 2}, 8, (4, 1)),
        ({"dp": 4, "tp": 2}, 7, (3, 1)),
        ({"dp": 4, "tp": 2, "ep": 4}, 7, (2, 4)),
        ({"dp": 8, "ep": 8}, 6, (6, 2)),
        ({"dp": 2, "pp": 4}, 3, None),
    ],
)
def test_the_largest_dp_that_fits_the_working_gpus_is_taken(monkeypatch, sizes, left, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    script = f"import os; assert int(os.environ['CUDA_VISIBLE_DEVICES']) >= {8 - left}"
    monkeypatch.setattr(local, "_TRY_DEVICE", script)
    launcher = LosingGpus()

    def restart():
        return launch_with_restarts(launcher, Layout(**sizes), lambda x, _: (x.dp, x.ep), 1)

    if expected is None:
        with pytest.raises(RunError, match="even at --dp 1: 3 of this host's devices") as caught:
            restart()
        assert not isinstance(caught.value, NoRoom)
    else:
        assert restart() == expected
    assert launcher._environment["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, range(8 - left, 8)))


# Rank 1 gets the signal in the first attempt, while the command is still reading its settings.
EARLY = """
import os, pathlib, signal, sys, time
from rl_megatron import cli
from rl_megatron._commands import handlers

settings = handlers.settings

def struck(*arguments, **options):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.{})
        time.sleep(600)
    return settings(*arguments, **options)

handlers.settings = struck
if status := cli.main(sys.argv[1:]):
    sys.exit(status)
"""


@pytest.mark.parametrize("number", ["SIGTERM", "SIGKILL"])
def test_torchrun_tells_an_early_stop_from_an_early_death(config, tmp_path, number):
    def forked():
        from torch.distributed import run

        launcher = *TORCHRUN[2:], "--start-method=fork", "--run-path", free_port()
        job = Job(*launcher, "--max-restarts=1", *arguments, entry=run.main, OUT=out)
        return job.status(), job.output

    out = tmp_path / "out"
    (tmp_path / "early.py").write_text(EARLY.format(number))
    arguments = [tmp_path / "early.py", "train", config, "--out", out, "--resume", "--dp=2"]
    status, output = warm(forked)
    is_stop = number == "SIGTERM"
    assert (status != 0, "so it stays stopped" in output) == (is_stop, is_stop), output
    assert (out / f"checkpoints/step-{STEPS:06d}").exists() != is_stop
