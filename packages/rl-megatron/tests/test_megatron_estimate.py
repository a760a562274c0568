"""`estimate`, against the tensors that ranks really hold and the peaks that they reach."""

import re
import shlex

import pytest
from megatron_fixtures import layout_id, on_ranks, slow
from transformers import AutoConfig, AutoModelForCausalLM

import rl_megatron
from rl_megatron import RunConfig
from rl_megatron._commands.estimate import find_workload
from rl_megatron._commands.footprint import Footprint
from rl_megatron.cli import main


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    shape = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = AutoConfig.for_model(
        "qwen3_moe", vocab_size=128, num_hidden_layers=3, **shape | experts
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(
        folder := tmp_path_factory.mktemp("moe")
    )
    return folder


def held_bytes(config):
    from rl_megatron._learner.learner import trained_network_of
    from rl_megatron._model.arithmetic import main_grad

    network = trained_network_of(rl_megatron.Trainer(config).policy)
    shards, is_narrow = network.optimizer.shards, config.dtype == "bfloat16"
    return network.ranks.pp.rank(), {
        "weights": sum(weight.param.nbytes for weight in network.all_weights),
        "gradients": sum(main_grad(shard.weight.param).nbytes for shard in shards),
        "optimizer": sum(shard.exp_avg.nbytes * (2 + is_narrow) for shard in shards),
    }


@pytest.mark.parametrize(
    ("layout", "others"),
    [
        ({"pp": 2}, {"dtype": "bfloat16"}),
        ({"tp": 2, "ep": 2}, {}),
        slow({"dp": 2, "tp": 2, "ep": 2, "distributed_optimizer": True}, {}),
        ({}, {"lora": {"rank": 4}}),
    ],
    ids=layout_id,
)
def test_the_lasting_parts_are_what_the_ranks_hold(mixture, layout, others):
    run = {"out": "unused", "steps": 1, "data": {"prompts": "unused"}}
    config = RunConfig(model=str(mixture), layout=layout, **run, **others)
    footprint = Footprint(find_workload(config, 8, on_cpu=True))
    for stage, held in on_ranks(held_bytes, config):
        parts = footprint.parts(config.layout, stage)
        assert {name: parts[name] for name in held} == pytest.approx(held, rel=0.02)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Only the config of Llama's default, with 6.7 billion parameters."""
    AutoConfig.for_model("llama").save_pretrained(folder := tmp_path_factory.mktemp("large"))
    return folder


def estimate(capsys, model, *flags):
    status = main(["estimate", "--model", *map(str, (model, *flags))])
    return status, "".join(capsys.readouterr())


def test_each_listed_layout_fits_when_its_flags_are_given(large, capsys):
    flags = ["--dtype", "bfloat16", "--devices", 8, "--memory", 40]
    status, printed = estimate(capsys, large, *flags)
    assert (status, "6,738.4 million" in printed, "unchecked on GPUs" in printed) == (0, True, True)
    listed = re.findall(r"^(--.*?) +([\d.]+)$", printed, re.MULTILINE)
    assert len(listed) > 3
    for layout, gib in listed:
        again = estimate(capsys, large, *flags, *shlex.split(layout))[1]
        assert re.search(rf"the configured layout.*\npeak +{gib}\n", again, re.DOTALL)
        assert 18 * 6.738e9 / 8 / 2**30 < float(gib) <= 40
    roomy = estimate(capsys, large, *flags, "--memory", 200)[1]
    assert "the best layout, --dp 8:" in roomy


def test_it_says_when_nothing_fits_and_refuses_bad_input(large, capsys):
    status, printed = estimate(capsys, large, "--devices", 2, "--memory", 24)
    assert (status, "No layout fits 2 devices of 24 GiB" in printed) == (1, True)
    adapter = ["--dtype", "bfloat16", "--set", "lora.rank=8"]
    assert estimate(capsys, large, "--devices", 1, "--memory", 24, *adapter)[0] == 0
    for flag, value in (
        ("--devices", 0),
        ("--memory", "nan"),
        ("--prompt-tokens", 2048),
        ("--tp", 3),
    ):
        status, printed = estimate(capsys, large, "--devices", 2, "--memory", 24, flag, value)
        assert (status, f"{flag} {value}: " in printed) == (2, True)


def test_cpu_replicas_that_divide_the_optimizer_need_room_to_exchange_a_gradient(large, capsys):
    def exchanged(*flags):
        printed = estimate(capsys, large, "--devices", 2, "--memory", 999, "--dp", 2, *flags)[1]
        configured = printed.split("the configured layout")[1].split("\npeak")[0]
        return re.findall(r"buffer for exchanges +([\d.]+)", configured)

    assert exchanged("--cpu", "--distributed-optimizer") == [f"{4 * 6738.4e6 / 2**30:.2f}"]
    assert exchanged("--cpu") == exchanged("--distributed-optimizer") == []
