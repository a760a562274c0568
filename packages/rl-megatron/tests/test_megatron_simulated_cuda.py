"""Whole updates on a simulated CUDA device: its Triton kernels, its launches and its waits."""

import importlib.util

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
import torch
import torch.distributed as dist
from megatron_fixtures import layout_id, make_config, on_ranks, slow
from megatron_simulated_cuda import DeviceFault, simulated_cuda

import rl_megatron
from rl_megatron._learner.learner import network_of

pytestmark = pytest.mark.skipif(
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
SAMPLES = [
    rl_megatron.Sample([(7 * at + length) % 60 for at in range(length)], 3, 0.0, 0)
    for length in (9, 4)
]


# The most launches of a layer on one rank, forward and backward together.
MOST_LAUNCHES = {"qwen3": 70, "qwen3_moe": 105}


def two_steps(config, device=None):
    """The gradient norms. The second step has nothing left to set up, and is the one watched."""
    learner, norms = rl_megatron.Learner(config), []
    for step in range(2):
        if device and step:
            device.launches = device.launches_in_layers = 0
            for layer in network_of(learner).stages[0].decoder.layers:
                device.watch(layer)
        learner.forward_backward(SAMPLES, lambda tokens: -tokens.scores)
        norms.append(learner.optimizer_step())
    return norms


def both_modes_on_cuda(_, configs):
    found = []
    with simulated_cuda() as device:
        for config in configs:
            found.append((two_steps(config, device), device.launches, device.launches_in_layers))
        assert device.layers_entered == 0
        # With EP the host reads each layer's counts while the device works on. In exact mode the
        # ranks also agree on their most chunks, once for a micro-batch.
        allowed = ("an earlier event", "row.py") if configs[0].layout.ep > 1 else ()
        assert not [x for x in device.waits_in_layers if not any(name in x for name in allowed)]

        # The device notices what it should.
        x = torch.ones(2, device="cuda")
        for fault in (x.numpy, lambda: x + torch.ones(2), lambda: dist.all_reduce(x.cpu())):
            with pytest.raises(DeviceFault):
                fault()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(device, "wait", (waits := []).append)
            x[0].item(), x[x > 0], x.tolist(), torch.tensor([1], device="cuda")
        assert len(waits) == 4
    return found


@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("qwen3", {}, {}),
        slow("qwen3_moe", {}, {}),
        slow("qwen3", {"tp": 2}, {}),
        slow("qwen3", {"dp": 2, "distributed_optimizer": True}, {}),
        slow("qwen3", {}, {"dtype": "bfloat16"}),
        slow("qwen3_moe", {"tp": 2}, {"lora": {"rank": 2}, "expert_balance_coef": 0.1}),
        slow("qwen3_moe", {"dp": 2, "ep": 2}, {}),
        slow("gemma3", {}, {}),
    ],
    ids=layout_id,
)
def test_updates_have_no_fault_no_wait_in_a_layer_and_few_launches(tiny, name, layout, settings):
    model = tiny(name, **SHAPE | ({"num_experts": 4} if "moe" in name else {}))
    configs = [
        make_config(model, layout, exact=x, exact_chunk=4, **settings) for x in (False, True)
    ]
    expected = on_ranks(two_steps, configs[1])[0]
    for found in on_ranks(both_modes_on_cuda, configs[0], configs):
        (default, few, few_in_layer), (exact, more, more_in_layer) = found
        assert 50 < more <= 2 * few
        if not layout and name in MOST_LAUNCHES:
            assert all(20 < x <= MOST_LAUNCHES[name] for x in (few_in_layer, more_in_layer))
        if "dtype" in settings:  # a GPU's attention then takes its softmax in another order
            assert [*default, *exact] == pytest.approx(2 * expected, rel=1e-3)
        else:
            assert default == pytest.approx(expected, rel=1e-4)
            assert exact == expected  # to the bit, as float32 takes no tensor core
