"""DeepSeek-V3, GLM, gpt-oss, Gemma 4 and Ministral 3, in folders like the published ones."""

import functools
import json
import shutil

import pytest
import torch
import transformers
from megatron_families import PROMPTS, digest
from megatron_fixtures import (
    VOCAB,
    add_tokenizer,
    layout_id,
    make_config,
    make_samples,
    on_ranks,
    slow,
)
from megatron_published import (
    DROPPED,
    MIXTURES,
    PUBLISHED,
    load_model,
    make_published,
    scores_of,
    stored_tensors,
)

import rl_megatron
from rl_megatron import InputError, Request, Sample
from rl_megatron._commands.check_model import _differences
from rl_megatron._families.find import find_policy
from rl_megatron.models import check_model

ALL = list(PUBLISHED)
LONG = make_samples()[0]  # it passes every window, and the length from which positions are scaled


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: make_published(tmp_path_factory.mktemp(name), name))


def test_scores_and_gradients_match_transformers(published):
    configs = {name: make_config(published(name)) for name in ALL}
    found = on_ranks(lambda _: [_differences(x, [90]) for x in configs.values()], configs["gemma4"])
    for name, (scores, gradients) in zip(ALL, found[0], strict=True):
        assert max(scores) < 5e-5, name
        assert {tensor: x for tensor, x in gradients.items() if not x < 1e-4} == {}, name


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_check_model_passes(published, name):
    assert check_model(make_config(published(name)))


def update_and_save(config, folder):
    trainer = rl_megatron.Trainer(config)
    trainer.update(make_samples())
    trainer.save_model(folder / "hf")
    if config.lora.is_on:
        trainer.save_adapter(folder / "adapter")
    answers = trainer.sample([Request(prompt, [0], 12, 0, 1) for prompt in PROMPTS])
    return trainer.log_probs([LONG])[0].cpu(), [list(x.tokens) for (x,) in answers]


@pytest.mark.parametrize(
    ("names", "layout", "lora"),
    [
        (ALL, {}, {}),
        (ALL, {}, {"rank": 3}),
        slow(ALL, {"tp": 2, "pp": 2}, {}),
        slow(ALL, {"tp": 4}, {"rank": 3}),
        slow(MIXTURES, {"dp": 2, "ep": 2, "recompute": True}, {"rank": 3}),
        slow(MIXTURES, {"tp": 2, "etp": 2}, {"rank": 3}),
    ],
    ids=layout_id,
)
def test_a_trained_model_comes_back_in_its_own_form(published, tmp_path, names, layout, lora):
    def each(_):
        return [update_and_save(x, tmp_path / name) for name, x in configs.items()]

    configs = {
        x: make_config(published(x), layout, optimizer={"lr": 0.02}, lora=lora) for x in names
    }
    for name, (scores, answers) in zip(names, on_ranks(each, configs[names[0]])[0], strict=True):
        start, saved = published(name), tmp_path / name / "hf"
        assert (scores - scores_of(load_model(start), LONG)).abs().max() > 0.01, name
        models = [load_model(saved)]
        if lora:
            from peft import PeftModel

            models.append(PeftModel.from_pretrained(load_model(start), saved.with_name("adapter")))
            assert not [x for x, _ in models[1].named_parameters() if "vision" in x and "lora" in x]
        for model in models:
            assert (scores - scores_of(model, LONG)).abs().max() < 5e-5, name
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            whole = models[0].generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
            assert answer == whole[0, len(prompt) :].tolist(), name

        before, after = stored_tensors(start), stored_tensors(saved)
        assert {k: x.shape for k, x in after.items()} == {k: x.shape for k, x in before.items()}
        marks = "vision", "multi_modal", "e_score", "layer_scalar", DROPPED.get(name, "?")
        kept = [key for key in before if any(mark in key for mark in marks)]
        assert kept or name == "gpt_oss"
        for key in kept:
            assert after[key].dtype == before[key].dtype, key
            assert after[key].equal(before[key]), key


