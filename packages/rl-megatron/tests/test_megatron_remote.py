"""`launch`: a script that drives ranks of its own."""

import asyncio
import inspect
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from megatron_faults import warm
from megatron_fixtures import make_config, make_samples, results

import rl_megatron
from rl_megatron import InputError, Learner, RemoteLearner, RemoteTrainer, RunError, Trainer
from rl_megatron._dist.messages import pack

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")


def in_a_script(function):
    """Its ranks are forked from a process that has the slow imports behind it."""

    def run():
        forking = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda _=None: forking
        function()
        assert psutil.Process().children() == []

    warm(run)


@pytest.fixture
def settings(tiny):
    model = tiny("llama")
    options = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "exact": True, "exact_chunk": 32}
    return lambda **layout: make_config(model, layout, **options)


@pytest.mark.parametrize(("remote", "own"), [(RemoteLearner, Learner), (RemoteTrainer, Trainer)])
def test_every_method_is_there_in_both_forms(remote, own):
    for name, member in inspect.getmembers(own):
        if not name.startswith("_"):
            assert hasattr(remote, name)
            for form in (name, f"{name}_async") if inspect.isfunction(member) else ():
                found = inspect.signature(getattr(remote, form)).parameters
                assert list(found) == list(inspect.signature(member).parameters), form


def session(trainer, folder):
    """The same calls, whichever kind of trainer it is."""
    samples = make_samples()
    found = [results(trainer.update(samples)), trainer.log_probs(samples)]
    trainer.save_checkpoint(folder)
    policy, scale = trainer.policy, torch.tensor(0.5)
    passed = policy.forward_backward(samples, lambda tokens: -scale * tokens.scores)
    found += [passed.sums, passed.scores, policy.optimizer_step(lr=1e-2), policy.steps]
    found += [trainer.critic.forward(samples), trainer.reference.sample_scores(samples)]
    (answers,) = trainer.sample([rl_megatron.Request([5, 6], [1, 2], 4, 1.0, 1.0)])
    found += [[*x.tokens, *x.log_probs, x.version] for x in answers]
    found.append(dict(trainer.weights()))
    trainer.load_checkpoint(folder=folder)
    return [*found, dict(trainer.weights()), trainer.step, policy.context_length]


def test_calls_return_what_a_trainer_of_one_s_own_does(settings, tmp_path):
    def script():
        with rl_megatron.launch(settings(tp=2)) as trainer:
            os.chdir(tmp_path)
            next(trainer.weights())  # a reading that is given up leaves no rank waiting
            found = session(trainer, "saved")
            assert trainer.teacher is None
            assert (tmp_path / "saved/manifest.json").exists()
        with pytest.raises(RunError, match="the trainer is closed"):
            trainer.update(make_samples())
        expected = session(Trainer(settings()), tmp_path / "own")
        torch.testing.assert_close(found, expected, rtol=0, atol=0)

    in_a_script(script)


def test_the_script_works_while_the_ranks_do_and_calls_keep_their_order(settings, tmp_path):
    def gated(tokens):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return -tokens.scores

    async def overlap(trainer):
        samples = make_samples()
        first = trainer.forward_backward_async(samples, gated)
        second = trainer.optimizer_step_async()
        samples.clear()  # the call has its own copy
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(second, 0.05)
        assert not first.done()
        (tmp_path / "go").touch()
        passed, norm = await asyncio.gather(asyncio.create_task(first), _again(second))
        assert (passed.sums["loss"] > 0, norm > 0, trainer.steps) == (True, True, 1)

    async def _again(pending):
        return await pending

    def script():
        with rl_megatron.launch(settings()) as trainer:
            asyncio.run(overlap(trainer))
            assert (
                dict(asyncio.run(trainer.weights_async())).keys() == dict(trainer.weights()).keys()
            )
            trainer.save_model_async(tmp_path / "model")
        assert (tmp_path / "model/model.safetensors").exists()  # leaving the block waited for it

    in_a_script(script)


def test_errors_are_raised_in_the_script_and_only_a_lost_rank_ends_the_others(settings):
    def die(tokens):
        if dist.get_rank():
            os.kill(os.getpid(), signal.SIGKILL)
        return tokens.scores

    def script():
        samples = make_samples()
        with rl_megatron.launch(settings(dp=2)) as trainer:
            with pytest.raises(InputError, match="no gradient to apply"):
                trainer.optimizer_step()
            with pytest.raises(RunError, match=r"(?s)rank 1 failed: ZeroDivisionError.*remote.py"):
                trainer.forward_backward(samples, lambda x: x.scores * (1 / (1 - dist.get_rank())))
            with pytest.raises(RunError, match="TypeError"):
                trainer.update()
            with pytest.raises(InputError, match="must be pickled"):
                trainer.forward_backward(samples, lambda x: trainer)
            after_errors = results(trainer.update(samples))
            with pytest.raises(RunError, match="rank 1 died of SIGKILL"):
                trainer.forward_backward(samples, die)
            assert psutil.Process().children() == []
            with pytest.raises(RunError, match=r"ranks have ended, because .* rank 1 died"):
                trainer.update(samples)
        assert after_errors == results(Trainer(settings()).update(samples))

    in_a_script(script)


def test_no_error_is_lost_and_none_waits_for_the_ranks(settings):
    def fail_while_they_hang():
        with rl_megatron.launch(settings()) as trainer:
            trainer.forward_backward_async(make_samples(), lambda _: time.sleep(600))
            raise KeyError("the script's own")

    def script():
        with pytest.raises(InputError, match="no gradient"), rl_megatron.launch(settings()) as one:
            one.optimizer_step_async()
        with pytest.raises(KeyError):
            fail_while_they_hang()
        with pytest.raises(InputError, match="These work: --tp 1"):
            rl_megatron.launch(settings(tp=3))

    in_a_script(script)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(1.5, requires_grad=True),
        torch.empty(0, 3),
        torch.arange(6).view(2, 3).T.bfloat16(),
        torch.arange(6.0)[::2][:1],
        torch.tensor([True, False]),
    ],
)
def test_any_tensor_survives_the_way(tensor):

    torch.testing.assert_close(pickle.loads(pack(tensor)), tensor.detach(), rtol=0, atol=0)


PLAIN = """
import sys
import rl_megatron

def loss(tokens):
    return -tokens.scores

print("begun")
trainer = rl_megatron.launch(rl_megatron.TrainerConfig(model=sys.argv[1], layout={"dp": 2}))
trainer.forward_backward([rl_megatron.Sample.unscored([5, 6, 7], 2)], loss)
print(trainer.optimizer_step() > 0)
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_ends_even_if_it_closes_nothing(tiny, tmp_path):
    (tmp_path / "plain.py").write_text(PLAIN)
    program = [sys.executable, tmp_path / "plain.py", tiny("llama")]
    done = subprocess.run(program, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout, done.stderr) == (0, "begun\nTrue\n", "")
