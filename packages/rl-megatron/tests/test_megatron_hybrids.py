"""The families with recurrent layers: against `transformers`, and to the bit at every layout."""

import functools

import pytest
import torch
import transformers
from megatron_families import PROMPTS
from megatron_fixtures import layout_id, make_config, make_samples, on_ranks, slow
from megatron_hybrids import HYBRIDS, WITH_EXPERTS, make_hybrid
from safetensors.torch import load_file

import rl_megatron
from rl_megatron import Layout, Request, Sample
from rl_megatron._commands.check_model import _differences
from rl_megatron._commands.digests import digest_state
from rl_megatron._families.find import find_policy
from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron.models import check_model

ALL = list(HYBRIDS)
# One of each family's file, and of each way to share out the groups of heads.
QUICK = ["qwen3_5", "qwen3_next", "nemotron_h_experts", "granite4"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return functools.cache(lambda name: make_hybrid(tmp_path_factory.mktemp(name), name))


def their_model(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return model


def test_scores_and_gradients_match_transformers(hybrid, tmp_path):
    # Only here, since `generate` leaves a step's limits out.
    clamped = make_hybrid(tmp_path, "granite4", time_step_limit=[0.4, 1.0])
    configs = [make_config(folder, {"max_tokens": 256}) for folder in (*map(hybrid, ALL), clamped)]
    found = on_ranks(lambda _: [_differences(config, [3, 150]) for config in configs], configs[0])
    for name, (gaps, errors) in zip([*ALL, "clamped"], found[0], strict=True):
        assert max(gaps) < 1e-4, name
        assert {key: error for key, error in errors.items() if not error < 5e-4} == {}, name


def answer_update_and_save(config, folder):
    trainer = rl_megatron.Trainer(config)
    answers = trainer.sample([Request(prompt, [0], 12, 0, 1) for prompt in PROMPTS])
    trainer.update(make_samples())
    trainer.save_model(folder)
    return [list(answer.tokens) for (answer,) in answers], trainer.log_probs(make_samples()[:1])[0]


@pytest.mark.parametrize(
    ("names", "layout"), [(QUICK, {}), slow(ALL, {"tp": 2, "pp": 2})], ids=layout_id
)
def test_greedy_answers_and_saved_files_match_transformers(hybrid, tmp_path, names, layout):
    configs = {name: make_config(hybrid(name), layout) for name in names}

    def each(_):
        return [answer_update_and_save(config, tmp_path / name) for name, config in configs.items()]

    for name, (answers, scores) in zip(names, on_ranks(each, configs[names[0]])[0], strict=True):
        model = their_model(hybrid(name))
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
            assert answer == whole[0, len(prompt) :].tolist(), name

        ids = torch.tensor(make_samples()[0].tokens)
        logits = their_model(tmp_path / name)(ids[None]).logits[0, :-1]
        expected = logits.log_softmax(1).gather(1, ids[1:, None])[-len(scores) :, 0]
        torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
        old, new = (load_file(x / "model.safetensors") for x in (hybrid(name), tmp_path / name))
        assert new.keys() == old.keys()
        kept = {key for key in old if old[key].equal(new[key]) and old[key].dtype == new[key].dtype}
        kept -= {key for key in kept if ".experts." in key}  # some get no token
        assert kept == {x for x in old if x.startswith(("mtp.", "model.visual.")) or "e_score" in x}


def digest(config):
    """Of an update, of answers drawn after it, and of an update that leaves ranks empty."""
    trainer = rl_megatron.Trainer(config)
    metrics = [trainer.update(make_samples())]
    (answers,) = trainer.sample([Request(PROMPTS[0], [1, 2], 9, 1.0, 1.0)])
    drawn = [
        Sample(PROMPTS[0] + list(x.tokens), len(x.tokens), reward, 0, rollout_log_probs=x.log_probs)
        for reward, x in enumerate(answers)
    ]
    metrics.append(trainer.update(drawn))
    assert metrics[1]["sampler_gap"] == 0
    assert metrics[1]["grad_norm"] > 0
    logged = [{key: row[key] for key in row if not depends_on_machine(key)} for row in metrics]
    return digest_state(trainer) | {"metrics": logged, "answers": [x.tokens for x in drawn]}


# What else each model is trained with.
EXTRAS = {
    "qwen3_5": {"dtype": "bfloat16"},
    "qwen3_5_text": {"lora": {"rank": 4}},
    "qwen3_next": {"lora": {"rank": 4}, "dtype": "bfloat16"},
    "nemotron_h": {"algorithm": {"name": "ppo"}},
    "granite4": {"algorithm": {"name": "ppo"}, "dtype": "bfloat16"},
    "granite4_experts": {"lora": {"rank": 4}},
}


def digests(folders, layout):
    settings = {"exact": True, "exact_chunk": 16, "optimizer": {"eps": 1e-8, "max_grad_norm": 0.05}}
    configs = [
        make_config(folder, layout, **settings, **EXTRAS.get(name, {}))
        for name, folder in folders.items()
    ]
    found = on_ranks(lambda _: [digest(config) for config in configs], configs[0])[0]
    return dict(zip(folders, found, strict=True))


@pytest.fixture(scope="module")
def on_one_rank(hybrid):
    return functools.cache(lambda name: digests({name: hybrid(name)}, {})[name])


@pytest.mark.parametrize(
    ("names", "layout"),
    [
        (QUICK, {"tp": 2, "cp": 2, "max_tokens": 40}),
        (["qwen3_next", "nemotron_h_experts"], {"dp": 2, "pp": 2, "ep": 2, "recompute": True}),
        slow(ALL, {"tp": 4}),
        slow(ALL, {"cp": 3, "distributed_optimizer": True}),
        slow(ALL, {"pp": 3, "max_tokens": 20}),  # a stage with no attention, or nothing else
        slow(WITH_EXPERTS, {"dp": 2, "tp": 2, "ep": 4, "distributed_optimizer": True}),
        slow(["qwen3_5"], {"tp": 4, "cp": 2}),  # a rank with no head to scan
    ],
    ids=layout_id,
)
def test_exact_digests_are_the_same_at(hybrid, on_one_rank, names, layout):
    for name, found in digests({name: hybrid(name) for name in names}, layout).items():
        assert [key for key, value in on_one_rank(name).items() if found[key] != value] == [], name


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_check_model_passes(hybrid, name, capsys):
    layouts = [Layout(tp=2, ep=2 if name in WITH_EXPERTS else 1)]
    assert check_model(make_config(hybrid(name)), layouts=layouts), capsys.readouterr().out


def test_a_tp_that_would_cut_a_group_of_heads_is_refused(tmp_path):
    folder = make_hybrid(tmp_path, "qwen3_5_text", linear_num_key_heads=2)
    with pytest.raises(rl_megatron.InputError, match=r"recurrent heads \(2\).*--tp 1, --tp 2$"):
        find_policy(make_config(folder, {"tp": 4}))
