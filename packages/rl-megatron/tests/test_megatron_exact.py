"""With `exact`, weights, optimizer state and logged numbers have the same bits at every layout."""

import functools

import pytest
import torch
from megatron_fixtures import layout_id, make_config, make_model, make_samples, on_ranks
from megatron_reference import Reference

import rl_megatron
from rl_megatron._commands.verify import train_and_digest

# The longest sample has 9 chunks of 16, so every rank of CP 4 holds two or more.
CHUNK = 16
CASES = {
    "llama": ("float32", {"name": "grpo", "entropy_coef": 0.01}),
    "qwen2": ("bfloat16", {"name": "grpo", "kl_coef": 0.1}),
    "qwen3": ("float32", {"name": "ppo", "mini_batches": 2}),
    "odd": ("bfloat16", {"name": "ppo"}),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
EVERY_AXIS = [
    {"max_tokens": 1},
    {"dp": 2, "distributed_optimizer": True},
    slow({"dp": 3}),
    {"tp": 2},
    slow({"tp": 4}),
    {"cp": 2},
    slow({"cp": 4, "distributed_optimizer": True}),
    {"pp": 2},
    slow({"dp": 2, "tp": 2, "cp": 2, "distributed_optimizer": True}),
]


@pytest.fixture
def tiny(tiny):
    return lambda name: tiny(name, num_hidden_layers=4 if name == "odd" else 2)


def exact_config(model, name, layout=(), exact=True):
    dtype, algorithm = CASES[name]
    optimizer = {"max_grad_norm": 0.05, "eps": 1e-8, "weight_decay": 0.01}
    layout = {"max_tokens": 512} | dict(layout)
    return make_config(
        model, layout, algorithm, optimizer, dtype=dtype, exact=exact, exact_chunk=CHUNK
    )


def digest(config, threads=1, samples=None):
    torch.set_num_threads(threads)
    return train_and_digest(config, samples or make_samples(), steps=2)


def digest_each(_, configs):
    return [digest(config) for config in configs]


@functools.cache
def on_one_rank(model, name):
    (digests,) = on_ranks(digest, exact_config(model, name))
    assert float(digests["grad_norm (step 2)"]) > 0.05  # so clipping is active
    return digests


def differences(found, expected):
    return [key for key in expected if found[key] != expected[key]]


@pytest.mark.parametrize("layout", EVERY_AXIS, ids=layout_id)
def test_every_family_has_the_same_bits_at(tiny, layout):
    names = ["llama", "qwen2", "qwen3"]
    configs = [exact_config(tiny(name), name, layout) for name in names]
    for results in on_ranks(digest_each, configs[0], configs):
        for name, found in zip(names, results, strict=True):
            assert not differences(found, on_one_rank(tiny(name), name)), name


@pytest.mark.parametrize(
    "layout",
    [{"tp": 3}, slow({"cp": 3}), {"pp": 2, "vpp": 2, "dp": 2, "recompute": True, "max_tokens": 40}],
    ids=layout_id,
)
def test_odd_sizes_and_virtual_stages(tiny, layout):
    found = on_ranks(digest, exact_config(tiny("odd"), "odd", layout))[0]
    assert not differences(found, on_one_rank(tiny("odd"), "odd"))


def test_without_exact_the_bits_differ(tiny):
    configs = [exact_config(tiny("llama"), "llama", x, exact=False) for x in ({}, {"tp": 2})]
    one, two = (on_ranks(digest, config)[0] for config in configs)
    assert any(key.startswith("policy.master") for key in differences(one, two))


def test_the_thread_count_does_not_matter(tmp_path):
    # Wide enough that BLAS and torch's element-wise loops would split the work.
    shape = {"hidden_size": 328, "intermediate_size": 1100, "num_hidden_layers": 1}
    model = make_model(tmp_path, "qwen3", **shape)
    config = make_config(model, {"max_tokens": 512}, {"name": "ppo"}, exact=True, exact_chunk=64)
    one, two, three = (on_ranks(digest, config, threads)[0] for threads in (1, 2, 3))
    assert not differences(two, one)
    assert not differences(three, one)


@pytest.mark.slow
def test_sequence_level_losses(tiny):
    algorithm = {
        "name": "gspo",
        "epochs": 2,
        "clip_low": 0.5,
        "clip_high": 0.5,
        "correction": "truncate",
        "correction_level": "sequence",
    }
    one, split = (
        on_ranks(digest, make_config(tiny("llama"), x, algorithm, exact=True, exact_chunk=CHUNK))[0]
        for x in ({}, {"cp": 2, "tp": 2})
    )
    assert not differences(split, one)


@pytest.mark.parametrize("name", ["llama", slow("qwen2"), "qwen3"])
def test_exact_mode_is_still_correct(tiny, name):
    config = make_config(tiny(name), {}, {"name": "ppo"}, exact=True, exact_chunk=CHUNK)

    def two_updates(config):
        trainer = rl_megatron.Trainer(config)
        return [trainer.update(make_samples(seed)) for seed in (0, 1)]

    reference = Reference(config)
    for seed, found in enumerate(on_ranks(two_updates, config)[0]):
        expected = reference.update(make_samples(seed))
        for key in ("grad_norm", "critic_grad_norm", "value_loss", "entropy"):
            assert found[key] == pytest.approx(expected[key], rel=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scoring_pass_gives_the_training_pass_s_log_probs(tiny, dtype):
    def ratios_minus_one(config):
        seen = []

        def record(inputs):
            seen.append(inputs.log_probs.detach() - inputs.old_log_probs)
            return inputs.log_probs

        rl_megatron.Trainer(config, loss=record).update(make_samples())
        return torch.cat(seen).cpu()

    # With a learning rate of 0, later mini-batches meet old values from a pass packed otherwise.
    config = make_config(
        tiny("qwen3"),
        {"cp": 2},
        {"mini_batches": 3},
        {"lr": 0},
        dtype=dtype,
        exact=True,
        exact_chunk=CHUNK,
    )
    gaps = torch.cat(on_ranks(ratios_minus_one, config))
    assert len(gaps) > 150
    assert not gaps.any()
