"""`sampling.lag` with the built-in engine, and the episodes that a checkpoint then holds."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from megatron_fixtures import command, model_bytes, on_ranks, read_metrics
from megatron_server import read_lines, settings, write_run
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import InputError, load_config
from rl_testing import RankError

LAGGED = ["--exact", *settings(sampling__lag=2, save_rollouts=True)]


def train(config, out, *flags, status=0, **options):
    found, printed, error = command("train", config, "--out", out, *flags, **options)
    assert found == status, error
    return printed + error


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("lag"))


@pytest.fixture(scope="module")
def whole(config):
    train(config, config.parent / "whole", *LAGGED, "--steps", 5)
    return config.parent / "whole"


@pytest.fixture(scope="module")
def killed(config):
    """Killed in its second update, after the first step's checkpoint."""

    def die_in_the_second_update():
        update = rl_megatron.Trainer.update

        def update_or_die(self, samples):
            if not self.step:
                return update(self, samples)
            while not (out / "checkpoints/step-000001").exists():  # a thread is writing it
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        rl_megatron.Trainer.update = update_or_die

    out = config.parent / "killed"
    with pytest.raises(RankError, match="SIGKILL"):
        train(config, out, *LAGGED, *settings(save_every=1), before=die_in_the_second_update)
    return out


@pytest.fixture
def out(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "out")


def gap(model, rollouts):
    """How far a step's stored log-probabilities are from this model's."""
    network, gaps = AutoModelForCausalLM.from_pretrained(model), []
    for row in read_lines(rollouts):
        tokens, count = torch.tensor(row["tokens"]), row["response_length"]
        table = (network(tokens[None]).logits[0, -count - 1 : -1] / 0.7).log_softmax(-1)
        stored = torch.tensor(row["rollout_log_probs"])
        gaps.append((table[range(count), tokens[-count:]] - stored).abs().max().item())
    return max(gaps)


def test_the_lag_fixes_which_weights_draw_each_step(config, whole, killed):
    files = sorted((whole / "rollouts").iterdir())
    first = [gap(config.parent / "model", file) < 1e-4 for file in files]
    after_one_step = [gap(killed / "hf", file) < 1e-4 for file in files]
    assert first == [True, True, True, False, False]
    assert after_one_step == [False, False, False, True, False]
    assert [row["lag"] for row in read_metrics(whole)] == [0, 1, 2, 2, 2]
    assert [row["sampler_gap"] > 0 for row in read_metrics(whole)] == [False] + [True] * 4
    assert 'correction = "truncate"' in (whole / "resolved.toml").read_text()
    labels = [row["label"] for row in read_lines(whole / "samples.jsonl")[::4]]
    assert len(set(labels[:7])) == 7  # an epoch


def test_a_killed_run_and_then_a_finished_one_resume_to_the_bit(config, whole, out):
    printed = train(config, out, *LAGGED, "--resume", "--tp", 2, ranks=2)
    assert "holds 2 step(s) of episodes, drawn ahead; the run trains on those first" in printed
    assert len(read_metrics(out)) == 3
    train(out / "resolved.toml", out, "--resume", "--steps", 5, "--tp", 1)
    assert read_lines(out / "samples.jsonl") == read_lines(whole / "samples.jsonl")
    assert read_metrics(out) == read_metrics(whole)
    assert model_bytes(out) == model_bytes(whole)


def test_other_settings_and_step_keep_what_was_drawn(config, whole, out):
    inputs = ("--config", config, "--rollouts", whole / "rollouts/step-000001.jsonl")
    status, printed, _ = command("step", *inputs, "--out", out, "--resume")
    assert (status, "they are kept for train" in printed) == (0, True)
    printed = train(config, out, "--resume", "--steps", 5, *settings(sampling__group_size=2))
    assert "drawn ahead with the earlier settings" in printed
    rows, unbroken = read_lines(out / "samples.jsonl"), read_lines(whole / "samples.jsonl")
    assert rows[8:24] == [row | {"step": row["step"] + 1} for row in unbroken[8:24]]
    assert [row["label"] for row in rows[24:]] == [row["label"] for row in unbroken[24:32:2]]
    assert [row.get("lag") for row in read_metrics(out)[2:]] == [2, 3, None]
    assert not list(out.glob("checkpoints/*/episodes.json"))


def load_damaged(config, checkpoint):
    """Flip a bit in each file in turn, and then load the whole checkpoint."""
    import logging

    trainer, told = rl_megatron.Trainer(config), []
    for name in json.loads((checkpoint / "manifest.json").read_text())["files"]:
        content = bytearray(good := (checkpoint / name).read_bytes())
        content[-5] ^= 1
        (checkpoint / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name}: the checkpoint is damaged"):
            trainer.load_checkpoint(checkpoint)
        (checkpoint / name).write_bytes(good)
        told.append(name)
    logger = logging.getLogger("rl_megatron._dist.notices")
    logger.addFilter(lambda record: told.append(record.getMessage()))
    trainer.load_checkpoint(checkpoint)
    return told


def test_a_flipped_bit_is_named_and_a_trainer_says_what_it_leaves(config, out):
    checkpoint = out / "checkpoints/step-000001"
    (told,) = on_ranks(load_damaged, load_config(config), checkpoint)
    assert "episodes.json" in told
    assert any(name.endswith(".safetensors") for name in told)
    assert "also holds episodes drawn ahead" in told[-1]


def test_a_damaged_checkpoint_leaves_the_folder_as_it_was(config, out):
    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    (tensors,) = out.glob("checkpoints/*/*.safetensors")
    size = tensors.stat().st_size
    os.truncate(tensors, size // 2)
    os.truncate(tensors, size)
    before = contents()
    assert f"{tensors}: the checkpoint is damaged" in train(config, out, "--resume", status=2)
    assert contents() == before


@pytest.mark.parametrize(
    ("changes", "correction"),
    [
        ({}, "none"),
        ({"sampling.lag": 1, "algorithm.name": "ppo"}, "truncate"),
        ({"sampling.lag": 1, "algorithm.correction": "none"}, "none"),
    ],
)
def test_a_lag_corrects_unless_told_otherwise(config, changes, correction):
    assert load_config(config, changes).algorithm.correction == correction
    assert load_config(config).algorithm.correction == "none"
