"""Four rollouts give 1249.875 in four ways, at every DP and CP size in {1, 2, 4}."""

from itertools import product

import cp_reference as ref
import torch
import torch.distributed as dist

import rl_cp
from rl_cp import compat
from rl_testing import run_ranks

VALUES = [torch.arange(1.0, 9) * 10**i for i in range(4)]
GRIDS = list(product([1, 2, 4], repeat=2))


def through_compat(mine, dp_size, cp_size, world):
    shape = [12] * len(mine), [8] * len(mine), [torch.ones(8)] * len(mine)
    values = torch.cat([compat.slice_log_prob_with_cp(row, 12, 8) for row in mine])
    results = []
    for per_token in (False, True):
        total = compat.get_sum_of_sample_mean(*shape, calculate_per_token_loss=per_token)(values)
        report = compat.reduce_train_step_metrics(
            [{"keys": ["x"], "values": torch.tensor([8 * len(mine) * per_token, total])}],
            calculate_per_token_loss=per_token,
            step_global_batch_size=4,
            cp_size=cp_size,
            dp_with_cp_group=world,
        )
        results.append(report["x"])

    weight = torch.ones((), requires_grad=True)
    total = compat.get_sum_of_sample_mean(*shape)(weight * values)
    pair = compat.rollout_log_metric_contribution(
        total.item(), cp_size=cp_size, num_rollouts_in_rollout=4, dp_size=dp_size
    )
    report = compat.gather_and_reduce_log_dict(
        {"x": pair}, dp_size=dp_size * cp_size, dp_src_rank=0, dp_group=world
    )
    (total / 4).backward()
    dist.all_reduce(weight.grad, group=world)
    return [*results, report and report["x"], weight.grad.item()]


def through_own_api(mine, dp_size, cp_group, world):
    layout = rl_cp.Layout.from_group(cp_group)
    shard = rl_cp.Shard(rl_cp.Batch([12] * len(mine), [8] * len(mine)), layout)
    weights = rl_cp.token_weights(rl_cp.Batch([12] * 4, [8] * 4), "rollout").split(8)
    weights = shard.take_trained([weights[i] for i in mine])
    values = shard.take_trained([VALUES[i] for i in mine])
    metrics = rl_cp.Metrics()
    metrics.sum("per rollout", weights * values)
    metrics.mean("per token", values)
    means = shard.sample_means(values, cp_group)
    if layout.cp_rank == 0:
        metrics.mean("rollout side", means)

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, process_group=world)
    loss = rl_cp.weighted_sum(wrapped(values[:, None])[:, 0], weights)
    (loss * rl_cp.loss_scale(dp_cp_size=dp_size * layout.cp_size)).backward()
    return [*metrics.reduce(world).values(), model.weight.grad.item()]


def every_grid():
    groups, results = ref.Groups(), {}
    for dp_size, cp_size in GRIDS:
        if grid := groups.grid(dp_size, cp_size):
            world, cp_group = grid
            dp_rank, cp_rank = divmod(dist.get_rank(), cp_size)
            with ref.bare_mpu(cp_size, cp_rank):
                adapted = through_compat(VALUES[dp_rank::dp_size], dp_size, cp_size, world)
            own = through_own_api(range(dp_rank, 4, dp_size), dp_size, cp_group, world)
            results[dp_size, cp_size] = adapted, own
    return results


def test_the_four_rollout_check():
    right = 1249.875
    for rank, results in enumerate(run_ranks(every_grid, 16, preload=ref.PRELOAD)):
        expected = [right, right, None if rank else right, right], [right] * 4
        assert results == {grid: expected for grid in GRIDS if rank < grid[0] * grid[1]}
