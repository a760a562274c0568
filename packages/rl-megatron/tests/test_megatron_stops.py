"""A failure saves the last finished step, and losing the terminal is no failure."""

import os
import pty
import signal
import sys

import pytest
import torch
from megatron_faults import STEPS, Job, results, warm, write_task
from megatron_fixtures import command, read_metrics

from rl_megatron import Learner, RunError, Trainer
from rl_megatron._learner.learner import network_of
from rl_megatron._logs.loggers import JsonLines
from rl_megatron.cli import main

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")

# The line in TROUBLE runs in the last rank's reward or loss, once AFTER steps are logged.
TROUBLED = """
import os, pathlib, signal, sys, tempfile
import torch.distributed as dist

OUT = pathlib.Path(os.environ["OUT"])

def trouble(place, inputs=None):
    log = OUT / "metrics.jsonl"
    is_due = log.exists() and log.read_text().count("\\n") == int(os.environ.get("AFTER", -1))
    if is_due and place == os.environ["PLACE"] and dist.get_rank() == dist.get_world_size() - 1:
        exec(os.environ["TROUBLE"])

def brevity(response, label):
    trouble("held out" if label in ("w10", "w11") else "reward")
    return -len(response) / 10

def loss(inputs):
    trouble("loss", inputs)
    return -inputs.advantages * inputs.log_probs
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_task(tmp_path_factory.mktemp("stops"))
    path.with_name("troubled.py").write_text(TROUBLED)
    text = path.read_text().replace("task.py:brevity", "troubled.py:brevity")
    more = 'save_every = 50\nalgorithm.loss = "troubled.py:loss"\nalgorithm.epochs = 2'
    path.write_text(text.replace("save_every = 2", more))
    return path


def train(config, out, *flags, entry=main, **environment):
    job = Job(
        "train", config, "--out", out, "--resume", *flags, entry=entry, OUT=out, **environment
    )
    return job.status(), job.output


@pytest.fixture(scope="module")
def unbroken(config):
    status, output = warm(train, config, config.parent / "unbroken")
    assert status == 0, output
    return results(config.parent / "unbroken")


# In the second epoch, so after an optimizer step has moved the policy.
LATE = "inputs.log_probs.equal(inputs.old_log_probs) or 1 / 0"


@pytest.mark.parametrize(
    ("flags", "place", "after", "trouble", "status", "saved"),
    [
        ((), "reward", 2, "1 / 0", 2, 2),
        (("--dp", 2), "reward", 2, "1 / 0", 2, 2),
        (("--tp", 2), "held out", 1, "1 / 0", 2, 2),
        ((), "loss", 2, LATE, 1, 2),
        (("--dp", 2, "--distributed-optimizer"), "loss", 2, LATE, 1, 2),
    ],
    ids=["reward", "one rank's reward", "evaluation", "loss", "one rank's loss"],
)
def test_a_mistake_is_told_by_its_line_and_costs_no_finished_step(
    config, unbroken, tmp_path, flags, place, after, trouble, status, saved
):
    def fail_and_go_on():
        failed = train(config, out, *flags, PLACE=place, AFTER=after, TROUBLE=trouble)
        return *failed, os.listdir(out / "checkpoints"), train(config, out)

    out = tmp_path / "out"
    found, output, checkpoints, resumed = warm(fail_and_go_on)
    assert (found, checkpoints) == (status, [f"step-{saved:06d}"]), output
    message = output[output.index("rl-megatron: ") :]
    assert "ZeroDivisionError" in message
    assert "troubled.py:11" in message
    assert f"Step {saved} is saved" in message
    assert "Traceback" not in output
    assert len(message.splitlines()) < 8
    assert resumed[0] == 0, resumed[1]
    assert results(out) == unbroken


@pytest.mark.parametrize("failing", [(0, 1), pytest.param((1,), marks=pytest.mark.slow)])
def test_any_other_failure_saves_if_every_rank_has_it(config, tmp_path, failing):
    def with_a_bug(arguments):
        update = Trainer.update

        def fail_in_step_two(trainer, samples):
            if trainer.step == 1 and torch.distributed.get_rank() in failing:
                raise LookupError("a bug")
            return update(trainer, samples)

        Trainer.update = fail_in_step_two
        return main(arguments)

    status, output = warm(lambda: train(config, tmp_path / "out", "--dp", 2, entry=with_a_bug))
    assert (status, "LookupError: a bug" in output) == (1, True), output
    assert (tmp_path / "out/checkpoints/step-000001").exists() == (0 in failing)


@pytest.mark.parametrize(
    "layout",
    [
        ("--dp", 2),
        pytest.param(
            ("--dtype", "bfloat16", "--dp", 2, "--distributed-optimizer"), marks=pytest.mark.slow
        ),
    ],
)
def test_a_built_in_update_that_fails_after_an_optimizer_step_is_taken_back(tmp_path, layout):
    def with_a_bug(arguments):
        optimizer_step = Learner.optimizer_step

        def fail_in_the_critics_second(learner, **options):
            if learner.steps == 1 and network_of(learner).is_critic:
                raise LookupError("a bug")
            return optimizer_step(learner, **options)

        Learner.optimizer_step = fail_in_the_critics_second
        return main(arguments)

    def three_starts():
        flags = ("--algorithm", "ppo", "--steps", 3, "--set", "save_every=50", *layout)
        failed = train(config, tmp_path / "out", *flags, entry=with_a_bug)
        return failed, [train(config, tmp_path / name, *flags) for name in ("out", "unbroken")]

    config = write_task(tmp_path)
    (status, output), others = warm(three_starts)
    assert (status, "Step 1 is saved" in output) == (1, True), output
    assert [status for status, _ in others] == [0, 0], others
    # With the lag, step 2's episodes are from weights that the checkpoint no longer has.
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_a_failure_between_two_steps_keeps_what_a_lag_has_drawn(config, unbroken, tmp_path):
    def with_a_disk_that_is_full_for_a_moment(arguments):
        def fail(logger, metrics, episodes):
            raise RunError("cannot write the log")

        JsonLines.log = fail
        return main(arguments)

    def fail_and_go_on():
        failed = train(config, tmp_path / "out", entry=with_a_disk_that_is_full_for_a_moment)
        return failed, train(config, tmp_path / "out")

    (_, output), resumed = warm(fail_and_go_on)
    assert "Step 1 is saved" in output
    assert resumed[0] == 0, resumed[1]
    assert results(tmp_path / "out") == unbroken


FAILS_LATE = """
import os
from rl_megatron import BaseAlgorithm

