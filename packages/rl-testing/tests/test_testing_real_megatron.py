"""The stand-in and `compat` beside real Megatron.

This file sorts last and preloads Megatron last, since the next launch without it would have to
start a new fork server.
"""

import importlib.metadata
import sys

import pytest
import torch.distributed as dist
from testing_helper import reported_cp, sum_of_ranks

from rl_testing import Layout, run_layout

pytestmark = pytest.mark.skipif(
    not list(importlib.metadata.distributions(name="megatron-core")), reason="needs megatron-core"
)


@pytest.mark.slow  # The quick tests do this with a small package of Megatron's shape.
@pytest.mark.ranks(1)
def test_compat_gives_way_to_real_megatron():
    from rl_testing import compat

    compat.stub_megatron_in_worker(2, 1)
    from megatron.core.transformer import TransformerConfig

    assert TransformerConfig is sys.modules["megatron.core.transformer"].TransformerConfig
    assert sys.modules["megatron.core"].mpu.__name__ == "megatron.core.parallel_state"
    assert reported_cp() == (2, 1)


def ask_mpu(rank):
    from megatron.core import mpu, parallel_state

    assert mpu is parallel_state
    answers = {
        "first": mpu.is_pipeline_first_stage(),
        "last": mpu.is_pipeline_last_stage(ignore_virtual=True),
        "virtual": mpu.get_virtual_pipeline_model_parallel_world_size(),
        "ready": mpu.model_parallel_is_initialized(),
    }
    for name, axis, options in [
        ("tp", "tensor_model", {}),
        ("pp", "pipeline_model", {}),
        ("cp", "context", {}),
        ("dp", "data", {}),
        ("dp_cp", "data", {"with_context_parallel": True}),
    ]:
        group, index, size = (
            getattr(mpu, f"get_{axis}_parallel_{what}")(**options)
            for what in ("group", "rank", "world_size")
        )
        assert group is getattr(rank, f"{name}_group")
        assert index == getattr(rank, f"{name}_rank", index)
        answers[name] = (dist.get_process_group_ranks(group), index, size, sum_of_ranks(group))
        if axis == "data":
            answers[f"{name} source"] = mpu.get_data_parallel_src_rank(**options)
    return "megatron.core.tensor_parallel" in sys.modules, answers


def test_the_stand_in_answers_as_real_megatron_does():
    layouts = [Layout(dp=2, tp=2, cp=2), Layout(dp=2, pp=2), Layout(tp=3, cp=2)]
    stand_ins = [run_layout(ask_mpu, layout, megatron="stand-in") for layout in layouts]
    for layout, stand_in in zip(layouts, stand_ins, strict=True):
        real = run_layout(ask_mpu, layout, megatron="auto")
        assert all(is_real for is_real, _ in real)
        assert stand_in == [(False, answers) for _, answers in real]
