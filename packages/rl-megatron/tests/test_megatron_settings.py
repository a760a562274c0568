"""Configurations, models and layouts that are accepted, and the messages for those that are not."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from megatron_fixtures import make_config, make_model
from safetensors.torch import load_file, save_file

from rl_megatron import Algorithm, InputError, Sampling, load_config
from rl_megatron._config.files import dump_config
from rl_megatron._families.find import find_policy
from rl_megatron.cli import main

CONFIG = 'model = "m"\nout = "o"\nsteps = 3\n[data]\nprompts = "p.csv"\n'


def test_a_preset_keeps_what_the_user_changed():
    dapo = Algorithm(name="dapo", clip_low=0.1)
    assert (dapo.clip_low, dapo.clip_high, dapo.average) == (0.1, 0.28, "token")


def test_another_algorithm_replaces_the_preset_in_a_resolved_file(tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG + "[algorithm]\nname = 'dapo'\nclip_low = 0.1")
    (tmp_path / "resolved.toml").write_text(dump_config(load_config(tmp_path / "run.toml")))
    config = load_config(tmp_path / "resolved.toml", {"algorithm.name": "ppo"})
    assert config.algorithm == Algorithm(name="ppo", clip_low=0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "run.toml").write_text(CONFIG, encoding=encoding, newline="\r\n")
    config = load_config(tmp_path / "run.toml", {"layout.tp": 2, "algorithm.name": "ppo"})
    assert (config.steps, config.layout.tp, config.algorithm.advantage) == (3, 2, "gae")
    assert config.data.prompts == tmp_path / "p.csv"
    (tmp_path / "resolved.toml").write_text(dump_config(config))
    assert load_config(tmp_path / "resolved.toml") == config.model_copy(
        update={"out": config.out.absolute()}
    )


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (CONFIG + "[optimizer]\nwarmup_step = 1", [], "did you mean optimizer.warmup_steps?"),
        ("lr = 1e-5\n" + CONFIG, [], "run.toml: lr: unknown key; did you mean optimizer.lr?"),
        (CONFIG.replace("steps", "stepz"), [], "did you mean steps?"),
        (CONFIG + "[algorithm]\nname = 'gpro'", [], "choose from grpo, ppo"),
        (CONFIG + "[optimizer]\nlr = nan", [], "optimizer.lr: the value should be a finite number"),
        (CONFIG + "steps 3", [], "line 6"),
        ("version = 2\n" + CONFIG, [], "version 2"),
        (CONFIG, ["--dp", "0"], "--dp: the value should be greater than or equal to 1, not 0"),
        (
            CONFIG,
            ["--set", "layout.tpp=2"],
            "--set layout.tpp: unknown key; did you mean layout.tp?",
        ),
        (CONFIG, ["--set", "steps"], "expected KEY=VALUE"),
        (CONFIG, [], "p.csv"),
        (CONFIG + "[layout]\nbanana = 1", [], "layout.banana: unknown key\n"),
        (CONFIG + "[sampling]\nn = 1", [], "sampling.n: unknown key\n"),
        (CONFIG + "[optimizer]\nmomentum = 1", [], "optimizer.momentum: unknown key\n"),
        (CONFIG + "[layout]\npt = 1", [], "did you mean layout.tp?"),
        (CONFIG + "[sampling]\ntemperature = 1", [], "did you mean temperature? That key belongs"),
        (CONFIG + "[algorithm]\nbeta = 0.04", [], "did you mean algorithm.kl_coef?\n"),
        (
            CONFIG,
            ["--set", "optimiser.lr=1"],
            ": --set optimiser.lr: unknown key; did you mean opt",
        ),
        (CONFIG, ["--set", "algorithm.name=gpro"], ": --set algorithm.name: there is no algorithm"),
        (CONFIG, ["--set", "optimizer.betas=[1, 0]"], ": --set optimizer.betas: the value"),
        (CONFIG, ["--set", "optimizer.betas=0.9"], "should be a list"),
        (CONFIG, ["--set", "steps.x=1"], ": --set steps.x: steps is not a table"),
        (CONFIG, ["--set", "algorithm.correction_low=3"], ": --set algorithm.correction_low: c"),
        (CONFIG, ["--set", "data.prompts=3"], ": --set data.prompts: the value should be a path,"),
        (
            CONFIG,
            ["--set", "optimizer.decay=cosine"],
            ": --set optimizer.decay: decay = 'cosine' n",
        ),
        (CONFIG, ["--algorithm", "distill"], ": --algorithm: distill needs teacher_model"),
        (
            CONFIG + "[algorithm]\ncritic_warmup = 1",
            ["--set", "algorithm.epochs=2"],
            "run.toml: al",
        ),
        (CONFIG + "[algorithm]\nname = 'sft'\nkl_coef = 1", [], "sft has no use for kl_coef"),
        (CONFIG + "[sampling]\ndynamic = true", ["--algorithm", "sft"], "works on rewards"),
        (CONFIG + "[sampling]\noverlong_tokens = 257", [], "the last part of max_new_tokens"),
        ("loggers = ['wand']\n" + CONFIG, [], "'wand' is not wandb, mlflow or"),
    ],
    ids=lambda _: "",
)
def test_a_mistake_is_named(tmp_path, capsys, text, flags, message):
    (tmp_path / "run.toml").write_text(text)
    assert main(["train", str(tmp_path / "run.toml"), *flags]) == 2
    assert message in (error := capsys.readouterr().err)
    assert "Path" not in error


def test_a_path_from_python_is_shown_as_text(tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG)
    assert load_config(tmp_path / "run.toml", {"model": Path("a/b")}).model == "a/b"
    for key in ("data.tools", "data.reward"):
        with pytest.raises(InputError, match=f"{key}: the value should be .*, not 'a/b'$"):
            load_config(tmp_path / "run.toml", {key: Path("a/b")})


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rl-megatron {version('rl-megatron')}\n"


def test_a_mistake_is_found_without_importing_torch():
    code = "from rl_megatron.cli import *; import sys; main(); print('torch' in sys.modules)"
    arguments = ["step", "--rollouts", "r", "--out", "o"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (
        "False\n",
        "rl-megatron: --model: this setting is required\n",
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "wte.weight is missing"),
        ({"model_type": "t5", "architectures": ["T5Model"]}, "T5Model .* is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "a sequence classifier"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"attention_bias": True}, "q_proj.bias is missing"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = dynamic"),
        ({"intermediate_size": 88}, r"gate_proj.weight has shape \[84, 48\]"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 3}, "no place for the tensor model.layers.3"),
    ],
)
def test_a_model_that_we_would_get_wrong_is_refused(tiny, tmp_path, changes, message):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        find_policy(make_config(folder))


def test_a_tied_model_whose_file_has_another_head_is_refused(tiny, tmp_path):
    path = shutil.copytree(tiny("llama"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny("llama") / "model.safetensors")
    table = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": table.clone()}, path)
    find_policy(make_config(path.parent))
    save_file(tensors | {"lm_head.weight": torch.zeros_like(table)}, path)
    with pytest.raises(InputError, match="tie_word_embeddings"):
        find_policy(make_config(path.parent))


def test_pickled_and_cut_weights_are_refused(tiny, tmp_path):
    path = shutil.copytree(tiny("llama"), tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="cannot be read as safetensors"):
        find_policy(make_config(path.parent))
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(InputError, match="Pickled weights"):
        find_policy(make_config(path.parent))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp": 2}, "--tp 2: .*3 key-value heads.* --tp 1, --tp 3, --tp 6$"),
        ({"pp": 7}, "--pp 7: .* --pp 1 to 6$"),
        ({"pp": 2, "vpp": 4}, "--vpp 4: .* --vpp 1, --vpp 2, --vpp 3$"),
        ({"vpp": 2}, "needs --pp 2 or more"),
    ],
)
def test_an_impossible_layout_lists_those_that_work(tiny, layout, message):
    with pytest.raises(InputError, match=message):
        find_policy(make_config(tiny("odd"), layout))


def test_exact_refuses_a_split_that_the_tree_cannot_follow(tmp_path):
    model = make_model(tmp_path, "odd", num_key_value_heads=6)
    find_policy(make_config(model, {"tp": 2}))
    with pytest.raises(InputError, match=r"power of two.* --tp 1, --tp 3, --tp 6$"):
        find_policy(make_config(model, {"tp": 2}, exact=True))


URL = "http://me:s3cr/et@word@127.0.0.1:1"


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (f"[sampling]\nengine = 'vllm'\nurls = ['{URL}']", []),
        (f"[sampling]\nengine = 'vllm'\nurls = ['{URL}']", ["--algorithm", "sft"]),
        (f"[sampling]\nurls = '{URL}'", []),
        (f"[sampling]\nurls = [['{URL.replace('et', 'et' * 99)}']]", []),
        ("[sampling]\nurls = 'me:s3cret@127.0.0.1'", []),
        ("[sampling]\nurls = 'http://127.0.0.1?key=s3cret'", []),
        ("", ["--set", f"sampling.urls=[{URL}]"]),
        ("", ["--set", f"sampling={URL}"]),
        ("", ["--set", URL]),
        ("", ["--urls", URL]),
    ],
    ids=lambda _: "",
)
def test_a_password_in_an_address_is_refused_and_not_shown(tmp_path, capsys, text, flags):
    (tmp_path / "run.toml").write_text(CONFIG + text)
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["train", str(tmp_path / "run.toml"), *flags]))
    error = capsys.readouterr().err
    assert "s3cr" not in error
    assert "p.csv" not in error  # which is looked for only once the settings are accepted


def test_pydantic_s_own_error_shows_no_password():
    with pytest.raises(ValueError, match="urls") as error:
        Sampling(urls=[URL])
    assert "s3cr" not in str(error.value)
