"""Models without a family, against `transformers` and `peft`."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from megatron_fixtures import (
    VOCAB,
    add_tokenizer,
    command,
    make_config,
    make_samples,
    on_ranks,
    read_metrics,
    slow,
    train,
)
from megatron_reference import mask_of
from safetensors.torch import load_file, save_file

from rl_megatron import InputError, Learner, Request, Sample
from rl_megatron._families.find import find_policy
from rl_megatron.models import check_conformance, check_model

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 28}
# Each stands for a kind of trouble.
MODELS = {
    "gpt2": {},  # transposed matrices, learned positions and dropout
    "phi": {},  # a bias in the output layer
    "gemma2": {"head_dim": 8, "sliding_window": 16, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.25},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},  # experts that loading fuses
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 4},  # a recurrence, and a cache of its own kind
    "llava": {  # a tower, and names that loading changes
        "text_config": {"model_type": "gemma2", "head_dim": 8, **SHAPE},
        "vision_config": {"model_type": "clip_vision_model", "num_attention_heads": 2, **TOWER},
    },
}


def load(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for name, options in MODELS.items():
        is_nested = "text_config" in options
        config = transformers.AutoConfig.for_model(name, **({} if is_nested else SHAPE) | options)
        auto = "AutoModelForImageTextToText" if is_nested else "AutoModelForCausalLM"
        model = getattr(transformers, auto).from_config(config)
        generator = torch.Generator().manual_seed(0)
        for key, param in model.named_parameters():
            param.data = 0.15 * torch.randn(param.shape, generator=generator) + ("norm" in key)
        found[name] = tmp_path_factory.mktemp(name)
        model.save_pretrained(found[name])
    return found


def scores_of(model):
    found = []
    for sample in make_samples():
        tokens = torch.tensor(sample.tokens)
        logits = model(input_ids=tokens[None]).logits[0, :-1]
        every = logits.log_softmax(1).gather(1, tokens[1:, None])
        found.append(every[len(every) - sample.response_length :, 0] * mask_of(sample))
    return torch.cat(found)


def stepped(model):
    """Its scores, and its parameters after the step that `step_and_save` takes."""
    (-(scores := scores_of(model)).sum() / 100).backward()
    torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=1.0, eps=1.0).step()
    return scores.detach(), dict(model.named_parameters())


def step_and_save(config, folders, out):
    scores = {}
    for name, folder in folders.items():
        lora = config.lora.model_copy(update={"adapter": out / f"{name}-start"})
        changes = {"model": str(folder)} | ({"lora": lora} if config.lora.rank else {})
        learner = Learner(config.model_copy(update=changes))
        scores[name] = learner.forward_backward(make_samples(), lambda x: -x.scores / 100).scores
        learner.optimizer_step()
        learner.save_model(out / name)
        if config.lora.rank:
            learner.save_adapter(out / f"{name}-adapter")
    return scores


def showing_gradient(layout=(), **settings):
    """Adam's step is then close to the gradient itself."""
    optimizer = {"lr": 1.0, "eps": 1.0, "max_grad_norm": 0, "weight_decay": 0}
    return make_config("unset", layout, optimizer=optimizer, **settings)


