"""Gradients, updated weights and metrics against `transformers` and autograd."""

import dataclasses
import itertools
import math
import random

import pytest
import torch
from megatron_fixtures import (
    VOCAB,
    layout_id,
    make_config,
    make_model,
    make_samples,
    on_ranks,
    slow,
)
from megatron_reference import Reference, mask_of

import rl_megatron
from rl_megatron import InputError, Sample


def train(config, batches, loss=None):
    from rl_megatron._run.trainer import trained_networks
    from rl_megatron._store.state import whole_state

    trainer = rl_megatron.Trainer(config, loss=loss)
    metrics = [trainer.update(samples) for samples in batches]
    state = {
        (name, kind): {key: tensor.cpu() for key, tensor in whole_state(network, kind)}
        for name, network in trained_networks(trainer).items()
        for kind in ("master", "exp_avg")
    }
    return metrics, state, {key: tensor.cpu() for key, tensor in trainer.weights()}


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm().clamp(min=1e-7)).item()


def check_against_reference(config, batches, results, bound=1e-4):
    reference = Reference(config)
    start = {
        name: {k: w.clone() for k, w in reference.weights(name).items()}
        for name in ("policy", "critic")
    }
    metrics, state, weights = results[0]
    for step, (samples, found) in enumerate(zip(batches, metrics, strict=True)):
        for key, value in reference.update(samples).items():
            assert found[key] == pytest.approx(value, rel=bound, abs=bound / 50), (step, key)
    for name in {name for name, _ in state}:
        expected, (adam, _) = (
            reference.weights(name),
            reference.optimizers[getattr(reference, name)],
        )
        assert state[name, "master"].keys() == expected.keys()
        for key, param in getattr(reference, name).named_parameters():
            # Adam's first moment is the running mean of the clipped gradients.
            gradient = adam.state[param]["exp_avg"]
            assert relative_error(state[name, "exp_avg"][key], gradient) < 2 * bound, key
            moved = expected[key] - start[name][key]
            error = (state[name, "master"][key] - expected[key]).norm()
            assert error <= 5 * bound * moved.norm() + 2e-7 * expected[key].norm(), key
    for other_metrics, _, other_weights in results:
        assert other_metrics == metrics
        for key, master in state["policy", "master"].items():
            assert torch.equal(other_weights[key], master.to(weights[key].dtype)), key


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama", {}),
        ("qwen2", {}),
        slow("qwen3", {"recompute": True}),
        slow("llama", {"dp": 2}),
        slow("llama", {"tp": 2}),
        slow("llama", {"cp": 2}),
        ("llama", {"pp": 2, "recompute": True, "max_tokens": 32}),
        ("qwen3", {"pp": 2, "vpp": 2, "max_tokens": 32}),
        ("qwen2", {"tp": 2, "dp": 2, "distributed_optimizer": True}),
        slow("qwen3", {"cp": 4, "distributed_optimizer": True}),
        ("odd", {"tp": 3}),
        slow("odd", {"cp": 3}),
        ("odd", {"dp": 3, "distributed_optimizer": True}),
        slow("odd", {"pp": 3, "vpp": 2}),
        slow("qwen3", {"tp": 2, "cp": 2, "pp": 2}),
    ],
    ids=layout_id,
)
def test_ppo_matches_transformers_at_each_layout(tiny, model, layout):
    config = make_config(tiny(model), layout, {"name": "ppo", "kl_coef": 0.1})
    batches = [make_samples(0), make_samples(1)]
    check_against_reference(config, batches, on_ranks(train, config, batches))


@pytest.mark.parametrize("layout", [{}, {"dp": 2}, {"tp": 2}, {"cp": 2}], ids=layout_id)
def test_default_grpo_matches_transformers(tiny, layout):
    config = make_config(tiny("llama"), layout, optimizer={"max_grad_norm": 0})
    check_against_reference(config, [make_samples()], on_ranks(train, config, [make_samples()]))


def train_on_the_other_products(config, batches):
    from rl_megatron._learner import network

    is_slow = network.is_blas_slow()
    network.is_blas_slow = lambda: not is_slow
    return train(config, batches)


@pytest.mark.parametrize(
    ("model", "layout"), [("llama", {"dp": 2}), ("qwen2", {"tp": 2})], ids=layout_id
)
def test_the_products_that_other_processors_get_match_too(tiny, model, layout):
    config = make_config(tiny(model), layout, {"name": "ppo", "kl_coef": 0.1})
    batches = [make_samples(0), make_samples(1)]
    check_against_reference(config, batches, on_ranks(train_on_the_other_products, config, batches))