class Late(BaseAlgorithm):
    def update(self, update):
        self.state["updates"] = self.state.get("updates", 0) + 1
        self.policy.forward_backward(update.samples, lambda tokens: -tokens.scores)
        self.policy.optimizer_step()
        1 / (self.state["updates"] - int(os.environ.get("FAIL_AT", 0)))
        return self.state
"""


def test_an_algorithm_that_fails_after_its_optimizer_step_is_taken_back(config, tmp_path):
    def three_starts():
        flags = ("--algorithm", f"{tmp_path}/late.py:Late", "--dtype", "bfloat16")
        flags += ("--set", "algorithm.kl_coef=0")
        failed = train(config, tmp_path / "out", *flags, FAIL_AT=3)
        return failed, [train(config, tmp_path / name, *flags) for name in ("out", "unbroken")]

    (tmp_path / "late.py").write_text(FAILS_LATE)
    (status, output), others = warm(three_starts)
    assert (status, "late.py:10, in update" in output) == (1, True), output
    assert "Step 2 is saved" in output
    assert [status for status, _ in others] == [0, 0], others
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def on_a_terminal_that_hangs_up(arguments):
    controller, terminal = pty.openpty()
    for descriptor in (1, 2):
        os.dup2(terminal, descriptor)
    os.close(controller)
    return main(arguments)


def into_a_closed_pipe(arguments):
    source, sink = os.pipe()
    os.dup2(sink, 1)
    os.close(source)
    return main(arguments)


def in_latin_1(arguments):
    sys.stdout.reconfigure(encoding="latin-1", errors="strict")
    return main(arguments)


@pytest.mark.parametrize(
    ("entry", "flags", "trouble"),
    [
        (on_a_terminal_that_hangs_up, ("--dp", 2), "os.killpg(0, signal.SIGHUP); print(1)"),
        (into_a_closed_pipe, (), "print('x' * 100_000, flush=True)"),
        (in_latin_1, (), "print('\\u221a2')"),
    ],
    ids=["hang-up", "closed pipe", "Latin-1"],
)
def test_the_run_goes_on_without_its_terminal(config, unbroken, tmp_path, entry, flags, trouble):
    def run():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        settings = {"PLACE": "reward", "AFTER": 1, "TROUBLE": trouble}
        return train(config, tmp_path / "out", *flags, entry=entry, **settings)

    status, output = warm(run)
    assert status == 0, output
    assert ("\\u221a2" in output) == (entry is in_latin_1)
    assert results(tmp_path / "out") == unbroken


def test_a_reward_may_change_the_directory_even_to_one_that_it_removes(config, unbroken, tmp_path):
    def in_tmp_path():
        os.chdir(tmp_path)
        trouble = "os.chdir(gone := tempfile.mkdtemp(dir=OUT.parent)); os.rmdir(gone)"
        os.environ.update(OUT=str(tmp_path / "out"), PLACE="reward", AFTER="1", TROUBLE=trouble)

    status, _, error = command("train", config, "--out", "out", before=in_tmp_path)
    assert status == 0, error
    assert len(read_metrics(tmp_path / "out")) == STEPS
    assert results(tmp_path / "out") == unbroken
