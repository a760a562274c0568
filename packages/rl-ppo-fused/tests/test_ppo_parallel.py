import itertools
import math

import pytest
import torch
import torch.distributed as dist
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import FLOAT_TYPES, Case, every_option, shard
from ppo_fused_value_checks import KEEPS, compare_head, compare_logits

from rl_ppo_fused import FixedOrder, KeptIds, linear_log_probs, linear_loss, log_probs


def _every_option(device):
    group = dist.group.WORLD
    # With 3 ranks, the last holds only padding where the true vocabulary is 50.
    for case, dtype in zip(
        every_option(6, 78, 50, device), itertools.cycle(FLOAT_TYPES), strict=False
    ):
        compare_logits(case, (2 * case.randn(6, 78)).to(dtype), group)
        for sequence_parallel in (False, True):
            compare_head(case, dtype, group, sequence_parallel, tile_tokens=4)
    for keep, sequence_parallel in itertools.product(KEEPS, (False, True)):
        empty = Case(0, 12, keep=keep, device=device)
        compare_logits(empty, empty.randn(0, 12), group)
        compare_head(empty, torch.float32, group, sequence_parallel)
        wide = Case(6, 13_200, 9001, keep, "each", device=device)
        compare_logits(wide, wide.randn(6, 13_200), group)
        compare_head(wide, torch.bfloat16, group, sequence_parallel)
        order = FixedOrder([0, 1, 1, 6], dist.get_world_size())
        compare_head(wide, torch.float32, group, sequence_parallel, order=order)


@pytest.mark.parametrize(
    ("ranks", "device"),
    [(2, "cpu"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.cuda(2))],
)
def test_sharded_results_match_float64(ranks, device):
    run_ranks(_every_option, ranks, args=(device,), backend="gloo" if device == "cpu" else "nccl")


def _unlike_ranks():
    torch.set_num_threads(1 + dist.get_rank())
    torch.backends.mkldnn.enabled = dist.get_rank() == 0  # as if one CPU lacked bfloat16
    case = Case(128, 12_400, entropy=False)
    compare_head(case, torch.float32, dist.group.WORLD)
    compare_head(Case(4, 4200), torch.bfloat16, dist.group.WORLD, rounds=True)


def test_ranks_may_differ_in_threads_and_processor():
    run_ranks(_unlike_ranks, 2)


def _a_shard_of_minus_infinity():
    logits = shard(
        torch.tensor([[0, 0, -math.inf, -math.inf]]), 1, dist.group.WORLD
    ).requires_grad_()
    scores = log_probs(logits, torch.tensor([0]), dist.group.WORLD, temperature=0.5, entropy=True)
    (scores.log_probs + scores.entropy).sum().backward()
    return round(scores.entropy.item(), 4), logits.grad[0].tolist()


def test_a_shard_of_minus_infinity():
    assert run_ranks(_a_shard_of_minus_infinity, 2) == [(0.6931, [1, -1]), (0.6931, [0, 0])]


def _bad_targets():
    hidden, weight, options = torch.ones(2, 3), torch.ones(4, 3), {"group": dist.group.WORLD}
    for target, vocab_size in ((-1, None), (8, None), (7, 7), (4, 3), (2**40, None)):
        targets, options["vocab_size"] = torch.tensor([0, target]), vocab_size
        message = rf"targets\[1\] is {target}, outside"
        with pytest.raises(ValueError, match=message):
            log_probs(hidden @ weight.T, targets, **options)
        with pytest.raises(ValueError, match=message):
            linear_log_probs(hidden[:1], weight, targets, sequence_parallel=True, **options)
        with pytest.raises(ValueError, match=message):
            linear_loss(hidden, weight, targets, lambda rows, values, _: values, **options)
    return log_probs(torch.zeros(1, 4), torch.tensor([7]), dist.group.WORLD).log_probs.item()


def test_a_bad_target_raises_on_every_rank_and_leaves_the_group_usable():
    assert run_ranks(_bad_targets, 2, timeout=60) == pytest.approx([-math.log(8)] * 2)


def _ranks_that_disagree():
    rank, group, hidden = dist.get_rank(), dist.group.WORLD, torch.ones(1, 3)
    for columns, target, message in (
        (4, 99 * rank, ["rank 1 of the group has a bad argument", "is 99, outside"][rank]),
        (4, rank, "targets differ between ranks"),
        (4 - rank, 0, r"shards must be equal, so pad them; they have \[4, 3\] ids"),
    ):
        weight, targets = torch.ones(columns, 3), torch.tensor([target])
        with pytest.raises(ValueError, match=message):
            log_probs(hidden @ weight.T, targets, group)
        with pytest.raises(ValueError, match=message):
            linear_log_probs(hidden, weight, targets, group)


