"""`megatron_loss` and `compat` against Megatron's own schedule, DDP and process groups."""

from importlib.metadata import distributions
from unittest import mock

import pytest
import torch

import rl_cp
from rl_cp import compat
from rl_testing import run_ranks

MICRO_BATCHES = 3


def train_step(per_token):
    from megatron.core import mpu
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=2,
        num_attention_heads=1,
        context_parallel_size=2,
        calculate_per_token_loss=per_token,
        finalize_model_grads_func=finalize_model_grads,
    )
    module = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(module.weight)
    module.config, module.model_type = config, ModelType.encoder_or_decoder
    module.set_input_tensor = lambda _: None
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), module)

    def forward(_, model):
        values = compat.slice_log_prob_with_cp(torch.arange(1.0, 9), 12, 8)
        assert compat.all_gather_with_cp(values, 12, 8).tolist() == list(range(1, 9))
        return model(values[:, None]).sum(), lambda loss: rl_cp.megatron_loss(
            loss,
            loss.detach(),
            dp_cp_size=mpu.get_data_parallel_world_size(with_context_parallel=True),
            num_microbatches=MICRO_BATCHES,
            calculate_per_token_loss=per_token,
        )

    reports = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter([]),
        model=[model],
        num_microbatches=MICRO_BATCHES,
        seq_length=12,
        micro_batch_size=1,
    )
    return module.weight.main_grad.item(), [report.item() for report in reports]


def on_cpu(factory):
    def make(*args, device=None, **kwargs):
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return make


def both_modes():
    from megatron.core import mpu

    mpu.initialize_model_parallel(context_parallel_size=2)
    with (
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch("torch.zeros", on_cpu(torch.zeros)),
    ):
        return [train_step(per_token) for per_token in (False, True)]


@pytest.mark.skipif(not list(distributions(name="megatron-core")), reason="needs megatron-core")
def test_the_gradient_is_the_plain_sum_and_the_report_is_unscaled():
    for rank, modes in enumerate(run_ranks(both_modes, 4, preload=["megatron.core"])):
        share = [7 + 8, 1 + 2 + 3 + 4 + 5 + 6][rank % 2]
        assert modes == [(2 * MICRO_BATCHES * 36, [share] * MICRO_BATCHES)] * 2
