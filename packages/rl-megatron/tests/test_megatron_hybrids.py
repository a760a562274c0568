"""The families with recurrent layers: against `transformers`, and to the bit at every layout."""

import functools

import pytest
import torch
import transformers
from megatron_families import PROMPTS
from megatron_fixtures import layout_id, make_config, make_samples, on_ranks, slow
from megatron_hybrids import HYBRIDS, WITH_EXPERTS, make_hybrid
from safetensors.torch import load_file
from test_megatron_simulated_cuda import both_modes_on_cuda, two_steps

import rl_megatron
from rl_megatron import Layout, Request, RunConfig, Sample
from rl_megatron._commands.check_model import _differences
from rl_megatron._commands.digests import digest_state
from rl_megatron._commands.estimate import find_workload
from rl_megatron._commands.footprint import CACHE, Footprint
from rl_megatron._families.find import find_policy
from rl_megatron._learner.learner import network_of
from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron._model.states import slot_bytes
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


def assert_scores(model, scores):
    ids = torch.tensor(make_samples()[0].tokens)
    logits = model(input_ids=ids[None]).logits[0, :-1]
    expected = logits.log_softmax(1).gather(1, ids[1:, None])[-len(scores) :, 0]
    torch.testing.assert_close(scores.cpu(), expected, atol=1e-4, rtol=0)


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

        assert_scores(their_model(tmp_path / name), scores)
        old, new = (load_file(x / "model.safetensors") for x in (hybrid(name), tmp_path / name))
        assert new.keys() == old.keys()
        kept = {key for key in old if old[key].equal(new[key]) and old[key].dtype == new[key].dtype}
        kept -= {key for key in kept if ".experts." in key}  # some get no token
        assert kept == {x for x in old if x.startswith(("mtp.", "model.visual.")) or "e_score" in x}


@pytest.mark.slow
def test_an_adapter_loads_with_peft(hybrid, tmp_path):
    def train(name):
        config = make_config(folders[name], optimizer={"lr": 0.05}, lora={"rank": 2})
        learner, samples = rl_megatron.Learner(config), make_samples()[:1]
        before = learner.forward_backward(samples, lambda tokens: -tokens.scores).scores
        learner.optimizer_step()
        learner.save_adapter(tmp_path / name)
        return before, learner.forward(samples)

    peft = pytest.importorskip("peft")
    folders = {name: hybrid(name) for name in ALL}
    (found,) = on_ranks(lambda _: list(map(train, ALL)), make_config(folders[ALL[0]]))
    for name, (before, after) in zip(ALL, found, strict=True):
        assert (after - before).abs().max() > 0.1
        assert_scores(
            peft.PeftModel.from_pretrained(their_model(hybrid(name)), tmp_path / name), after
        )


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
    "nemotron_h_experts": {"dtype": "bfloat16"},  # whose routers stay float32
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


def test_a_bfloat16_run_rounds_no_decay(hybrid):
    config = make_config(hybrid("qwen3_5_text"), dtype="bfloat16")
    (saved,) = on_ranks(lambda config: dict(rl_megatron.Learner(config).weights()), config)
    stored = load_file(hybrid("qwen3_5_text") / "model.safetensors")
    kept = {name for name in stored if name in saved and saved[name].dtype == torch.float32}
    assert {name.rpartition("attn.")[2] for name in kept} == {"A_log", "dt_bias", "norm.weight"}
    assert all(saved[name].cpu().equal(stored[name]) for name in kept)


def test_a_bfloat16_run_rounds_no_router_that_transformers_keeps_in_float32(hybrid):
    config = make_config(folder := hybrid("nemotron_h_experts"), dtype="bfloat16")
    (saved,) = on_ranks(lambda config: dict(rl_megatron.Learner(config).weights()), config)
    stored = load_file(folder / "model.safetensors")
    routers = [name for name in saved if name.endswith("gate.weight")]
    assert [saved[name].cpu().float().equal(stored[name]) for name in routers] == [True, True]


def kept_and_declared(config):
    """The bytes of a token that the first layer saves for the backward pass, and of a state."""
    learner = rl_megatron.Learner(config)
    network = network_of(learner)
    layer, storages = network.stages[0].decoder.layers[0], {}

    def note(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    def watched(*args, forward=layer.forward, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            return forward(*args, **kwargs)

    layer.forward = watched
    learner.forward_backward([Sample.unscored(list(range(250)), 9)], lambda x: x.scores)
    states = list(network.binding.recurrences)
    kept = sum(storages.values()) / 250, slot_bytes(states, 1)
    return kept, (4 * layer.block.activations(1), 4 * sum(state.numbers for state in states))


@pytest.mark.slow
def test_estimate_counts_what_the_layers_keep(tmp_path):
    wide = {  # heads of whole vectors, as real ones are
        "qwen3_5_text": {"linear_key_head_dim": 32, "linear_value_head_dim": 64},
        "nemotron_h": {"mamba_head_dim": 64, "ssm_state_size": 32},
        "granite4": {"hidden_size": 256, "mamba_n_heads": 8, "mamba_d_state": 32},
    }
    configs = [make_config(make_hybrid(tmp_path / x, x, **sizes)) for x, sizes in wide.items()]
    for kept, declared in on_ranks(lambda _: list(map(kept_and_declared, configs)), configs[0])[0]:
        assert kept[0] == pytest.approx(declared[0], rel=0.1)
        assert kept[1] == declared[1]

    def cache(folder):
        run = RunConfig(model=folder, out="unused", steps=1, data={"prompts": "unused"})
        return Footprint(find_workload(run, 8, on_cpu=True)).parts(run.layout, 0)[CACHE]

    only_states = make_hybrid(tmp_path / "states", "granite4", layer_types=["mamba"] * 3)
    assert cache(str(only_states)) > 0


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it simulates a GPU")
def test_an_update_on_cuda_has_no_fault_and_no_wait_in_a_layer(tmp_path):
    pytest.importorskip("triton")
    layers = ["linear_attention", "full_attention"]
    shape = {"num_hidden_layers": 2, "layer_types": layers, "vocab_size": 60}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 4}
    config = make_config(make_hybrid(tmp_path, "qwen3_5_text", **shape | heads), exact=True)
    (((norms, launches, _),),) = on_ranks(both_modes_on_cuda, config, [config])
    assert launches > 0
    assert norms == pytest.approx(on_ranks(two_steps, config)[0], rel=1e-5)


def test_a_tp_that_would_cut_a_group_of_heads_is_refused(tmp_path):
    folder = make_hybrid(tmp_path, "qwen3_5_text", linear_num_key_heads=2)
    with pytest.raises(rl_megatron.InputError, match=r"recurrent heads \(2\).*--tp 1, --tp 2$"):
        find_policy(make_config(folder, {"tp": 4}))
