"""Context parallelism on real process groups."""

from itertools import product
from random import Random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from attention_reference import (
    MASKS,
    Trees,
    assert_close,
    assert_same_bits,
    bounds,
    differentiate,
    inputs,
    merge,
    oracle,
    random_samples,
    run_ranks,
    shard,
)

from rl_attention import PackedAttention, Packing, attention

pytestmark = pytest.mark.usefixtures("compiled")

LENGTHS = [5, 0, 1, 150, 2, 67]
KINDS = ["zigzag", "contiguous", "backwards", "last rank only"]


def groups_of_every_size():
    """The last 1, 2, 3 and 4 ranks, so that a rank's number in its group is not its global one."""
    for size in (1, 2, 3, 4):
        group = dist.new_group(list(range(4 - size, 4)))
        if dist.get_rank() >= 4 - size:
            yield group


def run_sharded(tensors, lengths, kind, group, unit=1, **options):
    rows, edges, positions = shard(lengths, kind, group.size(), group.rank(), unit)
    own = [x[rows] for x in tensors]
    return rows, differentiate(attention, own, edges, positions=positions, group=group, **options)


def compare_with_the_oracle(groups):
    cases = [(torch.float32, mask) for mask in MASKS]
    cases += [(torch.bfloat16, MASKS[0]), (torch.float16, MASKS[3])]
    tensors = [inputs(LENGTHS, dtype=dtype) for dtype, _ in cases]
    expected = [oracle(x, LENGTHS, **mask) for x, (_, mask) in zip(tensors, cases, strict=True)]
    checked = 0
    for group in groups:
        for kind, (index, (dtype, mask)) in product(KINDS, enumerate(cases)):
            rows, got = run_sharded(tensors[index], LENGTHS, kind, group, **mask)
            assert_close(got, [x[rows] for x in expected[index]], (group.size(), kind, dtype, mask))
            checked += 1
        for lengths, exact_chunk in product(([], [0, 0], [1]), (None, 8)):
            few = inputs(lengths)
            rows, got = run_sharded(few, lengths, "zigzag", group, exact_chunk=exact_chunk)
            assert_close(got, [x[rows] for x in oracle(few, lengths)], lengths)
    return checked


def compare_bits_with_one_rank(groups):
    cases = [(LENGTHS, 16, torch.float32, mask) for mask in MASKS]
    cases += [(LENGTHS, 16, torch.bfloat16, {}), ([23, 7], 3, torch.float32, {"window": 5})]
    cases += [([1100, 257], 256, torch.float32, {}), ([700], 128, torch.bfloat16, {"window": 200})]
    wholes = []
    for lengths, chunk, dtype, mask in cases:
        tensors = inputs(lengths, dtype=dtype)
        whole = differentiate(attention, tensors, bounds(lengths), exact_chunk=chunk, **mask)
        wholes.append((tensors, whole))
    for group in groups:
        for kind, (index, (lengths, chunk, dtype, mask)) in product(KINDS, enumerate(cases)):
            tensors, whole = wholes[index]
            rows, got = run_sharded(tensors, lengths, kind, group, chunk, exact_chunk=chunk, **mask)
            assert_same_bits(got, [x[rows] for x in whole], (group.size(), kind, dtype, mask))
    tensors = inputs(LENGTHS)
    rows, got = run_sharded(tensors, LENGTHS, "zigzag", dist.group.WORLD, 16)
    return torch.equal(got[2], differentiate(attention, tensors, bounds(LENGTHS))[2][rows])


def count_received_rows():
    group, counts = dist.group.WORLD, []
    rows, edges, positions = shard([64], "contiguous", 2, group.rank())
    own = [x[rows] for x in inputs([64])]
    packing = Packing(edges, positions=positions, group=group)
    attention(*own[:3], packing)
    for mask in ({"causal": False}, {}, {"window": 5}):
        with (
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
            mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
        ):
            differentiate(attention, own, packing, **mask)
        assert gather.call_count == 0
        forward, backward = (call.args for call in exchange.call_args_list)
        assert forward[0].shape[1:] == backward[0].shape[1:] == (2, 2 * 16)  # k and v only
        counts.append(forward[2][1 - group.rank()])
    return counts


def compare_trees_with_one_rank(groups):
    random = Random(0)
    # The first has one long node, which spans all ranks.
    forests = [[0] * 100 + [mark] * 9 for mark in (1, 2)], random_samples(random, 9, 40), [[5]]
    trees = Trees(*forests)
    for dtype, window in ((torch.float32, None), (torch.float32, 21), (torch.bfloat16, None)):
        tensors = inputs(trees.lengths, dtype=dtype)
        expected = trees.oracle(tensors, window=window)
        packing = Packing(bounds(trees.lengths), subtree_ends=trees.ends)
        whole = differentiate(attention, tensors, packing, window=window)
        for group, kind in product(groups, KINDS):
            rows, edges, positions = shard(trees.lengths, kind, group.size(), group.rank(), 7)
            packing = Packing(edges, positions=positions, group=group, subtree_ends=trees.ends)
            own, label = [x[rows] for x in tensors], (dtype, window, group.size(), kind)
            default = differentiate(attention, own, packing, window=window)
            assert_close(default, [x[rows] for x in expected], label)
            assert_same_bits(default[:2], [x[rows] for x in whole[:2]], label)
            exact = differentiate(attention, own, packing, window=window, exact_chunk=7)
            assert_same_bits(exact, [x[rows] for x in whole], label)


