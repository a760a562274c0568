"""Known values, idle ranks and one rank's bad input, on three real ranks."""

from unittest import mock

import cp_reference as ref
import pytest
import torch
import torch.distributed as dist

from rl_cp import Batch, Layout, Metrics, Shard, compat, weighted_sum, whiten
from rl_testing import run_ranks


def one_sample_on_two_ranks(rank, group):
    # Rank 0 scores the first response token, and rank 1 the other three.
    shard = Shard(Batch([8], [4]), Layout.from_group(group, "contiguous"))
    values = torch.tensor([[2.0], [4.0, 4, 4]][rank], requires_grad=True)
    mean = shard.sample_means(values, group)
    (mean / 2).backward()
    return mean.item(), values.grad.tolist()


def gather_on_a_subgroup(rank, group):
    with ref.bare_mpu(2, rank) as mpu:
        mpu.get_context_parallel_group = lambda: group
        part = compat.slice_log_prob_with_cp(torch.arange(8.0), 12, 8).requires_grad_()
        whole = compat.all_gather_with_cp(part, 12, 8)
    whole.sum().backward()
    return whole.tolist(), set(part.grad.tolist())


def log_dict_on_a_subgroup(rank, group):
    entries = {"pair": (torch.tensor(6.0 * rank), 1 + rank), "none": (0, 0), "plain": 1 + rank}
    entries |= {"rare": (3, 2)} if rank == 0 else {}
    return compat.gather_and_reduce_log_dict(entries, dp_size=2, dp_src_rank=2, dp_group=group)


def idle_ranks(rank, group):
    shard = Shard(Batch([2], [1]), Layout.from_group(group), pad=False)
    weight = torch.ones(1, requires_grad=True)
    values = 5 * weight if rank == 0 else torch.empty(0)  # not even part of a graph
    loss = shard.sample_sums(values, group).sum() + shard.gather_trained(values, group).sum()
    loss = loss + shard.sample_means(values, group, per_token=True, exact=True).sum()
    (loss + whiten(values, group).sum()).backward()
    assert not shard.gather_trained(values.detach(), group).requires_grad
    return len(shard.positions), weight.grad.item() if rank == 0 else None


def idle_ranks_beside_other_dtypes(rank, group):
    shard, results = Shard(Batch([2], [1]), Layout.from_group(group), pad=False), []
    for dtype in (torch.bfloat16, torch.float16):
        weight = torch.ones(1, dtype=dtype, requires_grad=True)
        values = 5 * weight if rank == 0 else torch.empty(0)
        whole = shard.gather_trained(values, group)
        (whole.sum() + shard.sample_sums(values, group, exact=True).sum()).backward()
        results.append((whole.tolist(), weight.grad.item() if rank == 0 else None))
    rows = torch.full((1, 2), 7.0, dtype=torch.float64, requires_grad=True)
    whole = shard.gather_trained(rows if rank == 0 else rows.new_empty(0, 2), group)
    whole.sum().backward()
    return results, whole.tolist(), rows.grad.tolist() if rank == 0 else None


def idle_ranks_beside_a_device(rank, group):
    """The devices of the messages and results, with "meta" for the GPU of an NCCL group."""
    layout = Layout.from_group(group)
    shard = Shard(Batch([2], [1]), layout, pad=False, device="meta")
    values = torch.ones(1, device="meta") if rank == 0 else torch.empty(0)
    with (
        torch.no_grad(),
        mock.patch("torch.distributed.all_reduce") as all_reduce,
        mock.patch("torch.distributed.get_backend_config", return_value="meta:nccl"),
        ref.bare_mpu(3, rank) as mpu,
    ):
        mpu.get_context_parallel_group = lambda: group
        mask = torch.ones(1, device="meta")
        results = [
            shard.gather_trained(values, group),
            shard.sample_means(values, group),
            whiten(values, group),
            compat.all_gather_with_cp(values, 2, 1),
            weighted_sum(values, shard.take_trained(mask)),
            compat.get_sum_of_sample_mean([2], [1], [mask])(values),
        ]
    messages = [call.args[0] for call in all_reduce.call_args_list]
    return len(messages), {x.device.type for x in messages + results}


