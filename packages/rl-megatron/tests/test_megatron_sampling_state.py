"""What the sampler keeps between steps and calls, and ranks that step with nothing of their own."""

import dataclasses

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
import torch
from megatron_fixtures import layout_id, make_config, on_ranks, slow
from megatron_hybrids import make_hybrid
from megatron_published import make_published

from rl_megatron import Learner, Request

# The prompt repeats itself, so there are drafts too.
REQUEST = Request([5, 9, 200, 31] * 3, [0, 1], 10, 1.0, 1.0)


def answers_of(learner):
    return [dataclasses.asdict(answer) for answer in learner.sample([REQUEST])[0]]


def sample_in_and_out_of_inference_mode(config):
    expected = answers_of(Learner(config, frozen=True))
    learner = Learner(config, frozen=True)
    with torch.inference_mode():
        assert answers_of(learner) == expected
    assert answers_of(learner) == expected
    with torch.inference_mode():  # so that the weights are made in it too
        assert answers_of(Learner(config, frozen=True)) == expected


def test_a_caller_s_inference_mode_changes_no_answer_then_or_later(tiny):
    on_ranks(sample_in_and_out_of_inference_mode, make_config(tiny("llama"), exact=True))


def buffers_of_each(_, configs):
    counts = []
    for config in configs:
        answers_of(learner := Learner(config, frozen=True))
        (pool,) = learner._engine.idle_runner._recorded.pools.values()
        counts.append(len(list(pool.buffers())))
    return counts


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU records graphs")
def test_recorded_steps_take_no_more_buffers_with_more_recurrent_layers(tmp_path):
    configs = []
    for depth in (2, 6):
        kinds = ["linear_attention"] * depth + ["full_attention"]
        shape = {"layer_types": kinds, "num_hidden_layers": len(kinds)}
        configs.append(make_config(make_hybrid(tmp_path / str(depth), "qwen3_5_text", **shape)))
    ((shallow, deep),) = on_ranks(buffers_of_each, configs[0], configs)
    assert 0 < deep <= shallow + 2


def answers_of_each(_, configs):
    return [answers_of(Learner(config, frozen=True)) for config in configs]


@pytest.mark.parametrize(
    "layout", [{"dp": 2, "ep": 2}, slow({"dp": 2, "pp": 2, "ep": 2})], ids=layout_id
)
def test_a_model_group_without_requests_lends_its_experts_to_the_one_with(tmp_path, layout):
    folders = [make_hybrid(tmp_path / "hybrid", "qwen3_next")]
    folders += [make_published(tmp_path / name, name) for name in ("deepseek_v3", "gpt_oss")]
    found = []
    for each in ({}, layout):
        configs = [make_config(folder, each, exact=True) for folder in folders]
        found += on_ranks(answers_of_each, configs[0], configs)
    assert found[1:] == found[:1] * configs[0].layout.world_size
