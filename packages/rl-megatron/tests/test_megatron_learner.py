"""The `Learner`, and the loss, family and logger that a user adds in one file each."""

import dataclasses
import json
import shutil

import pytest
import torch
from megatron_fixtures import make_config, make_samples, on_ranks, read_metrics
from megatron_reference import Reference, mask_of
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import Family, InputError, Learner, Sample
from rl_megatron._families.find import find_policy


def negative_log_probability(tokens):
    return {"loss": -tokens.scores / 100, "tokens": torch.ones_like(tokens.scores)}


def supervise(config):
    learner, samples = Learner(config), make_samples()
    before = learner.forward(samples)
    for _ in range(2):  # each step adds up the gradients of two passes
        results = [
            learner.forward_backward(x, negative_log_probability)
            for x in (samples[:4], samples[4:])
        ]
        norm = learner.optimizer_step()
    weights = {name: tensor.cpu() for name, tensor in learner.weights()}
    return before.cpu(), [result.sums for result in results], norm, weights


def test_a_supervised_loop_matches_transformers(tiny):
    config, samples = make_config(tiny("llama"), {"tp": 2, "pp": 2}), make_samples()
    before, sums, norm, weights = on_ranks(supervise, config)[0]
    reference = Reference(config)
    for step in range(2):
        scores = torch.cat([reference.score(reference.policy, sample)[0] for sample in samples])
        if step == 0:
            mask = torch.cat([mask_of(sample) for sample in samples])
            torch.testing.assert_close(before[mask], scores.detach())
            assert not before[~mask].any()
        expected_norm = reference.optimize("policy", reference.policy, -scores.sum() / 100)
    assert sum(each["tokens"] for each in sums) == len(scores)
    assert sum(each["loss"] for each in sums) == pytest.approx(-scores.sum().item() / 100, 1e-5)
    assert norm == pytest.approx(expected_norm, rel=1e-4)
    torch.testing.assert_close(weights, reference.weights("policy"), atol=5e-6, rtol=0)


def test_a_learner_that_is_misused_says_how(tiny, tmp_path):
    def run(config):
        learner, samples = Learner(config), [Sample.unscored([5, 6, 7], 2)]
        with pytest.raises(InputError, match="call forward_backward first"):
            learner.optimizer_step()
        with pytest.raises(InputError, match=r"one value per token, \[2\], and is \[\]"):
            learner.forward_backward(samples, lambda tokens: tokens.scores.sum())
        with pytest.raises(InputError, match="frozen"):
            Learner(config, frozen=True).forward_backward(samples, lambda tokens: tokens.scores)

    on_ranks(run, make_config(tiny("llama")))


def test_each_sample_is_normalised_over_its_own_rollout_vocab_size(tiny):
    samples = [
        Sample([5, 900, 7, 8 + at], 2, 0.0, 0, rollout_vocab_size=size)
        for at, size in enumerate([20, None, 700])
    ]
    config = make_config(tiny("llama"), {"tp": 2})
    found = on_ranks(lambda config: Learner(config).forward(samples).cpu(), config)[0]
    reference = Reference(config)
    expected = torch.cat([reference.score(reference.policy, sample)[0] for sample in samples])
    torch.testing.assert_close(found, expected)
    with pytest.raises(InputError, match="token 8 cannot have been drawn"):
        rl_megatron.step(config, [dataclasses.replace(samples[0], rollout_vocab_size=8)], "unused")


def test_a_loss_is_named_in_the_settings(step, tmp_path):
    (tmp_path / "mine.py").write_text("def flat(tokens):\n    return 0 * tokens.log_probs + 11\n")
    (tmp_path / "run.toml").write_text("[algorithm]\nloss = 'mine.py:flat'\naverage = 'token'\n")
    step("out", "--config", tmp_path / "run.toml", "--dp", 2, ranks=2)
    assert read_metrics(tmp_path / "out")[0]["loss"] == pytest.approx(11)
    misspelt = f"algorithm.loss={tmp_path}/mine.py:flatt"
    assert "did you mean 'flat'" in step("other", "--set", misspelt, status=2)
    assert not (tmp_path / "other").exists()


RENAMED = """
from rl_megatron import Family

FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    names={"down": "model.layers.{layer}.mlp.out.weight"},
    only={"sliding_window": ()},
)
"""


def test_a_family_s_table_is_used_to_load_shard_and_save(step, tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    tensors = load_file(tiny("llama") / "model.safetensors")
    save_file(
        {k.replace("down_proj", "out"): x for k, x in tensors.items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "family.py").write_text(RENAMED)
    family = f"{tmp_path}/family.py:FAMILY"
    with pytest.raises(InputError, match="sliding_window = 4096"):  # the default, if it is left out
        find_policy(make_config(folder, family=family))

    (folder / "config.json").write_text(json.dumps(config | {"sliding_window": None}))
    flags = ("--lr", "2e-3", "--set", "optimizer.eps=1e-3")
    step("theirs", *flags, "--model", folder, "--set", f"family={family}", "--tp", 2, ranks=2)
    step("llama", *flags)
    found = load_file(tmp_path / "theirs/hf/model.safetensors")
    assert "model.layers.3.mlp.out.weight" in found
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "llama/hf").state_dict()
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, expected[name.replace(".out.", ".down_proj.")])


def test_a_family_s_table_is_checked():
    with pytest.raises(InputError, match="did you mean 'query'"):
        Family("a", "A", names={"querry": "q"})
    with pytest.raises(InputError, match="all of query_norm, key_norm"):
        Family("a", "A", names={"query_norm": "q"})