def step_metrics_without_a_micro_batch(rank, group):
    values = torch.tensor([4.0, 6]) if rank == 0 else torch.zeros(2)
    return compat.reduce_train_step_metrics(
        [{"keys": ["loss"], "values": values}],
        calculate_per_token_loss=True,
        step_global_batch_size=1,
        cp_size=1,
        dp_with_cp_group=group,
    )


def gathered_dtypes(rank, group):
    shard = Shard(Batch([5, 2], [1, 1]), Layout.from_group(group))
    numbers = torch.arange(14).view(7, 2)
    wholes = [numbers % 3 == 0, numbers.short(), numbers + 2**60, numbers.bfloat16()]
    found = [shard.gather(shard.take(whole), group) for whole in wholes]
    return all(a.dtype == b.dtype and a.equal(b) for a, b in zip(found, wholes, strict=True))


def whitened(rank, group):
    return whiten(torch.tensor([[1.0, 2, 3], [10.0], []][rank]), group).tolist()


def uneven_metrics(rank, group):
    metrics = Metrics()
    if rank == 0:
        metrics.mean("loss", [6])
        metrics.max("only here", -3)
    if rank == 1:
        metrics.max("only here", [])
        metrics.mean("loss", [1, 1, 1, 1])
    return metrics.reduce(group)


def collectives_by_number_of_metrics(rank, group):
    counts = []
    for number in (1, 100):
        metrics = Metrics()
        for i in range(number):
            getattr(metrics, ("mean", "std", "max")[i % 3])(str(i), rank)
        before = group._get_sequence_number_for_group()
        metrics.reduce(group)
        counts.append(group._get_sequence_number_for_group() - before)
    return counts


def no_reads_of_a_device(rank, group):
    shard = Shard(Batch([12], [11]), Layout.from_group(group), device="meta")
    values = torch.ones(len(shard.trained_index), device="meta", requires_grad=True)
    with mock.patch("torch.distributed.all_reduce") as all_reduce:
        shard.sample_means(values, group).sum().backward()
    return all_reduce.call_count


def errors(rank, group):
    bad = rank == 1
    batch = Batch([12], [11])
    shard = Shard(batch, Layout.from_group(group))
    mistaken = Shard(batch, Layout(3, 0 if bad else rank))
    metrics = Metrics()
    (metrics.sum if bad else metrics.mean)("x", 1)
    step = {"calculate_per_token_loss": False, "step_global_batch_size": 1, "cp_size": 3}
    calls = {
        "sum": lambda: shard.sample_sums(torch.ones(len(shard.trained_index) + bad), group),
        "gather": lambda: shard.gather(torch.ones(4 + bad), group),
        "rank": lambda: mistaken.gather(torch.ones(4), group),
        "whiten": lambda: whiten(torch.ones(2), group, mask=torch.ones(2 + bad), exact=True),
        "eps": lambda: whiten(torch.ones(2), group, eps=-1 if bad else 0),
        "kind": lambda: metrics.reduce(group),
        "step": lambda: compat.reduce_train_step_metrics(
            [{"keys": ["x"], "values": torch.ones(2 + bad)}], **step, dp_with_cp_group=group
        ),
        "log": lambda: compat.gather_and_reduce_log_dict(
            {"x": "text" if bad else 1}, dp_size=3, dp_src_rank=0, dp_group=group
        ),
    }
    messages = {}
    for name, call in calls.items():
        try:
            call()
        except (ValueError, TypeError) as error:
            messages[name] = str(error)
    return messages


def run_all():
    rank, pair = dist.get_rank(), dist.new_group([1, 2])
    on_pair = [one_sample_on_two_ranks, gather_on_a_subgroup, log_dict_on_a_subgroup]
    on_all = [errors, idle_ranks, gathered_dtypes, whitened, uneven_metrics]
    on_all += [collectives_by_number_of_metrics, no_reads_of_a_device]
    on_all += [idle_ranks_beside_other_dtypes, idle_ranks_beside_a_device]
    on_all += [step_metrics_without_a_micro_batch]
    results = {case.__name__: case(rank - 1, pair) for case in on_pair if rank}
    return results | {case.__name__: case(rank, dist.group.WORLD) for case in on_all}


