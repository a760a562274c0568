"""LoRA against `peft`, and what it spares."""

import json
import shutil

import peft
import pytest
import torch
from megatron_families import SHOWS_GRADIENT, assert_same_changes, load_weights
from megatron_fixtures import layout_id, make_config, make_samples, model_bytes, on_ranks, slow
from megatron_reference import mask_of
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import InputError, Learner
from rl_megatron._commands.verify import train_and_digest
from rl_megatron._families.find import find_policy
from rl_megatron._learner.learner import network_of

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "llama_biases": {"target_modules": "all-linear"},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"], "use_rslora": True},
    "qwen3_moe": {"target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS},
    "granitemoe": {"target_modules": ["o_proj"], "target_parameters": EXPERTS[:1]},
    # PEFT adds the routers, and a rank_pattern and an alpha_pattern for the fused experts.
    "mixtral": {"target_modules": "all-linear"},
    "olmo2": {
        "target_modules": ["q_proj", "o_proj"],
        "rank_pattern": {"1.self_attn.q_proj": 5},
        "alpha_pattern": {"o_proj": 11},
    },
}
WEIGHTS = "adapter_model.safetensors"


def scores_of(model):
    found = []
    for sample in make_samples():
        tokens = torch.tensor(sample.tokens)
        every = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])
        found.append(every[len(every) - sample.response_length :, 0] * mask_of(sample))
    return torch.cat(found)


def with_adapter(model, adapter):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """For each model, PEFT's random adapter, its scores, and the adapter after one step."""
    found = {}
    for name, targets in ADAPTERS.items():
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets)
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny(name)), settings)
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        (-(scores := scores_of(model)).sum() / 100).backward()
        trained = [param for param in model.parameters() if param.requires_grad]
        torch.optim.Adam(trained, lr=1.0, eps=1.0).step()
        found[name] = folder, scores.detach(), peft.get_peft_model_state_dict(model)
    return found


def step_and_save(config, out):
    learner = Learner(config)
    scores = learner.forward_backward(make_samples(), lambda tokens: -tokens.scores / 100).scores
    learner.optimizer_step()
    learner.save_adapter(out / "adapter")
    learner.save_model(out / "hf")
    return scores.cpu(), learner.forward(make_samples()).cpu()


def check_saved(model, out, scores):
    with torch.no_grad():
        merged = scores_of(AutoModelForCausalLM.from_pretrained(out / "hf"))
        adapted = scores_of(with_adapter(model, out / "adapter"))
    torch.testing.assert_close([merged, scores], [adapted] * 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "recompute": True},
        slow({}),
        slow({"dp": 2, "pp": 2, "distributed_optimizer": True}),
    ],
    ids=layout_id,
)
def test_training_goes_on_from_peft_s_adapter_as_peft_would(tiny, adapters, tmp_path, layout):
    configs = {
        name: make_config(tiny(name), layout, optimizer=SHOWS_GRADIENT, lora={"adapter": folder})
        for name, (folder, _, _) in adapters.items()
    }

    def each(_):
        return {name: step_and_save(config, tmp_path / name) for name, config in configs.items()}

    for name, (before, after) in on_ranks(each, configs["phi3"])[0].items():
        folder, scores, expected = adapters[name]
        torch.testing.assert_close(before, scores)
        found = load_file(tmp_path / name / "adapter" / WEIGHTS)
        assert_same_changes(found, expected, load_file(folder / WEIGHTS))
        check_saved(tiny(name), tmp_path / name, after)


def test_a_new_adapter_on_every_projection_loads_with_peft(tiny, tmp_path):
    names = ["gemma3", "qwen3_moe", "mixtral"]
    configs = [make_config(tiny(x), optimizer=SHOWS_GRADIENT, lora={"rank": 2}) for x in names]

    def each(_):
        return [step_and_save(x, tmp_path / name) for name, x in zip(names, configs, strict=True)]

    for name, (before, after) in zip(names, on_ranks(each, configs[0])[0], strict=True):
        with torch.no_grad():
            base = AutoModelForCausalLM.from_pretrained(tiny(name))
            torch.testing.assert_close(before, scores_of(base))
        assert (after - before).abs().max() > 0.1
        check_saved(tiny(name), tmp_path / name, after)
        merged = AutoModelForCausalLM.from_pretrained(tmp_path / name / "hf").state_dict()
        moved = {key for key, x in base.state_dict().items() if not x.equal(merged[key])}
        assert moved == {key for key in merged if "_proj" in key}
    settings = json.loads((tmp_path / "gemma3/adapter/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], len(settings["target_modules"])) == (2, 4, 7)


def test_a_small_update_in_bfloat16_survives_the_merge(tiny, tmp_path):
    def run(config):
        learner = Learner(config)
        for _ in range(3):
            learner.forward_backward(make_samples()[2:5], lambda tokens: -tokens.scores)
            learner.optimizer_step()
        learner.save_adapter(tmp_path / "adapter")
        learner.save_model(tmp_path / "hf")
        return dict(learner.weights())  # what servers get

    config = make_config(tiny("llama"), {}, {}, {"lr": 1e-5}, dtype="bfloat16", lora={"rank": 4})
    sent = on_ranks(run, config)[0]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "hf").state_dict()
    factors, start = load_file(tmp_path / "adapter" / WEIGHTS), load_weights(tiny("llama"))
    for name in (name for name in start if "_proj" in name):
        prefix = f"base_model.model.{name.removesuffix('.weight')}"
        a, b = (factors[f"{prefix}.lora_{x}.weight"].double() for x in "AB")
        change = 2 * b @ a
        for merged in (sent[name].cpu(), saved[name]):
            found = merged.double() - start[name].bfloat16().double()
            assert (found - change).norm() < 0.01 * change.norm(), name


def test_an_adapter_on_the_routers_is_exact_across_layouts(tiny, adapters):
    def digests(layout):
        settings = {"exact": True, "exact_chunk": 16, "lora": {"adapter": adapters["mixtral"][0]}}
        config = make_config(tiny("mixtral"), layout, dtype="bfloat16", **settings)
        return on_ranks(train_and_digest, config, make_samples(), 1)[0]

    assert digests({"tp": 2, "ep": 2}) == digests({})


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "dp": 2, "ep": 4, "distributed_optimizer": True},
        slow({"tp": 4}),
        slow({"cp": 2, "pp": 2, "ep": 2, "recompute": True}),
    ],
    ids=layout_id,
)
def test_it_is_exact_across_layouts(tiny, layout):
    def digests(layout):
        algorithm, settings = {"name": "ppo", "kl_coef": 0.1}, {"exact": True, "exact_chunk": 16}
        config = make_config(tiny("qwen3_moe"), layout, algorithm, lora={"rank": 3}, **settings)
        return on_ranks(train_and_digest, config, make_samples(), 2)[0]

    assert digests(layout) == digests({})


