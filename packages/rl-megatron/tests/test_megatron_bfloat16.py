"""Each processor's way to multiply bfloat16 in the default mode, against an update in float32."""

import pytest
import torch
from megatron_fixtures import make_config, make_samples, on_ranks

import rl_megatron


def gradient(config, is_blas_slow, has_amx):
    from rl_megatron._learner import network
    from rl_megatron._run.trainer import trained_networks
    from rl_megatron._store.state import whole_state

    network.is_blas_slow = lambda: is_blas_slow
    network.has_amx = lambda: has_amx
    trainer = rl_megatron.Trainer(config)
    trainer.update(make_samples())
    # After one step, Adam's mean is a multiple of the gradient.
    return {key: x.cpu() for key, x in whole_state(trained_networks(trainer)["policy"], "exp_avg")}


@pytest.mark.parametrize(
    ("is_blas_slow", "has_amx"), [(True, False), (False, True), (False, False)], ids=str
)
def test_every_tensor_s_gradient_is_near_float32_s(tiny, is_blas_slow, has_amx):
    found, expected = (
        on_ranks(gradient, make_config(tiny("llama"), dtype=dtype), is_blas_slow, has_amx)[0]
        for dtype in ("bfloat16", "float32")
    )
    errors = torch.stack([(found[key] - x).norm() / x.norm() for key, x in expected.items()])
    assert 0 < errors.max() < 0.05
