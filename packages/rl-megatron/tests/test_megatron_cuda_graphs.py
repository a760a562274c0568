"""Decoding steps as graphs: on the simulated CUDA device, and on a real one if there is one."""

import importlib.util
from unittest import mock

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
import torch
from megatron_fixtures import layout_id, make_config, on_ranks, slow
from megatron_hybrids import make_hybrid
from megatron_simulated_cuda import DeviceFault, simulated_cuda

from rl_megatron import Learner, Request
from rl_megatron._generate.recorded import RecordedSteps
from rl_megatron._model.recording.cuda import CudaGraph
from rl_megatron.models import GatedMLP

simulated = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="needs Triton and no GPU",
)
# The interpreter takes a while for each row.
SHAPE = {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 60,
}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "vocab_size": 60,
}
# Four answers and then three, which are padded to the same size.
REQUESTS = [Request([5, 9, 20], [0, 1, 2], 6, 1.0, 1.0), Request([7, 8], [3], 3, 1.0, 1.0)]


def answers(config):
    groups = Learner(config, frozen=True).sample(REQUESTS)
    return [(list(x.tokens), list(x.log_probs)) for group in groups for x in group]


def answers_from_graphs(config):
    captures, forward = {}, RecordedSteps.forward

    def capture_again(self, rows, stage, step):
        hidden = forward(self, rows, stage, step)
        CudaGraph(lambda: rows.forward(stage), None)
        launches = device.graphs.pop().describe()
        captures.setdefault(rows, []).append((len(step.counts), launches))
        return hidden

    with simulated_cuda() as device:
        # Its ranks are joined by gloo, which no graph could hold.
        nccl = mock.patch("rl_megatron._model.recording.watch.dist", get_backend=lambda: "nccl")
        with nccl, mock.patch.object(RecordedSteps, "forward", capture_again):
            found = answers(config)
    assert max(graph.replays for graph in device.graphs) >= 3
    steps = max(captures.values(), key=len)
    assert len({sequences for sequences, _ in steps}) > 1
    assert len(steps[0][1]) > 10
    for _, launches in steps:
        assert launches == steps[0][1]
    return found


@simulated
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_moe", {}),
        slow("qwen3", {}),
        slow("qwen3_5_text", {}),
        slow("qwen3", {"tp": 2}),
        slow("qwen3_moe", {"dp": 2, "ep": 2}),  # one rank has three answers, and the other one
        slow("qwen3_moe", {"tp": 2, "etp": 2}),
    ],
    ids=layout_id,
)
def test_a_step_makes_the_same_calls_on_the_same_addresses_and_its_graph_gives_the_cpu_s_bits(
    tiny, tmp_path, name, layout
):
    if name == "qwen3_5_text":
        model = make_hybrid(tmp_path, name, **HYBRID)
    else:
        model = tiny(name, **SHAPE | ({"num_experts": 4} if "moe" in name else {}))
    config = make_config(model, layout, exact=True)
    assert on_ranks(answers_from_graphs, config) == on_ranks(answers, config)


def answers_of_a_block_that_waits(config):
    forward = GatedMLP.forward

    def waits(self, x, ops):
        return forward(self, x, ops) if x.isfinite().all() else x

    with simulated_cuda() as device, mock.patch.object(GatedMLP, "forward", waits):
        found = answers(config)
        assert not device.graphs
        # The device notices what it should.
        x = torch.ones(2, device="cuda")
        for fault in (x.tolist, lambda: torch.ones(2).to("cuda", non_blocking=True)):
            with pytest.raises(DeviceFault):
                CudaGraph(fault, None)
        graph = CudaGraph(lambda: x.add_(1) * 2, None)
        assert x.tolist() == [1, 1]
        assert (graph().tolist(), graph().tolist()) == ([4, 4], [6, 6])
    return found


def answers_of_a_block_that_fails_a_capture(config):
    forward = GatedMLP.forward

    def fails(self, x, ops):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        return forward(self, x, ops)

    with simulated_cuda() as device, mock.patch.object(GatedMLP, "forward", fails):
        found = answers(config)
    assert [graph.replays for graph in device.graphs] == [0]
    return found


@simulated
@pytest.mark.slow
@pytest.mark.parametrize(
    "run", [answers_of_a_block_that_waits, answers_of_a_block_that_fails_a_capture]
)
def test_a_block_that_no_graph_can_hold_runs_plainly(tiny, run):
    config = make_config(tiny("qwen3", **SHAPE), exact=True)
    assert on_ranks(run, config) == on_ranks(answers, config)


def answers_with_and_without_graphs(config):
    with mock.patch("rl_megatron._generate.recorded.padded_size", return_value=None):
        expected = answers(config)
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        assert answers(config) == expected
    assert spy.call_count >= 3


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5_text"])
def test_real_graphs_give_the_plain_steps_bits(tiny, tmp_path, name, dtype):
    model = make_hybrid(tmp_path, name) if name == "qwen3_5_text" else tiny(name)
    on_ranks(answers_with_and_without_graphs, make_config(model, exact=True, dtype=dtype))