def test_carried_tensors_outlive_their_folder_and_fill_several_files(published, tmp_path):
    def save(config):
        from rl_megatron._model import carried, export

        carried.SHARD_BYTES = export.SHARD_BYTES = 3000
        trainer = rl_megatron.Trainer(config)
        torch.distributed.barrier()
        shutil.rmtree(config.model, ignore_errors=True)
        trainer.save_model(tmp_path / "hf")

    folder = shutil.copytree(published("ministral3"), tmp_path / "model")
    on_ranks(save, make_config(folder, {"dp": 2}))
    before, after = stored_tensors(published("ministral3")), stored_tensors(tmp_path / "hf")
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    index = json.loads((tmp_path / "hf" / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in before.values())
    assert len({file for name, file in index["weight_map"].items() if "vision" in name}) > 1
    load_model(tmp_path / "hf")


def changed(published, tmp_path, name, change):
    folder = shutil.copytree(published(name), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return make_config(folder)


def test_a_nested_model_that_does_not_say_whether_it_is_tied_follows_its_files(published, tmp_path):
    """Mistral Small's config has no such key, and `transformers`' default is to tie."""
    config = changed(published, tmp_path, "ministral3", lambda x: x.pop("tie_word_embeddings"))
    spec = find_policy(config)
    assert not spec.model.head.tied
    assert spec.config["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("deepseek_v3", {"n_group": 3}, "3 of 8 experts within 2 of 3 equal groups"),
        ("deepseek_v3", {"v_head_dim": 21}, "v_head_dim = 21 is above"),
        ("deepseek_v3", {"num_nextn_predict_layers": 0}, "no place for the tensor model.layers.3"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 'scoring_func = "softmax" is not supported'),
        ("glm4_moe", {"topk_method": "greedy"}, 'topk_method = "greedy" is not supported'),
        ("gemma4_experts", {"use_bidirectional_attention": "all"}, "is not supported"),
    ],
)
def test_what_we_do_not_compute_is_refused(published, tmp_path, name, change, message):
    with pytest.raises(InputError, match=message):
        find_policy(changed(published, tmp_path, name, lambda config: config.update(change)))


def test_transformers_reads_a_nested_reward_model_at_the_same_token(published, tmp_path):
    """Gemma 3's inner config names no padding, and its tokenizer does."""

    def train(config):
        trainer = rl_megatron.Trainer(config)
        trainer.update(samples)
        trainer.save_model(tmp_path / "hf")
        again = rl_megatron.Learner(make_config(tmp_path / "hf"), scorer=True)
        return trainer.policy.sample_scores(samples), again.sample_scores(samples)

    start = changed(published, tmp_path, "gemma3", lambda x: x["text_config"].pop("pad_token_id"))
    add_tokenizer(tmp_path / "model", VOCAB)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model", pad_token="w9")
    tokenizer.save_pretrained(tmp_path / "model")
    pad = tokenizer.pad_token_id
    samples = [Sample([5, 6, 7, 8], 2, 1.0, 0), Sample([5, 6, 11, pad], 2, 0.0, 0)]
    config = make_config(start.model, algorithm={"name": "reward_model"}, optimizer={"lr": 0.02})
    ((scores, reloaded),) = on_ranks(train, config)
    assert scores[0] - scores[1] > 0.01
    ids = torch.tensor([[*sample.tokens, pad] for sample in samples])
    theirs = load_model(tmp_path / "hf")(input_ids=ids).logits[:, 0]
    torch.testing.assert_close(theirs, scores.float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(reloaded, scores)


def digests(published, names, layout):
    """Between them, the models have both dtypes, an auxiliary loss, LoRA and a critic."""

    def config(name):
        index = ALL.index(name)
        return make_config(
            published(name),
            layout,
            {"advantage": "gae"} if name == "glm4_moe_lite" else {},
            {"eps": 1e-8, "max_grad_norm": 0.05},
            dtype=["float32", "bfloat16"][index % 2],
            exact=True,
            exact_chunk=16,
            expert_balance_coef=0.1 * (name == "deepseek_v3"),
            lora={"rank": 3} if name == "glm4_moe" else {},
        )

    configs = list(map(config, names))
    return on_ranks(lambda _: [digest(config) for config in configs], configs[0])[0]


@pytest.fixture(scope="module")
def on_one_rank(published):
    return dict(zip(ALL[:-1], digests(published, ALL[:-1], {}), strict=True))


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (["deepseek_v3", "gpt_oss", "gemma4"], {"tp": 2, "pp": 2}),
        (["glm4_moe", "gpt_oss"], {"tp": 2, "etp": 2}),
        slow(MIXTURES, {"dp": 2, "tp": 2, "ep": 2, "etp": 2}),
        slow(MIXTURES, {"cp": 2, "tp": 2, "etp": 2, "distributed_optimizer": True}),
        slow(ALL[:-1], {"tp": 4}),
        slow(ALL[:-1], {"cp": 2, "pp": 2, "recompute": True, "max_tokens": 40}),
        slow(MIXTURES, {"dp": 2, "tp": 2, "ep": 2, "distributed_optimizer": True}),
    ],
    ids=layout_id,
)
def test_exact_digests_are_the_same_at(published, on_one_rank, names, layout):
    for name, found in zip(names, digests(published, names, layout), strict=True):
        assert [key for key, value in on_one_rank[name].items() if found[key] != value] == [], name