@pytest.mark.parametrize(
    "layout", [slow({}), {"dp": 2, "distributed_optimizer": True, "recompute": True}], ids=str
)
def test_a_step_equals_transformers_and_is_saved_in_the_models_own_form(folders, tmp_path, layout):
    found = on_ranks(step_and_save, showing_gradient(layout), folders, tmp_path)[0]
    for name, folder in folders.items():
        scores, expected = stepped(load(folder))
        torch.testing.assert_close(found[name], scores, atol=1e-4, rtol=0, msg=name)
        saved = dict(load(tmp_path / name).named_parameters())
        torch.testing.assert_close(saved, expected, atol=2e-5, rtol=0)
        stored = (load_file(x / "model.safetensors").keys() for x in (folder, tmp_path / name))
        assert set.__eq__(*map(set, stored))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_equals_peft(folders, tmp_path):
    some = {name: folders[name] for name in ("gpt2", "lfm2")}
    expected = {}
    for name, folder in some.items():
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(load(folder), settings).eval()
        model.save_pretrained(tmp_path / f"{name}-start")
        expected[name] = stepped(model)[0], scores_of(model).detach()
    found = on_ranks(step_and_save, showing_gradient(lora={"rank": 3}), some, tmp_path)[0]
    for name, (before, after) in expected.items():
        torch.testing.assert_close(found[name], before, atol=1e-4, rtol=0)
        adapted = peft.PeftModel.from_pretrained(load(some[name]), tmp_path / f"{name}-adapter")
        for model in (adapted, load(tmp_path / name)):
            torch.testing.assert_close(scores_of(model), after, atol=2e-3, rtol=0)


def test_an_adapter_beside_the_weights_counts_once(folders, tmp_path):
    folder = shutil.copytree(folders["lfm2"], tmp_path / "model")
    settings = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(load(folder), settings).eval()
    model.save_pretrained(folder)
    config = make_config(folder, lora={"adapter": folder})
    (found,) = on_ranks(lambda config: Learner(config).forward(make_samples()), config)
    torch.testing.assert_close(found, scores_of(model), atol=1e-4, rtol=0)


PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14]]


def draw(config, folders):
    found = {}
    for name, folder in folders.items():
        learner = Learner(config.model_copy(update={"model": str(folder)}), frozen=True)
        greedy = learner.sample([Request(x, [0], 6, 0.0, 1.0) for x in PROMPTS])
        requests = [Request(x, [1, 2], 3 + len(x), 1.0, 1.0) for x in PROMPTS]
        together = [x for group in learner.sample(requests) for x in group]
        alone = [x for request in requests for x in learner.sample([request])[0]]
        prompts = [prompt for prompt in PROMPTS for _ in range(2)]
        pairs = zip(prompts, together, strict=True)
        scores = learner.forward(
            [Sample.unscored([*p, *x.tokens], len(x.tokens)) for p, x in pairs]
        )
        found[name] = {
            "greedy": [list(group[0].tokens) for group in greedy],
            "is_batch_invariant": [x.tokens for x in together] == [x.tokens for x in alone],
            "gap": (scores - torch.tensor([v for x in together for v in x.log_probs])).abs().max(),
        }
    return found


def test_the_sampler_agrees_with_generate_and_with_the_trainer(folders):
    for name, found in on_ranks(draw, make_config("unset"), folders)[0].items():
        model = load(folders[name])
        options = {"max_new_tokens": 6, "do_sample": False}
        expected = [model.generate(torch.tensor([x]), **options)[0, len(x) :] for x in PROMPTS]
        assert found["greedy"] == [x.tolist() for x in expected], name
        assert found["is_batch_invariant"], name
        assert found["gap"] < 1e-4, name


def test_train_says_once_what_is_lacking_and_resumes(folders, tmp_path):
    model = shutil.copytree(folders["olmoe"], tmp_path / "model")
    add_tokenizer(model, VOCAB)
    (tmp_path / "p.jsonl").write_text('{"prompt": "w5 w6"}\n{"prompt": "w7"}\n')
    (tmp_path / "r.py").write_text("def reward(response):\n    return len(response) % 3\n")
    (run := tmp_path / "run.toml").write_text(
        'model = "model"\ndtype = "bfloat16"\nsteps = 2\n'
        '[data]\nprompts = "p.jsonl"\nreward = "r.py:reward"\n'
        "[sampling]\nprompts_per_step = 2\ngroup_size = 2\nmax_new_tokens = 4\ntop_p = 0.9\n"
        '[algorithm]\nadvantage = "gae"\nkl_coef = 0.1\n[optimizer]\nlr = 1e-2\n'
    )
    status, _, error = command("train", run, "--out", tmp_path / "whole")
    assert status == 0, error
    assert error.count("has no family") == 1
    train(run, tmp_path / "parts", "--set", "steps=1")
    train(run, tmp_path / "parts", "--resume")
    assert read_metrics(tmp_path / "parts") == read_metrics(tmp_path / "whole")


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"layout": {axis: 2}}, f"--{axis} 2") for axis in ("tp", "cp", "pp")]
    + [({"layout": {"dp": 2, "ep": 2}}, "--ep 2"), ({"exact": True}, "--exact")],
)
def test_what_needs_a_family_is_refused(folders, settings, named):
    with pytest.raises(InputError, match=f"{named} needs a family.*docs/families.md"):
        find_policy(make_config(folders["olmoe"], **settings))


