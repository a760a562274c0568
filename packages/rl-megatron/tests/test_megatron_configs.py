"""Which configs and folders load, and that a run needs its folder only at the start."""

import json
import math
import shutil

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
from megatron_fixtures import VOCAB, add_tokenizer, make_config, on_ranks
from transformers import AutoConfig, AutoTokenizer

import rl_megatron
from rl_megatron import Family, InputError, Request
from rl_megatron._families.find import find_other_models, find_policy
from rl_megatron._families.hf_config import end_tokens, read_config


def read(folder, family, **keys):
    AutoConfig.for_model(family.model_type, num_hidden_layers=2).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return read_config(folder, "--model", family)


@pytest.mark.parametrize(
    ("model_type", "architecture", "key"),
    [
        ("ministral3", "Ministral3ForCausalLM", "llama_4_scaling_beta = 0.1"),
        ("granite", "GraniteForCausalLM", "residual_multiplier = 1.0"),
        ("glm", "GlmForCausalLM", "partial_rotary_factor = 0.5"),
        ("exaone4", "Exaone4ForCausalLM", "sliding_window_pattern = 4"),
    ],
)
def test_a_key_that_only_transformers_reads_is_refused(tmp_path, model_type, architecture, key):
    with pytest.raises(InputError, match=f"{architecture} reads .*{key}"):
        read(tmp_path, Family(model_type, architecture))


def test_a_family_accounts_for_a_key_by_reading_or_listing_it(tmp_path):
    def options(config):
        return {"logit_scale": 1 + 0 * config.rope_parameters["llama_4_scaling_beta"]}

    names = "ministral3", "Ministral3ForCausalLM"
    read(tmp_path, Family(*names, options=options))
    read(tmp_path, Family(*names, ignored_keys=["llama_4_scaling_beta"]))
    read(tmp_path, Family(*names, only={"llama_4_scaling_beta": (0.1,)}))
    with pytest.raises(InputError, match=r"llama_4_scaling_beta = 0\.1 is not supported"):
        read(tmp_path, Family(*names, only={"llama_4_scaling_beta": (0,)}))


def test_a_config_that_runs_on_another_model_s_code_is_held_to_that_code(tmp_path):
    assert read(tmp_path, Family("internlm3", "InternLM3ForCausalLM")).layers == 2


def test_dropout_infinities_and_stray_keys_load(tmp_path):
    infinite = [0.0, {"__float__": "Infinity"}]
    stray = {"attention_bias": True, "rope_interleaved": True, "residual_multiplier": 3.0}
    family = Family("mistral", "MistralForCausalLM")
    plain = read(tmp_path, family)
    spec = read(tmp_path, family, attention_dropout=0.1, time_step_limit=infinite, **stray)
    assert spec.shapes() == plain.shapes()
    assert spec.hf.time_step_limit == [0.0, math.inf]
    assert spec.config["time_step_limit"] == infinite  # as an export writes it
    # In a key that the config's class validates.
    assert read(tmp_path, family, attention_dropout=infinite[1]).hf.attention_dropout == math.inf


def test_a_mistake_in_a_family_gives_its_line(tmp_path):
    family = Family("llama", "LlamaForCausalLM", build=lambda config: config.hiden_size)
    with pytest.raises(InputError, match=r"test_megatron_configs.py, line \d+: .*'hiden_size'"):
        read(tmp_path, family)


def test_a_reference_whose_ids_are_other_tokens_is_refused(tiny, tmp_path):
    policy, reference = (shutil.copytree(tiny("llama"), tmp_path / name) for name in "ab")
    for folder in (policy, reference):
        add_tokenizer(folder, VOCAB)
    config = make_config(policy, algorithm={"kl_coef": 0.1}, reference_model=str(reference))
    assert find_other_models(config, find_policy(config))["reference"].folder == reference
    path = reference / "tokenizer.json"
    path.write_text(path.read_text().replace('"w7"', '"other"'))
    with pytest.raises(InputError, match="reference_model has another vocabulary: id 7 is 'w7'"):
        find_other_models(config, find_policy(config))


def test_the_folder_may_go_once_a_run_has_begun_and_its_secrets_stay_out(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    add_tokenizer(folder, 500)
    (folder / "chat_template.jinja").write_text("the first template")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 77]}')
    for name in ("hf_token.txt", "credentials.json", "train.py"):
        (folder / name).write_text("a secret")

    def run(config):
        trainer, spec = rl_megatron.Trainer(config), find_policy(config)
        shutil.rmtree(folder)
        ((answer,),) = trainer.sample([Request([5], [0], 2, 1.0, 1.0)])
        trainer.save_model(tmp_path / "hf")
        trainer.save_adapter(tmp_path / "adapter")
        return answer.vocab_size, sorted(end_tokens(spec))

    config = make_config(folder, algorithm={"kl_coef": 0.1}, lora={"rank": 2})
    assert on_ranks(run, config)[0] == (500, [2, 77])
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == "the first template"
    assert not [x for x in (tmp_path / "hf").iterdir() if x.read_bytes() == b"a secret"]