def test_ranks_that_disagree_all_raise():
    run_ranks(_ranks_that_disagree, 2, timeout=60)


def _each_form(hidden, weight, **options):
    options = {"targets": torch.tensor([0, 6]), "group": dist.group.WORLD} | options
    return [
        lambda: log_probs(hidden @ weight.T, **options),
        lambda: linear_log_probs(hidden, weight, **options),
        lambda: linear_loss(hidden, weight, loss_fn=lambda rows, values, _: values, **options),
    ]


def _a_bad_argument_on_one_rank():
    rank, group = dist.get_rank(), dist.group.WORLD
    hidden, weight, targets = torch.ones(2, 3), torch.ones(4, 3), torch.tensor([0, 6])

    def check(good, bad, error, message):
        if rank == 0:
            error, message = ValueError, "rank 1 of the group has a bad argument"
        before = group._get_sequence_number_for_group()
        with pytest.raises(error, match=message):
            (bad if rank else good)()
        assert group._get_sequence_number_for_group() == before + 1

    good = _each_form(hidden, weight)
    for change, error, message in [
        ({"keep_mask": torch.ones(2, 7).bool()[:, 4:8]}, ValueError, r"\[2, 4\], not \[2, 3\]"),
        ({"keep_mask": KeptIds(targets, targets)}, ValueError, "offsets must have shape"),
        ({"temperature": 0.0}, ValueError, "temperature must be positive"),
        ({"temperature": None}, TypeError, "temperature must be a number"),
        ({"targets": targets[:1]}, ValueError, "targets must have shape"),
        ({"targets": [0, 6]}, TypeError, "targets must be a tensor"),
        ({"vocab_size": 9}, ValueError, "hold only 8; pad each shard to at least 5"),
    ]:
        for calls in zip(good, _each_form(hidden, weight, **change), strict=True):
            check(*calls, error, message)
    for calls in zip(good, _each_form(hidden.double(), weight.double()), strict=True):
        check(*calls, TypeError, "not torch.float64")
    check(good[0], lambda: log_probs(torch.ones(1, 2, 4), targets, group), ValueError, "logits")
    for bad, error, message in [
        (_each_form(hidden, weight.T), ValueError, "weight must have shape"),
        (_each_form(None, weight), TypeError, "hidden must be a tensor"),
        (_each_form(hidden, weight, tile_tokens=0), ValueError, "tile_tokens"),
        (_each_form(hidden, weight, order=FixedOrder([0, 1], 2)), ValueError, "order.chunks"),
    ]:
        for calls in zip(good[1:], bad[1:], strict=True):
            check(*calls, error, message)
    check(good[2], _each_form(hidden, weight, grad_scale=0)[2], ValueError, "grad_scale")
    check(good[2], lambda: linear_loss(hidden, weight, targets, 1, group=group), TypeError, "loss")

    for call in _each_form(hidden, weight[: 4 - rank], vocab_size=7):
        with pytest.raises(ValueError, match=r"must be equal, so pad them; they have \[4, 3\]"):
            call()
    with pytest.raises(ValueError, match="targets differ"):
        linear_log_probs(hidden[rank:], weight, targets[rank:], group)
    return good[0]().log_probs.tolist()


def test_one_ranks_bad_argument_raises_on_all_in_one_collective():
    expected = pytest.approx([-math.log(8)] * 2)
    assert run_ranks(_a_bad_argument_on_one_rank, 2, timeout=40) == [expected] * 2


def _subgroups_and_no_group():
    pair = dist.new_group([0, 2])
    case = Case(4, 10, seed=dist.get_rank())
    compare_logits(case, case.randn(4, 10), group=None)
    case = Case(4, 10, keep="dense")
    if dist.get_rank() == 1:
        with pytest.raises(TypeError, match="with this rank in it"):
            log_probs(torch.zeros(4, 5), case.targets, pair)
    else:
        compare_logits(case, case.randn(4, 10), pair)
        compare_head(case, group=pair, sequence_parallel=True)


def test_only_the_given_group_takes_part():
    run_ranks(_subgroups_and_no_group, 3, timeout=60)


def _count_collectives():
    group, case = dist.group.WORLD, Case(6, 20, keep="dense", heat="each")
    logits = case.randn(6, 10).requires_grad_()
    counts = [group._get_sequence_number_for_group()]
    scores = log_probs(logits, case.targets, **case.options(group))
    counts.append(group._get_sequence_number_for_group())
    case.loss(scores).backward()
    counts.append(group._get_sequence_number_for_group())
    return [after - before for before, after in itertools.pairwise(counts)]


def test_one_collective_forward_and_none_backward():
    assert run_ranks(_count_collectives, 2) == [[1, 0]] * 2
