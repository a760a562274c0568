"""Stock transformers models with a Packing, against the same models on one sample at a time."""

import copy
from random import Random

import pytest
import torch
import torch.distributed as dist
from attention_reference import Trees, random_samples, run_ranks, shard

from rl_attention import Packing, use_in_transformers

transformers = pytest.importorskip("transformers")

SAMPLES = random_samples(Random(1), 6, 20)
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen3": {"use_sliding_window": True, **WINDOWS},
    "gemma3_text": WINDOWS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **WINDOWS},
    "deepseek_v3": {
        **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 6},
        **{"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4},
    },
}


def models(family, **settings):
    """A model on the library's eager attention, and a copy on ours."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 16}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {**sizes, **counts, "initializer_range": 0.2, **FAMILIES.get(family, {}), **settings}
    config = AutoConfig.for_model(family, **settings)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ours = copy.deepcopy(stock)
    use_in_transformers(ours)
    return stock, ours


def gradients(model, loss):
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])


def compare(family, as_trees, group=None, checkpointing=False):
    stock, ours = models(family)
    if checkpointing:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    trees = Trees(SAMPLES) if as_trees else Trees(*([sample] for sample in SAMPLES))
    tokens = torch.zeros(sum(trees.lengths), dtype=torch.long)
    tokens[trees.rows] = torch.tensor([token for sample in SAMPLES for token in sample])
    weights = torch.randn(len(tokens), 16)
    expected = torch.zeros_like(weights)
    for path in trees.paths:
        expected[path] = stock(input_ids=tokens[path][None]).logits[0]

    size, rank = (1, 0) if group is None else (group.size(), group.rank())
    rows, edges, positions = shard(trees.lengths, "zigzag", size, rank)
    ends = trees.ends if as_trees else None
    packing = Packing(edges, positions=positions, group=group, subtree_ends=ends)
    got = ours(input_ids=tokens[rows][None], packing=packing, exact_chunk=1).logits[0]
    torch.testing.assert_close(got, expected[rows], rtol=0, atol=2e-5)
    grads = gradients(ours, (got * weights[rows]).sum())
    if group is not None:
        dist.all_reduce(grads, group=group)
    wanted = gradients(stock, (expected * weights).sum())
    assert (grads - wanted).abs().max() <= 1e-5 * wanted.abs().max()


@pytest.mark.parametrize("as_trees", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, as_trees):
    compare(family, as_trees, checkpointing=family == "llama")


def compare_on_ranks():
    for as_trees in (False, True):
        compare("qwen3", as_trees, dist.group.WORLD)


@pytest.mark.slow
@pytest.mark.usefixtures("compiled")
def test_context_parallelism():
    run_ranks(compare_on_ranks, 2, timeout=200)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_without_a_packing_padding_and_generate_work_as_before(family):
    tokens = torch.arange(3, 15).view(2, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    stock, ours = models(family)
    assert torch.equal(stock.generate(tokens, **options), ours.generate(tokens, **options))
    torch.testing.assert_close(ours(tokens[:, :4]).logits, stock(tokens[:, :4]).logits)


def test_autocast():
    stock, ours = models("llama")
    tokens = torch.arange(12)[None]
    with torch.autocast("cpu", torch.bfloat16):
        got = ours.model(tokens, packing=Packing([0, 12])).last_hidden_state
    torch.testing.assert_close(got, stock.model(tokens).last_hidden_state, rtol=0, atol=0.1)


def test_what_would_be_computed_wrongly_is_refused():
    tokens, packing = torch.arange(6)[None], Packing([0, 2, 6])
    for family, settings, change, message in [
        ("llama", {}, {"attention_mask": torch.ones(1, 6)}, "leave out attention_mask"),
        ("llama", {}, {"input_ids": tokens.view(2, 3)}, r"one row of 6 tokens, not \[2, 3\]"),
        ("llama", {"attention_dropout": 0.1}, {}, "no dropout"),
        ("gemma2", {}, {}, "needs a soft cap"),
    ]:
        with pytest.raises(ValueError, match=message):
            models(family, **settings)[1](**{"input_ids": tokens, "packing": packing, **change})
    with pytest.raises(ValueError, match="layers of type conv"):
        models("lfm2", layer_types=["conv", "full_attention"])

    _, ours = models("llama")
    ours.model.layers[1].register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"packing": None}), with_kwargs=True
    )
    with pytest.raises(ValueError, match="does not pass `packing` on"):
        ours(tokens, packing=packing)