@pytest.fixture(scope="module")
def outcome():
    ranks = run_ranks(run_all, 3, timeout=60, preload=ref.PRELOAD)
    return lambda case: [rank[case.__name__] for rank in ranks if case.__name__ in rank]


def test_a_sample_split_unevenly_has_its_true_mean_and_gradient(outcome):
    assert outcome(one_sample_on_two_ranks) == [(3.5, [0.25]), (3.5, [0.25] * 3)]


def test_the_backward_of_a_gather_adds_every_ranks_gradient(outcome):
    assert outcome(gather_on_a_subgroup) == [(list(range(8)), {2})] * 2


def test_log_entries_reach_the_source_rank_alone(outcome):
    merged = {"pair": 2, "none": 0, "plain": 1.5, "rare": 1.5}
    assert outcome(log_dict_on_a_subgroup) == [None, merged]


def test_ranks_with_nothing_to_score_join_the_backward(outcome):
    assert outcome(idle_ranks) == [(1, 5 * (3 + 3 + 1)), (1, None), (0, None)]


def test_a_plain_empty_tensor_stands_beside_half_precision(outcome):
    busy = [([5], 5 * (3 + 3))] * 2, [[7, 7]], [[3, 3]]
    idle = [([5], None)] * 2, [[7, 7]], None
    assert outcome(idle_ranks_beside_other_dtypes) == [busy, idle, idle]


def test_a_plain_empty_tensor_moves_to_the_device_of_the_others(outcome):
    assert outcome(idle_ranks_beside_a_device) == [(5, {"meta"})] * 3


@pytest.mark.cuda(2)
def test_a_plain_empty_tensor_over_nccl():
    def run():
        group, first = dist.group.WORLD, dist.get_rank() == 0
        shard = Shard(Batch([2], [1]), Layout.from_group(group), pad=False, device="cuda")
        weight = torch.ones(1, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        values = 5 * weight if first else torch.empty(0)
        whole = shard.gather_trained(values, group)
        (whole.sum() + whiten(values, group).sum()).backward()
        return whole.tolist(), weight.grad.item() if first else None

    assert run_ranks(run, 2, backend="nccl") == [([5], 10), ([5], None)]


def test_a_rank_without_a_micro_batch_reports_zeros(outcome):
    assert outcome(step_metrics_without_a_micro_batch) == [{"loss": 1.5}] * 3


def test_any_dtype_comes_back_from_a_gather(outcome):
    assert outcome(gathered_dtypes) == [True] * 3


def test_whitening_over_uneven_shards(outcome):
    expected = [[-0.735, -0.490, -0.245], [1.470], []]
    assert outcome(whitened) == [pytest.approx(row, abs=5e-4) for row in expected]


def test_metrics_that_some_ranks_lack(outcome):
    assert outcome(uneven_metrics) == [{"loss": 2, "only here": -3}] * 3


def test_the_number_of_collectives_is_fixed(outcome):
    assert outcome(collectives_by_number_of_metrics) == [[2, 2]] * 3


def test_a_sum_across_ranks_does_not_wait_for_the_device(outcome):
    assert outcome(no_reads_of_a_device) == [2] * 3


def test_one_ranks_bad_input_is_an_error_and_no_hang(outcome):
    first, bad, last = outcome(errors)
    causes = {
        "sum": "holds 4 trained tokens",
        "gather": "holds 4 tokens",
        "rank": "the group rank 1 of 3",
        "whiten": "mask has [3]",
        "eps": "eps must be at least 0",
        "step": "micro-batch 0",
    }
    for name, cause in causes.items():
        assert cause in bad[name]
        assert "rank of the group" in first[name] == last[name]
    assert "both mean and sum" in first["kind"] == bad["kind"] == last["kind"]
    assert "'x' is neither" in first["log"] == bad["log"]
