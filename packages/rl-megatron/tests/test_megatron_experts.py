"""Routing: replayed, counted and balanced, against `transformers` with hooks on its routers."""

import dataclasses
import random

import pytest
import torch
from megatron_families import SHOWS_GRADIENT, assert_same_changes, load_weights
from megatron_fixtures import layout_id, make_config, make_samples, on_ranks, slow
from megatron_reference import Reference, mask_of
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rl_megatron import InputError, Learner
from rl_megatron._families.find import find_policy

LAYERS, EXPERTS, TOP_K = 3, 4, 3  # of the tiny Mixtral
LAYOUTS = [
    {"dp": 2, "ep": 2},
    slow({"tp": 2, "cp": 2, "ep": 2, "recompute": True}),
    slow({"pp": 2}),
]


def one_step(config, samples, out):
    learner = Learner(config)
    result = learner.forward_backward(samples, lambda tokens: -tokens.scores / 100)
    learner.optimizer_step()
    learner.save_model(out)
    return result.plan


def reference_step(config, samples, balance=0.0):
    """The weights after the same step, and each layer's choices for all computed tokens."""
    reference, seen, forced = Reference(config), [[] for _ in range(LAYERS)], [None]

    def route(layer, logits, chosen):
        if forced[0] is not None:
            chosen = torch.cat([torch.tensor(forced[0])[:, layer], chosen[-1:]])
        seen[layer].append((logits.softmax(1), chosen))
        return logits, logits.gather(1, chosen).softmax(1), chosen

    for at, layer in enumerate(reference.policy.model.layers):
        layer.mlp.gate.register_forward_hook(lambda _, __, out, at=at: route(at, out[0], out[2]))
    loss, counts = 0, []
    for sample in (sample for sample in samples if mask_of(sample).any()):
        forced[0] = sample.rollout_routed_experts
        loss = loss - reference.score(reference.policy, sample)[0].sum() / 100
    for layer in seen:
        probabilities, chosen = (torch.cat(parts) for parts in zip(*layer, strict=True))
        counts.append(chosen.flatten().bincount(minlength=EXPERTS))
        shares = counts[-1] / chosen.numel()
        loss = loss + balance * EXPERTS * (shares * probabilities.mean(0)).sum() / LAYERS
    reference.optimize("policy", reference.policy, loss)
    return reference.weights("policy"), torch.stack(counts)


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_a_sample_s_routing_is_replayed_also_where_prompts_are_shared(tiny, tmp_path, layout):
    draw = random.Random(0)
    samples = [
        dataclasses.replace(
            sample,
            rollout_routed_experts=[
                [draw.sample(range(EXPERTS), TOP_K) for _ in range(LAYERS)]
                for _ in sample.tokens[1:]
            ],
        )
        for sample in make_samples()
    ]
    config = make_config(tiny("mixtral"), layout, optimizer=SHOWS_GRADIENT)
    on_ranks(one_step, config, samples, tmp_path)
    expected, _ = reference_step(config, samples)
    assert_same_changes(load_weights(tmp_path), expected, load_weights(tiny("mixtral")))


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_id)
def test_the_load_and_the_balancing_loss_are_those_of_the_whole_batch(tiny, tmp_path, layout):
    settings = {"optimizer": SHOWS_GRADIENT, "expert_balance_coef": 2.0}
    config = make_config(tiny("mixtral"), {"max_tokens": 60} | layout, **settings)
    plan = on_ranks(one_step, config, make_samples(), tmp_path)[0]
    expected, counts = reference_step(config, make_samples(), balance=2.0)
    assert_same_changes(load_weights(tmp_path), expected, load_weights(tiny("mixtral")))
    assert plan["tokens_saved"] > 0
    assert plan["expert_load"] == pytest.approx((counts.amax(1) / counts.double().mean(1)).mean())


@pytest.mark.parametrize("exact", [False, True])
def test_ties_go_to_the_lower_number_so_ranks_and_experts_get_nothing(tiny, tmp_path, exact):
    model = AutoModelForCausalLM.from_pretrained(tiny("granitemoe"))
    for layer in model.model.layers:
        layer.block_sparse_moe.router.weight.detach().zero_()
    # In the form that `transformers` has in memory, which a folder may hold too.
    model.save_pretrained(tmp_path / "model", save_original_format=False)
    layout, out = {"dp": 2, "ep": 2}, tmp_path / "out"
    config = make_config(tmp_path / "model", layout, optimizer=SHOWS_GRADIENT, exact=exact)
    plan = on_ranks(one_step, config, make_samples()[:1], out)[0]  # one rank has no sample
    assert (plan["idle_experts"], plan["expert_load"]) == (0.75, 4.0)
    before, after = (load_file(x / "model.safetensors") for x in (tmp_path / "model", out))
    assert before.keys() == after.keys()
    name = "model.layers.1.block_sparse_moe.experts.down_proj"
    assert (before[name] != after[name]).flatten(1).any(1).tolist() == [True] * 3 + [False] * 9


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("llama", {"dp": 2, "ep": 2}, "has no experts"),
        ("mixtral", {"ep": 2}, "adds no rank.* These work: --ep 1$"),
        ("mixtral", {"dp": 6, "ep": 3}, "4 experts. These work: --ep 1, --ep 2$"),
    ],
)
def test_an_impossible_ep_lists_those_that_work(tiny, name, layout, message):
    with pytest.raises(InputError, match=message):
        find_policy(make_config(tiny(name), layout))


def test_a_missing_expert_is_named(tiny, tmp_path):
    tensors = load_file(tiny("mixtral") / "model.safetensors")
    del tensors["model.layers.2.block_sparse_moe.experts.3.w2.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((tiny("mixtral") / "config.json").read_bytes())
    with pytest.raises(InputError, match=r"experts\.3\.w2\.weight is missing"):
        find_policy(make_config(tmp_path))