ALGORITHMS = [
    {"name": "dr_grpo", "constant_length": 50},
    {"name": "dapo", "epochs": 2, "dual_clip": 1.05, "entropy_coef": 0.05},
    {"name": "gspo", "epochs": 2, "clip_low": 0.05, "clip_high": 0.05},
    {"name": "cispo", "mini_batches": 2, "epochs": 2, "clip_high": 0.1},
    {"name": "rloo", "kl_coef": 0.5, "kl_estimator": "k2", "mini_batches": 2},
    {"name": "reinforce_pp", "gamma": 0.9, "correction": "truncate"},
    {"name": "reinforce_pp_baseline", "correction": "mask", "correction_low": 0.5},
    {"name": "grpo", "average": "prompt", "correction": "truncate", "correction_level": "sequence"},
    {"name": "ppo", "mini_batches": 2, "gamma": 0.95, "value_clip": 0.01, "average": "sample"},
]


def train_each(_, configs, batches):
    return [train(config, batches) for config in configs]


def test_every_preset_matches_its_formula_across_cp(tiny):
    optimizer = {"weight_decay": 0.1, "warmup_steps": 3}
    configs = [make_config(tiny("llama"), {"cp": 2}, each, optimizer) for each in ALGORITHMS]
    results = on_ranks(train_each, configs[0], configs, [make_samples()])
    for config, ranks in zip(configs, zip(*results, strict=True), strict=True):
        check_against_reference(config, [make_samples()], ranks)
        if config.algorithm.epochs > 1:
            assert 0 < ranks[0][0][0]["clip_fraction"] < 1
            assert ranks[0][0][0]["kl"] > 0


def test_top_p_replay_temperature_and_another_reference(tiny):
    rng, samples = random.Random(0), []
    for sample in make_samples():
        kept = [rng.sample(range(VOCAB), rng.randrange(6)) for _ in range(sample.response_length)]
        replay = {
            "rollout_top_p_token_ids": list(itertools.chain(*kept)),
            "rollout_top_p_token_offsets": [0, *itertools.accumulate(map(len, kept))],
        }
        samples.append(dataclasses.replace(sample, **replay))
    config = make_config(
        tiny("llama"),
        {"tp": 2, "cp": 2},
        {"kl_coef": 0.01},
        temperature=0.7,
        reference_model=str(tiny("qwen3")),
    )
    check_against_reference(config, [samples], on_ranks(train, config, [samples]))


@pytest.mark.parametrize("sharded", [False, True])
def test_bfloat16_keeps_float32_master_weights(tmp_path, sharded):
    from transformers import AutoModelForCausalLM

    folder = make_model(tmp_path / "float32", "qwen3")
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    rounded.save_pretrained(tmp_path / "rounded")
    layout = {"dp": 2, "tp": 2, "distributed_optimizer": True} if sharded else {}
    # Steps this small vanish in bfloat16, and must still reach the master weights.
    config = make_config(tmp_path / "rounded", layout, {}, {"lr": 5e-5}, dtype="bfloat16")
    results = on_ranks(train, config, [make_samples()])
    assert all(tensor.dtype == torch.bfloat16 for tensor in results[0][2].values())
    check_against_reference(config, [make_samples()], results, bound=0.04)


@pytest.mark.parametrize("layout", [{"dp": 3}, {"cp": 2, "pp": 2, "vpp": 2}], ids=layout_id)
def test_ranks_and_batches_with_nothing_to_train(tiny, layout):
    two = [Sample([4, 5, 6], 1, 1.0, 0), Sample([4, 5, 9], 1, 0.0, 0)]
    masked = [Sample([5, 6, 7], 2, 1.0, 0, loss_mask=[0, 0]), Sample([5], 0, 0.0, 0)]
    config = make_config(tiny("llama"), layout, {"name": "gspo", "epochs": 2})

    def run(config):
        nothing = rl_megatron.Trainer(config).update(masked)
        return nothing, train(config, [two])

    nothing, results = zip(*on_ranks(run, config), strict=True)
    assert (nothing[0]["loss"], nothing[0]["grad_norm"], nothing[0]["reward"]) == (0, 0, 0.5)
    check_against_reference(config, [two], results)


