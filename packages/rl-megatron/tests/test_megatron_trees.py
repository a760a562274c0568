"""Training on prefix trees, against plain samples in float64 and across layouts."""

import dataclasses
import functools
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from megatron_fixtures import VOCAB, layout_id, make_config, on_ranks
from megatron_reference import Reference, mask_of
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import Learner, Sample
from rl_megatron._algorithm.rollouts import Rollouts
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._batch.trained_rows import TrainedRows
from rl_megatron._batch.trees import exact_sequences, find_trees
from rl_megatron._commands.verify import train_and_digest
from rl_megatron._config import Algorithm
from rl_megatron._dist import notices
from rl_megatron._learner.learner import trained_network_of
from rl_megatron._run.trainer import trained_networks
from rl_megatron._store.state import whole_state

# A critic, a reference, a second pass on moved weights, and a loss that needs whole samples.
ALGORITHM = {
    "name": "ppo",
    "kl_coef": 0.1,
    "epochs": 2,
    "loss": "gspo",
    "gae_lambda": 1.0,  # GSPO takes one advantage a sample.
    "mixed_rewards": "average",
}
EXACT = {"exact": True, "exact_chunk": 8, "exact_tree_tokens": 80}


def tree_samples(seed=0):
    """Every kind of branch, then random ones. Shared tokens train with different advantages."""
    rng = random.Random(seed)

    def text(count):
        return rng.choices(range(3, VOCAB), k=count)

    trunk = text(50)  # CP cuts through this node
    texts = [trunk, trunk, trunk[:-1] + text(1), text(1) + trunk[1:], trunk[:31], text(2)]
    texts += [trunk[:1] + text(3), text(4), trunk + text(9)]
    for _ in range(7):
        stem = rng.choice(texts)
        texts.append(stem[: rng.randint(1, len(stem))] + text(rng.randint(1, 25)))
    samples = []
    for index, tokens in enumerate(texts):
        count = rng.randint(len(tokens) // 2, len(tokens) - 1)
        kept = [rng.sample(range(VOCAB), rng.randint(1, 3)) for _ in range(count)]
        sample = Sample(
            tokens,
            count,
            rng.random(),
            index % 3,
            loss_mask=[int(rng.random() < 0.8) for _ in range(count - 1)] + [1],
            rollout_top_p_token_ids=list(itertools.chain(*kept)),
            rollout_top_p_token_offsets=[0, *itertools.accumulate(map(len, kept))],
        )
        samples.append(sample)
    return samples


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("qwen3", num_hidden_layers=2)


def first_moments(network):
    return {key: tensor.cpu() for key, tensor in whole_state(network, "exp_avg")}


def assert_near(found, expected, key):
    assert (found - expected).norm() <= 2e-4 * expected.norm() + 1e-9, key


def update(config):
    trainer = rl_megatron.Trainer(config)
    metrics = trainer.update(tree_samples())
    return metrics, {name: first_moments(each) for name, each in trained_networks(trainer).items()}


def digest(config):
    return train_and_digest(config, tree_samples(), steps=1)


def exact_config(model, layout):
    return make_config(model, layout, ALGORITHM | {"epochs": 1, "mini_batches": 2}, **EXACT)


@functools.cache
def in_float64(model):
    reference = Reference(make_config(model, {}, ALGORITHM))
    for network in (reference.policy, reference.frozen, reference.critic):
        network.double()
    metrics = reference.update(tree_samples())
    return metrics, {
        name: {
            key: reference.optimizers[network][0].state[param]["exp_avg"]
            for key, param in network.named_parameters()
        }
        for name, network in (("policy", reference.policy), ("critic", reference.critic))
    }


def check_update(model, metrics, moments):
    expected_metrics, expected_moments = in_float64(model)
    for key, value in expected_metrics.items():
        assert metrics[key] == pytest.approx(value, rel=1e-4, abs=2e-6), key
    for name, expected in expected_moments.items():
        for key in expected:
            assert_near(moments[name][key], expected[key], (name, key))


@functools.cache
def digest_on_one_rank(model):
    return on_ranks(digest, exact_config(model, {"max_tokens": 512}))[0]


@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "max_tokens": 90},
        {"cp": 2},
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                {"tp": 2, "recompute": True},
                {"pp": 2, "max_tokens": 70},
                {"cp": 3, "max_tokens": 30},
                {"dp": 2, "cp": 2, "tp": 2, "distributed_optimizer": True},
            )
        ),
    ],
    ids=layout_id,
)
def test_trees_train_as_plain_samples_do_and_exactly_so_at(model, layout):
    def both(config, exact):
        return update(config), digest(exact)

    config = make_config(model, layout, ALGORITHM)
    (metrics, moments), digests = on_ranks(both, config, exact_config(model, layout))[0]
    check_update(model, metrics, moments)
    assert metrics["tokens_saved"] > 0.3
    assert digests == digest_on_one_rank(model)


