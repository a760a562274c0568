"""Blocks of a user's, and the checks that hold them to `transformers` and to exact mode."""

import shutil
from pathlib import Path

import megatron_families
import pytest
import torch
from megatron_fixtures import MODELS, command, make_config, make_samples, on_ranks
from safetensors.torch import load_file, save_file

from rl_megatron import InputError, Layout, Learner
from rl_megatron._families.find import find_policy
from rl_megatron.models import check_model

FILE = Path(__file__).with_name("megatron_blocks.py")
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
MODELS["glm"] = (
    "glm4_moe",
    megatron_families.SHAPE
    | {"num_hidden_layers": 2, "head_dim": 8, "first_k_dense_replace": 0, "n_routed_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 20, "routed_scaling_factor": 1.5},
)


@pytest.fixture(scope="module")
def glm(tiny, tmp_path_factory):
    path = shutil.copytree(tiny("glm"), tmp_path_factory.mktemp("glm") / "model")
    tensors = load_file(path / "model.safetensors")
    tensors[BIAS] = torch.tensor([0.3001, -0.2, 0.0, 0.1])
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def one_pass(config):
    try:
        Learner(config).forward_backward(make_samples()[1:5], lambda tokens: tokens.scores)
    except InputError as error:
        return str(error)


def test_a_router_and_a_shared_expert_of_a_user_s_pass_the_checks(glm, capsys):
    config = make_config(glm, family=f"{FILE}:GLM")
    assert check_model(config, layouts=[Layout(tp=2, ep=2)]), capsys.readouterr().out


def test_a_constant_is_saved_unchanged_from_a_bfloat16_run(glm):
    def run(config):
        learner = Learner(config)
        learner.forward_backward(make_samples()[1:5], lambda tokens: tokens.scores)
        learner.optimizer_step()
        return dict(learner.weights())

    saved = on_ranks(run, make_config(glm, family=f"{FILE}:GLM", dtype="bfloat16"))[0]
    assert saved.pop(BIAS).cpu().equal(load_file(glm / "model.safetensors")[BIAS])
    assert saved["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.slow
def test_a_block_that_mixes_tokens_fails_every_check(glm, capsys):
    assert not check_model(make_config(glm, family=f"{FILE}:LEAKY"), layouts=[Layout(max_tokens=1)])
    lines = capsys.readouterr().out.splitlines()
    failed = [line.split()[0] for line in lines if "FAILED" in line]
    assert failed[:4] == ["scores", "gradients", "decoding", "trees"]
    assert "the layouts disagree" in lines


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("STRAY", {"pp": 2}, "input_layernorm.weight a .grad through plain torch"),
        ("TWICE", {"dp": 2}, "more than once in a pass"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_refused_on_every_rank(glm, family, layout, message):
    for error in on_ranks(one_pass, make_config(glm, layout, family=f"{FILE}:{family}")):
        assert message in error


def test_a_weight_in_two_layers_is_refused(glm):
    with pytest.raises(InputError, match=r"two layers share model\.layers\.0\.input_layernorm"):
        find_policy(make_config(glm, family=f"{FILE}:SHARED"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "lengths"),
    [
        ("gemma3", {}, ["40", "65"]),
        ("qwen2", {}, ["65", "97"]),
        ("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": None}, ["52", "65"]),
        ("granitemoe", {}, ["65"]),
    ],
)
def test_the_command_reaches_windows_and_rotary_scaling(tiny, name, changes, lengths):
    status, printed, error = command("check-model", tiny(name, **changes))
    assert status == 0, printed + error
    assert [line.split()[2] for line in printed.splitlines() if "scores at" in line] == lengths