@pytest.mark.parametrize("check", [check_model, check_conformance])
def test_check_model_needs_a_family(folders, check):
    with pytest.raises(InputError, match="check-model needs a family, and PhiForCausalLM has none"):
        check(make_config(folders["phi"]))


def edited(source, folder, **changes):
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_remote_code_is_never_run(folders, tmp_path):
    code = {"auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    new = edited(
        folders["phi"], tmp_path / "new", model_type="mine", architectures=["Mine"], **code
    )
    with pytest.raises(InputError, match="never run"):
        find_policy(make_config(new))
    known = edited(folders["phi"], tmp_path / "known", **code)
    (known / "mine.py").write_text("raise SystemExit('it ran')")
    assert on_ranks(lambda config: Learner(config).steps, make_config(known)) == [0]


def refusal(config, folders):
    messages = []
    for folder in folders:
        with pytest.raises(InputError) as error:
            Learner(config.model_copy(update={"model": str(folder)}))
        messages.append(str(error.value))
    return messages


def test_files_that_would_train_something_else_are_refused(folders, tmp_path):
    fewer = edited(folders["phi"], tmp_path / "fewer", num_hidden_layers=1)
    more = edited(folders["phi"], tmp_path / "more", num_hidden_layers=3)
    damaged = edited(folders["phi"], tmp_path / "damaged")
    tensors = load_file(damaged / "model.safetensors")
    tensors["lm_head.bias"][3] = torch.nan
    save_file(tensors, damaged / "model.safetensors", {"format": "pt"})
    config = transformers.AutoConfig.for_model("bert", **SHAPE, initializer_range=0.2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "bert")

    bad = fewer, more, damaged, tmp_path / "bert"
    messages = on_ranks(refusal, make_config("unset"), bad)[0]
    causes = "no place for", "is missing", "not finite", "no causal language model"
    for message, cause in zip(messages, causes, strict=True):
        assert cause in message


def test_a_bfloat16_run_rounds_nothing_that_transformers_keeps_in_float32(tmp_path):
    experts = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}
    settings = transformers.AutoConfig.for_model("ernie4_5_moe", **SHAPE, **experts)
    model = transformers.AutoModelForCausalLM.from_config(settings)
    torch.manual_seed(0)
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.15)
    model.save_pretrained(tmp_path / "start")
    lr = 1e-5  # far below bfloat16's steps
    optimizer = {"lr": lr, "eps": 1e-12, "weight_decay": 0}
    config = make_config("unset", dtype="bfloat16", optimizer=optimizer)
    on_ranks(step_and_save, config, {"trained": tmp_path / "start"}, tmp_path)

    before, after = (
        type(model).from_pretrained(tmp_path / name, dtype=torch.bfloat16).state_dict()
        for name in ("start", "trained")
    )
    kept = [name for name, values in before.items() if values.dtype == torch.float32]
    moved = {name: (after[name] - before[name]).abs().max() for name in kept}
    assert lr / 2 < moved["model.layers.1.mlp.gate.weight"] <= max(moved.values()) < 1.01 * lr