def test_frozen_weights_are_held_once_with_no_state_and_stay_the_reference(tiny, adapters):
    folder, scores, _ = adapters["llama_biases"]

    def run(config):
        trainer = rl_megatron.Trainer(config)
        trainer.update(make_samples())
        networks = [network_of(x) for x in (trainer.policy, trainer.critic, trainer.reference)]
        own = [[w.param for w in x.all_weights if w.pieces[0].tensor.stored] for x in networks]
        assert {id(param) for some in own for param in some} == set(map(id, own[0]))
        assert not any(hasattr(param, x) for param in own[0] for x in ("main_grad", "main_param"))
        held = sum(shard.master.numel() for shard in networks[0].optimizer.shards)
        return held, [x.forward(make_samples()).cpu() for x in (trainer.policy, trainer.reference)]

    algorithm = {"name": "ppo", "kl_coef": 0.1}
    config = make_config(tiny("llama_biases"), {}, algorithm, lora={"adapter": folder})
    held, (moved, reference) = on_ranks(run, config)[0]
    assert held == sum(tensor.numel() for tensor in load_file(folder / WEIGHTS).values())
    torch.testing.assert_close(reference, scores)
    assert (moved - scores).abs().max() > 1e-3


def test_a_checkpoint_holds_the_adapter_alone_and_resumes_at_another_layout(step, tmp_path):
    flags = ("--exact", "--lr", "1e-2", "--set", "lora.rank=2", "--resume")
    for out, layout in (("whole", ()), ("moved", ("--tp", 2))):
        step(out, *flags)
        step(out, *flags, *layout, ranks=2 if layout else None)
    assert model_bytes(tmp_path / "whole") == model_bytes(tmp_path / "moved")
    assert (tmp_path / "moved/adapter" / WEIGHTS).is_file()
    files = (tmp_path / "moved/checkpoints").glob("*/*.safetensors")
    keys = [key for file in files for key in safe_open(file, "pt").keys()]  # noqa: SIM118
    assert keys
    assert all(".lora_" in key for key in keys)
    # The merged model would get the adapter a second time.
    assert "model" in step("moved", *flags, "--model", tmp_path / "whole/hf", status=2)


@pytest.mark.parametrize(
    ("stored", "lora", "message"),
    [
        ({"use_dora": True}, {}, "use_dora = true is not supported"),
        ({"rank_pattern": {"q_proj": 4}}, {}, "q_proj.* rank_pattern"),
        ({"rank_pattern": {"(": 4}}, {}, "must map regular expressions to numbers"),
        ({"alpha_pattern": {"q_proj": "4"}}, {}, "lora_alpha a positive number"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"r": 4}, {}, "no place for base_model.* at rank 4"),
        ({"r": "three"}, {}, "r must be a positive integer .*three"),
        ({"r": 4.0}, {}, r"r must be a positive integer .* not 4\.0 and"),
        ({}, {"rank": 8}, "lora.rank differs"),
        ({}, {"targets": ["q_proj"]}, "lora.targets differs"),
        ({}, {"adapter": "nowhere"}, "it needs adapter_config.json"),
        ({}, {"adapter": None, "rank": 2, "targets": ["q_prog"]}, "did you mean 'q_proj'"),
    ],
)
def test_an_adapter_that_we_would_get_wrong_is_refused(
    tiny, adapters, tmp_path, stored, lora, message
):
    folder = shutil.copytree(adapters["llama_biases"][0], tmp_path / "adapter")
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stored))
    with pytest.raises(InputError, match=message):
        find_policy(make_config(tiny("llama_biases"), lora={"adapter": folder} | lora))


def test_an_adapter_in_the_model_s_folder_is_never_ignored(tiny, adapters, tmp_path):
    adapter = adapters["llama_biases"][0]
    with pytest.raises(InputError, match="this is a PEFT adapter"):
        find_policy(make_config(adapter))
    both = shutil.copytree(tiny("llama_biases"), tmp_path / "both")
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    for lora in ({}, {"rank": 2}):
        with pytest.raises(InputError, match=r"a PEFT adapter .* lies beside"):
            find_policy(make_config(both, lora=lora))
    assert find_policy(make_config(both, lora={"adapter": both})).adapter.rank == 3

    tensors = load_file(adapter / WEIGHTS)
    save_file(tensors | {"base_model.model.lm_head.weight": torch.ones(2)}, both / WEIGHTS)
    with pytest.raises(InputError, match=r"no place for base_model\.model\.lm_head"):
        find_policy(make_config(both, lora={"adapter": both}))
