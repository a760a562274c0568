"""Balance and micro-batch counts on realistic lengths, beside the baselines."""

from itertools import chain

import pytest
from dpsched_baselines import deal_then_pack, karmarkar_karp, pack_then_deal, score
from dpsched_reference import can_pack, check_rules
from dpsched_workloads import AWKWARD, QWEN3_8B, STANDARD, flops

from rl_dpsched import Layout, plan

WORKLOADS = STANDARD | AWKWARD


def check(lengths, layout, target, **options):
    step = plan(lengths, layout, cost=QWEN3_8B, **options).steps[0]
    costs, sizes = list(map(flops, lengths)), list(map(layout.padded_length, lengths))
    check_rules([step.ranks], [], lengths, range(len(lengths)), len(lengths), layout)
    assert score(step.ranks, costs) <= target
    assert step.balance == pytest.approx(score(step.ranks, list(map(flops, sizes))), rel=1e-12)
    for baseline in (pack_then_deal, deal_then_pack):
        theirs = baseline(sizes, costs, layout.dp, layout.token_cap, layout.micro_batch_group)
        assert step.num_micro_batches <= len(theirs[0])
    return step


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[pytest.mark.slow] * (seed > 0 or name == "huge"))
        for name in WORKLOADS
        for seed in range(1 if name == "huge" else 5)
    ],
)
def test_workloads_meet_their_targets(name, seed):
    workload = WORKLOADS[name]
    check(workload.lengths(seed), workload.layout, 1.002 if name in STANDARD else 1.005)


@pytest.mark.parametrize("allow_empty", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_balance_survives_micro_batches_that_are_99_percent_full(seed, allow_empty):
    lengths = STANDARD["math"].lengths(seed)
    layout = Layout(dp=8, max_tokens_per_gpu=int(sum(lengths) / (8 * 6) / 0.99))
    assert check(lengths, layout, 1.002, allow_empty=allow_empty).num_micro_batches == 6


def test_balance_comes_before_the_count_unless_the_tolerance_allows():
    lengths, layout = [10, 6, 6, 4, 4], Layout(dp=2, max_tokens_per_gpu=16)
    strict, loose = (
        plan(lengths, layout, cost=lambda n: n * n, tolerance=tolerance).steps[0]
        for tolerance in (0.1, 0.2)
    )
    assert (max(strict.rank_costs), strict.num_micro_batches) == (104, 2)
    assert (max(loose.rank_costs), loose.num_micro_batches) == (116, 1)


def test_it_packs_tighter_than_first_fit_decreasing():
    # First fit makes [4, 4], [3, 3, 3] and [3].
    step = plan([4, 4, 3, 3, 3, 3], Layout(max_tokens_per_gpu=10)).steps[0]
    assert (step.num_micro_batches, step.fill) == (2, 1.0)


@pytest.mark.parametrize("name", ["math", "short", "truncated/8"])
def test_the_heaviest_micro_batch_is_within_3_percent_of_the_best_packing(name):
    workload = WORKLOADS[name]
    lengths = workload.lengths(0)
    for rank in plan(lengths, workload.layout, cost=QWEN3_8B).steps[0].ranks:
        costs = [sum(flops(lengths[i]) for i in batch) for batch in rank]
        heaviest = max(flops(lengths[i]) for i in chain(*rank))
        limit = max(costs) / 1.03
        if limit > max(sum(costs) / len(costs), heaviest):
            held = [lengths[i] for i in chain(*rank)]
            assert not can_pack(held, len(rank), workload.layout.token_cap, flops, limit)


def test_the_lightest_micro_batches_run_first_and_last():
    ranks = plan([6, 7, 8, 9, 10], Layout(max_tokens_per_gpu=10)).steps[0].ranks
    assert ranks == (((1,), (3,), (4,), (2,), (0,)),)


@pytest.mark.parametrize("size", [1, 4])
def test_static_batches_beat_karmarkar_karp(size):
    lengths = STANDARD["math"].lengths(0)
    costs = list(map(flops, lengths))
    step = plan(lengths, Layout(dp=16, micro_batch_size=size), cost=QWEN3_8B).steps[0]
    assert set(map(len, chain(*step.ranks))) == {size}
    assert step.balance <= min(1.002, score([[part] for part in karmarkar_karp(costs, 16)], costs))