def on_four_ranks():
    groups = list(groups_of_every_size())
    compare_trees_with_one_rank(groups)
    return compare_with_the_oracle(groups), compare_bits_with_one_rank(groups)


def test_cp_1_to_4_match_float64_and_in_exact_mode_one_rank_s_bits():
    checked, same_without_exact_mode = zip(*run_ranks(on_four_ranks, 4, timeout=400), strict=True)
    assert checked == (24, 48, 72, 96)
    assert not all(same_without_exact_mode)


def count_rows_of_a_tree():
    ends, _ = merge([[0] * 4 + [1] * 28, [0] * 4 + [2] * 32])
    rows, edges, positions = shard([64], "contiguous", 2, dist.get_rank())
    packing = Packing(edges, positions=positions, group=dist.group.WORLD, subtree_ends=ends)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        attention(*[x[rows] for x in inputs([64])[:3]], packing)
    return exchange.call_args.args[2]


def count_comparisons(backend):
    """For each of two Packings on a new group, over two calls."""
    group, counts = dist.new_group(), []
    for _ in range(2):
        packing = Packing([0, 1], positions=[group.rank()], group=group)
        with (
            mock.patch.object(dist, "get_backend", return_value=backend),
            mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
        ):
            for _ in range(2):
                attention(*inputs([1])[:3], packing)
        counts.append(gather.call_count)
    return counts


def count_traffic():
    assert [count_comparisons("gloo"), count_comparisons("nccl")] == [[1, 1], [1, 0]]
    return count_received_rows(), count_rows_of_a_tree()


def test_only_visible_keys_and_values_travel():
    plain, tree = zip(*run_ranks(count_traffic, 2, timeout=60), strict=True)
    assert plain == ([32, 0, 0], [32, 32, 4])
    assert tree == ([32, 0], [4, 32])


def fail_on_one_rank():
    group, rank = dist.group.WORLD, dist.get_rank()
    q, k, v, _ = inputs([4])
    good = {"q": q, "k": k, "v": v, "cu_seqlens": [0, 4], "positions": torch.arange(4) + 4 * rank}
    for change, message in [
        ({"cu_seqlens": [0, 5, 4]}, "rank 1: cu_seqlens must rise"),
        ({"cu_seqlens": [0, 2, 4]}, r"list \[1, 2\] samples"),
        ({"positions": None}, "rank 1: .*needs `positions`"),
        ({"positions": [3, 4, 5, 6]}, "held twice"),
        ({"positions": [5, 6, 7, 8]}, "no rank holds position 4"),
        ({"q": q[:3]}, "rank 1: .*q has 3 tokens"),
        ({"backend": "best"}, "rank 1: unknown back end"),
        ({"window": 2}, "disagree on window"),
        ({"k": k.clone().requires_grad_()}, "disagree on whether gradients"),
    ]:
        with pytest.raises(ValueError, match=message):
            attention(**{**good, **(change if rank else {})}, group=group)
    split = {"positions": good["positions"], "group": group}
    for ends in (None, [8] * 6 + [7, 8]):
        with pytest.raises(ValueError, match="the same subtree_ends"):
            Packing([0, 4], **split, subtree_ends=ends if rank else [8] * 8)
    with pytest.raises(ValueError, match="whole batch's 8 tokens, but it has 4"):
        Packing([0, 4], **split, subtree_ends=[4] * 4)
    with pytest.raises(ValueError, match=r"multiple of 3, but rank 1 .* from position 4"):
        attention(**good, group=group, exact_chunk=3)
    return tuple(attention(**good, group=group).shape)


def fail_in_one_ranks_layer():
    group, rank = dist.group.WORLD, dist.get_rank()
    torch.manual_seed(0)
    layer, x, tables = PackedAttention(16, 2), torch.randn(8, 16), torch.randn(2, 8, 4)
    rows = torch.arange(4) + 4 * rank
    good = {"x": x[rows], "position_embeddings": tuple(tables[:, rows])}
    for prepared, (change, error, message) in product(
        (False, True),
        [
            ({"position_embeddings": tuple(tables)}, ValueError, "rotary cos and sin must be"),
            ({"position_embeddings": (None, None)}, TypeError, "a pair of tensors"),
            ({"x": x[rows, :15]}, ValueError, "x must be"),
            ({"x": x[rows].double()}, RuntimeError if rank else ValueError, "dtype"),
        ],
    ):
        split = {"cu_seqlens": [0, 4], "positions": rows, "group": group}
        if prepared:
            split = {"cu_seqlens": Packing(**split)}
        with pytest.raises(error, match=message if rank else f"rank 1: .*{message}"):
            layer(**{**good, **(change if rank else {})}, **split)
        torch.testing.assert_close(layer(**good, **split), layer(x, [0, 8], tuple(tables))[rows])


def test_a_fault_on_one_rank_raises_on_all_and_leaves_the_group_usable():
    def fail():
        fail_in_one_ranks_layer()
        return fail_on_one_rank()

    assert run_ranks(fail, 2, timeout=60) == [(4, 4, 16)] * 2