def test_settings_change_what_is_computed_and_not_the_result(model):
    def run(_, configs, unshared):
        return list(map(update, configs)), digest(unshared), list(notices._given)

    samples = [sample.tokens for sample in tree_samples()]
    # A common opening of one or two tokens is not shared.
    distinct = len({(*s[:3], None, *s[:end]) for s in samples for end in range(1, len(s) + 1)})
    most = 1 - distinct / sum(map(len, samples))
    cases = [
        ({"max_tokens": 512}, {}, most, most),
        ({"share_prompts": False}, {}, 0, 0),
        ({"max_tokens": 1}, EXACT | {"exact_tree_tokens": 512}, most, most),
        ({}, EXACT, 0.3, most - 0.01),
        ({}, EXACT | {"exact_tree_tokens": 0}, 0, 0),
    ]
    configs = [make_config(model, layout, ALGORITHM, **rest) for layout, rest, _, _ in cases]
    unshared = exact_config(model, {"max_tokens": 1, "share_prompts": False})
    results, digests, said = on_ranks(run, configs[0], configs, unshared)[0]
    for (metrics, moments), (*_, low, high) in zip(results, cases, strict=True):
        check_update(model, metrics, moments)
        assert low - 1e-9 <= metrics["tokens_saved"] <= high + 1e-9
    assert digests == digest_on_one_rank(model)
    assert any("ignores layout.share_prompts" in text for text in said)


def test_a_chain_200_turns_deep_across_cp_ranks(model):
    rng = random.Random(0)
    tokens = rng.choices(range(VOCAB), k=204)
    # Each turn trains its last three tokens, so most tokens are trained three times.
    samples = [Sample.unscored(tokens[:end], 3) for end in range(5, 205)]
    weights = torch.randn(600, generator=torch.Generator().manual_seed(0))

    def run(config):
        learner = Learner(config)
        result = learner.forward_backward(
            samples, lambda out: out.scores * weights.to(out.scores.device)[out.places]
        )
        learner.optimizer_step()
        return result.scores, result.plan, first_moments(trained_network_of(learner))

    config = make_config(model, {"cp": 2, "max_tokens": 16}, {}, {"max_grad_norm": 0})
    scores, plan, moments = on_ranks(run, config)[0]
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64)
    plain.model.embed_tokens.padding_idx = None
    # In a causal model, a sample's outputs are those of any longer sample that starts with it.
    ids = torch.tensor(tokens)
    each = -F.cross_entropy(plain(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    expected = torch.cat([each[end - 4 : end - 1] for end in range(5, 205)])
    (expected * weights).sum().backward()
    assert_near(scores, expected.detach(), "scores")
    for key, param in plain.named_parameters():
        assert_near(moments[key], 0.1 * param.grad, key)
    assert plan["tokens_saved"] == pytest.approx(1 - 204 / sum(range(5, 205)))


def test_exact_scores_do_not_depend_on_the_tree_or_the_vocabulary_beside_them(model):
    plain = {"rollout_top_p_token_ids": None, "rollout_top_p_token_offsets": None}
    samples = [
        dataclasses.replace(
            sample, **plain, rollout_vocab_size=max(sample.tokens) + 1 if at % 2 else None
        )
        for at, sample in enumerate(tree_samples())
    ]

    def run(config):
        learner = Learner(config, frozen=True)
        return learner.forward(samples), [learner.forward([sample]) for sample in samples]

    together, alone = on_ranks(run, make_config(model, **EXACT))[0]
    assert torch.equal(together, torch.cat(alone))
    assert (together != 0).sum() == sum(mask_of(sample).sum() for sample in samples)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shared_row_adds_its_gradients_in_pairs(dtype):
    terms = [2.0**24, 1, 1, 1, -(2.0**24), 5, 2, 2]
    outputs = torch.zeros(4, 1, dtype=dtype, requires_grad=True)
    picked = TrainedRows(np.array([0, 0, 0, 0, 0, 1, 3, 3]), outputs.device)(outputs)
    picked.backward(torch.tensor(terms, dtype=dtype)[:, None])
    # In float32, (2**24 + 1) + (1 + 1) is 2**24 + 2; one after the other, the ones would vanish.
    assert outputs.grad.flatten().tolist() == [2, 5, 0, 4]


def test_exact_mode_bundles_only_what_is_shorter_than_four_chunks(model):
    lengths = [20, 12, 32, 16, 60, 16]
    batch = TokenBatch([Sample.unscored([at] * size, 1) for at, size in enumerate(lengths)])
    config = make_config(model, **EXACT)
    sequences = exact_sequences(find_trees(batch, config), config)
    assert sorted(map(sorted, sequences)) == [[0, 1], [2], [3, 5], [4]]


@pytest.mark.parametrize(
    ("mode", "advantages"),
    [("warn", [-1, -1, 1]), ("average", [-1, -1, 1]), ("keep", [-2, 0, 2])],
)
def test_different_rewards_in_one_rollout(mode, advantages, caplog, monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    algorithm = Algorithm(advantage="centered", mixed_rewards=mode)
    agents = [Sample([4, 5], 1, reward, 0, rollout_id="game") for reward in (0.0, 2.0)]
    Rollouts(TokenBatch([agents[0], agents[0]])).advantages(algorithm, None)
    assert not caplog.text
    other = Sample([4, 5], 1, 4.0 if mode == "keep" else 3.0, 0)
    for _ in range(2):
        found, _ = Rollouts(TokenBatch([*agents, other])).advantages(algorithm, None)
        assert found.tolist() == advantages
    assert caplog.text.count("different rewards, 0 and 2") == (mode == "warn")
