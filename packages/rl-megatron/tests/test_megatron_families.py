"""Every family against `transformers`, and the same to the bit at every layout."""

import functools

import pytest
import torch
from megatron_families import (
    DENSE,
    MIXTURES,
    SHOWS_GRADIENT,
    assert_same_changes,
    digest,
    greedy_answers,
    load_weights,
    update_and_save,
)
from megatron_fixtures import layout_id, make_config, make_samples, on_ranks, slow
from megatron_reference import Reference, mask_of
from safetensors import safe_open

ALL = [*DENSE, *MIXTURES]


@functools.cache
def expected_of(folder):
    reference = Reference(make_config(folder, optimizer=SHOWS_GRADIENT))
    with torch.no_grad():
        log_probs = [reference.score(reference.policy, sample)[0] for sample in make_samples()]
    return log_probs, reference.update(make_samples()), reference.weights("policy")


def stored_names(folder):
    return set(safe_open(folder / "model.safetensors", "pt").keys())


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (ALL, {}),
        # More TP ranks than key-value heads, in the families whose heads have norms.
        (["gemma3", "olmo2", "qwen3_moe"], {"tp": 4}),
        (list(MIXTURES), {"dp": 2, "ep": 2, "max_tokens": 40, "recompute": True}),
        (list(MIXTURES), {"tp": 2, "etp": 2}),
        slow(ALL, {"tp": 2, "cp": 2}),
        slow(ALL, {"dp": 2, "pp": 2, "distributed_optimizer": True}),
        slow(list(MIXTURES), {"dp": 2, "tp": 2, "ep": 2, "distributed_optimizer": True}),
    ],
    ids=layout_id,
)
def test_scores_answers_gradients_and_files_match_transformers(tiny, tmp_path, names, layout):
    def each(_):
        return [update_and_save(x, tmp_path / name) for name, x in zip(names, configs, strict=True)]

    configs = [make_config(tiny(name), layout, optimizer=SHOWS_GRADIENT) for name in names]
    for name, (log_probs, answers, metrics) in zip(
        names, on_ranks(each, configs[0])[0], strict=True
    ):
        scores, report, weights = expected_of(tiny(name))
        trained = [x[mask_of(sample)] for x, sample in zip(log_probs, make_samples(), strict=True)]
        torch.testing.assert_close(trained, scores, msg=lambda text, name=name: f"{name}: {text}")
        assert answers == greedy_answers(tiny(name)), name
        assert metrics["grad_norm"] == pytest.approx(report["grad_norm"], rel=1e-4), name
        assert_same_changes(load_weights(tmp_path / name), weights, load_weights(tiny(name)))
        assert stored_names(tmp_path / name) == stored_names(tiny(name))


def digests(folders, layout):
    def config(index, folder):
        dtype, coef = ["float32", "bfloat16"][index % 2], 0.1 * (ALL[index] == "granitemoe")
        settings = {"dtype": dtype, "exact": True, "exact_chunk": 16, "expert_balance_coef": coef}
        return make_config(folder, layout, {}, {"eps": 1e-8, "max_grad_norm": 0.05}, **settings)

    configs = [config(ALL.index(name), folder) for name, folder in folders.items()]
    found = on_ranks(lambda _: [digest(config) for config in configs], configs[0])[0]
    return dict(zip(folders, found, strict=True))


@pytest.fixture(scope="module")
def on_one_rank(tiny):
    return digests({name: tiny(name) for name in ALL}, {})


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (list(DENSE), {"cp": 2, "max_tokens": 30}),
        (["llama_biases", "gemma3", "olmo2", "phi3"], {"tp": 4}),
        (["smollm3", "granitemoe"], {"pp": 2}),  # two layers and one
        (list(MIXTURES), {"dp": 2, "tp": 2, "ep": 2, "distributed_optimizer": True}),
        (["qwen3_moe"], {"cp": 2, "pp": 2, "ep": 2, "recompute": True}),
        slow(ALL, {"tp": 4}),
        slow(ALL, {"dp": 2, "pp": 3, "distributed_optimizer": True}),
        slow(list(MIXTURES), {"dp": 4, "ep": 2, "max_tokens": 20}),
        slow(list(MIXTURES), {"dp": 2, "tp": 2, "cp": 2, "ep": 4}),
        slow(list(MIXTURES), {"tp": 4, "etp": 4}),
        slow(["granitemoe"], {"dp": 3, "tp": 2, "ep": 3}),
        slow(["mixtral"], {"dp": 2, "tp": 2, "cp": 2, "pp": 2, "ep": 4}),
    ],
    ids=layout_id,
)
def test_exact_digests_are_the_same_at(tiny, on_one_rank, names, layout):
    for name, found in digests({name: tiny(name) for name in names}, layout).items():
        assert [key for key, value in on_one_rank[name].items() if found[key] != value] == [], name
