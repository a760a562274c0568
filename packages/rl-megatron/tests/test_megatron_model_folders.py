"""What a model's folder holds is computed and kept, or refused by name."""

import json
import math
import shutil
from os.path import basename

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects
from megatron_fixtures import add_tokenizer, make_config
from safetensors.torch import load_file, save_file

from rl_megatron import Family, InputError
from rl_megatron._families.config_keys import unaccounted_keys
from rl_megatron._families.find import find_policy
from rl_megatron._families.hf_config import read_config
from rl_megatron._families.tokenizer import load_tokenizer


def changed(folder, to, **changes):
    path = shutil.copytree(folder, to / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, 'hidden_activation = "relu"'),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("mistral", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}, "layer_types"),
        ("mistral", {"sliding_window": 0}, "sliding_window must be positive"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ("mixtral", {"router_jitter_noise": 0.01}, "router_jitter_noise"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is above"),
    ],
)
def test_an_option_that_we_do_not_compute_is_refused(tiny, tmp_path, name, changes, message):
    with pytest.raises(InputError, match=message):
        find_policy(make_config(changed(tiny(name), tmp_path, **changes)))


PHI_4_MINI_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM",
    "AutoTokenizer": "Xenova/gpt-4o",
}


@pytest.mark.parametrize("code", [{}, PHI_4_MINI_CODE], ids=["phi-4", "phi-4-mini"])
def test_phi_4_opens_with_its_published_auto_map_and_its_own_tokenizer(tiny, tmp_path, code):
    add_tokenizer(folder := changed(tiny("phi3"), tmp_path, auto_map=code), 8)
    spec = find_policy(make_config(folder))
    assert spec.family.model_type == "phi3"
    assert not spec.is_generic
    assert load_tokenizer(spec).encode("w5 w3") == [5, 3]


def test_a_hub_model_s_shards_are_fetched_by_its_index(tiny, tmp_path, monkeypatch):
    """Qwen's FP8 checkpoints call them `layers-0.safetensors` and `outside.safetensors`."""

    def download(name, allow_patterns, **_):
        for path in filter_repo_objects(hub.iterdir(), allow_patterns=allow_patterns, key=basename):
            shutil.copy(path, cache)
        return cache

    hub = shutil.copytree(tiny("mistral"), tmp_path / "hub")
    (cache := tmp_path / "cache").mkdir()
    shard = (hub / "model.safetensors").rename(hub / "layers-0.safetensors")
    shutil.copy(shard, hub / "consolidated.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert set(find_policy(make_config("someone/model")).files.values()) == {cache / shard.name}
    assert not (cache / "consolidated.safetensors").exists()


def test_a_key_that_changes_the_output_is_not_taken_for_one_that_asks_for_more_outputs():
    config = transformers.AutoConfig.for_model("qwen4_exp").get_text_config()
    config.output_gate_type = "sigmoid"
    keys = unaccounted_keys(config, "", set())
    assert "output_gate_type" in keys
    assert "output_hidden_states" not in keys


def test_a_context_ends_where_longrope_would_change_every_angle(tiny):
    assert find_policy(make_config(tiny("phi3"))).context_length == 256


def test_qwen_s_windows_are_those_of_its_later_layers(tiny, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 3}
    folder = changed(tiny("qwen3"), tmp_path, layer_types=None, **window)
    assert find_policy(make_config(folder)).windows == (None, None, None, 9)


def test_a_family_s_misspelt_option_is_named(tiny):
    family = Family("llama", "LlamaForCausalLM", options=lambda _: {"logit_scal": 2})
    with pytest.raises(InputError, match="did you mean 'logit_scale'"):
        read_config(tiny("llama"), "--model", family)


@pytest.mark.parametrize("role", ["model", "reference_model"])
def test_one_value_that_is_not_finite_is_refused_on_every_rank(step, tiny, tmp_path, role):
    path = changed(tiny("llama"), tmp_path) / "model.safetensors"
    tensors, name = load_file(path), "model.layers.2.mlp.up_proj.weight"
    tensors[name][-1, 3] = math.nan if role == "model" else -math.inf  # in the second rank's share
    save_file(tensors, path)
    flags = ("--set", f"{role}={path.parent}", "--set", "algorithm.kl_coef=0.1", "--tp", 2)
    assert f"{name} holds a value that is not finite" in step("out", *flags, ranks=2, status=2)


def test_a_tied_head_that_differs_only_in_late_rows_is_refused(tiny, tmp_path):
    path = changed(tiny("llama"), tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][300:] += 1
    save_file(tensors, path)
    with pytest.raises(InputError, match=r"lm_head\.weight differs"):
        find_policy(make_config(path.parent))


def test_all_that_belongs_to_the_model_or_its_tokenizer_is_kept(step, tiny, tmp_path):
    folder = changed(tiny("llama"), tmp_path)
    kept = ["LICENSE", "tekken.json", "spiece.model", "additional_chat_templates/tool_use.jinja"]
    (folder / "additional_chat_templates").mkdir()
    for name in (*kept, "pytorch_model.bin", "consolidated.safetensors", ".gitattributes"):
        (folder / name).write_text(name)
    step("out", "--model", folder)
    saved = tmp_path / "out/hf"
    assert [(saved / name).read_text() for name in kept] == kept
    others = {str(path.relative_to(saved)) for path in saved.rglob("*") if path.is_file()} - {*kept}
    assert others == {".written.json", "config.json", "generation_config.json", "model.safetensors"}