@pytest.mark.parametrize("cp", [1, 2, 4])
def test_a_custom_loss_of_one_and_a_half_is_logged_as_that(tiny, cp):
    def constant_with_gradient(inputs):
        return 1.5 - inputs.advantages * (inputs.log_probs - inputs.old_log_probs)

    samples = [sample for sample in make_samples() if mask_of(sample).any()]
    config = make_config(tiny("llama"), {"cp": cp})
    (metrics,), _, _ = on_ranks(train, config, [samples], constant_with_gradient)[0]
    assert metrics["loss"] == pytest.approx(1.5, rel=1e-6)
    assert metrics["grad_norm"] == pytest.approx(
        Reference(config).update(samples)["grad_norm"], 1e-4
    )


def test_the_final_reward_lands_on_the_cp_rank_that_scores_the_last_token(tiny):
    def advantages_here(config):
        seen = []

        def record(inputs):
            seen.extend(inputs.advantages.tolist())
            return inputs.log_probs

        rl_megatron.Trainer(config, loss=record).update([Sample(list(range(10)), 2, 1.0, 0)])
        return seen

    algorithm = {"name": "ppo", "gae_lambda": 0.5, "whiten": False}
    whole, split = (make_config(tiny("llama"), {"cp": cp}, algorithm) for cp in (1, 2))
    assert on_ranks(advantages_here, whole) == [[0.5, 1.0]]
    assert on_ranks(advantages_here, split) == [[], [0.5, 1.0]]


def test_the_end_token_is_trained_although_it_is_the_pad_id(tiny):
    config, sample = make_config(tiny("llama"), {"tp": 2}), Sample([5, 6, 2], 2, 0.0, 0)
    (found,) = on_ranks(lambda config: rl_megatron.Trainer(config).log_probs([sample]), config)[0]
    reference = Reference(config)
    torch.testing.assert_close(found.cpu(), reference.score(reference.policy, sample)[0])


def test_a_non_finite_gradient_changes_nothing(tiny):
    def run(config):
        poison = [math.inf]
        trainer = rl_megatron.Trainer(config, loss=lambda inputs: inputs.log_probs * poison[0])
        before = dict(trainer.weights())
        skipped = trainer.update(make_samples())
        unchanged = all(torch.equal(before[key], tensor) for key, tensor in trainer.weights())
        poison[0] = 1.0
        return skipped, unchanged, trainer.update(make_samples())

    for exact in (False, True):
        for skipped, unchanged, after in on_ranks(
            run, make_config(tiny("llama"), {"dp": 2}, exact=exact)
        ):
            assert (skipped["skipped"], unchanged, after["skipped"]) == (1, True, 0)
            assert not math.isfinite(skipped["grad_norm"])


@pytest.mark.parametrize("share", [False, True])
def test_known_results_are_not_computed_again(tiny, share):
    def count_tokens(config):
        trainer, seen = rl_megatron.Trainer(config), []
        for learner in (trainer.policy, trainer.reference):
            embedding = learner._network.stages[0].embedding
            embedding.register_forward_hook(lambda _, __, out: seen.append(len(out)))
        totals = []
        for _ in range(2):
            trainer.update(make_samples())
            totals.append(sum(seen))
            seen.clear()
        return totals

    tokens = sum(len(sample.tokens) for sample in make_samples() if mask_of(sample).any())
    tokens -= 2 * 16 * share  # three samples have one prompt of 16 tokens
    config = make_config(tiny("llama"), {"share_prompts": share}, {"kl_coef": 0.1, "epochs": 2})
    # Two training passes; the reference's own pass is needed only once the policy has moved.
    assert on_ranks(count_tokens, config) == [[2 * tokens, 3 * tokens]]


def test_a_fault_on_one_rank_is_raised_on_all(tiny):
    def run(config):
        trainer, rank, errors = rl_megatron.Trainer(config), torch.distributed.get_rank(), []
        outside = [Sample([5, 6 + rank * VOCAB], 1, 0.0, 0)]
        for samples in (outside, make_samples(seed=rank)):
            with pytest.raises(InputError) as error:
                trainer.update(samples)
            errors.append(str(error.value))
        return errors

    for outside, different in on_ranks(run, make_config(tiny("llama"), {"dp": 2})):
        assert "outside the model's vocabulary" in outside
        assert "different samples" in different
