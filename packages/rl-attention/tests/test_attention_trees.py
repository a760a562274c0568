"""Prefix trees on one rank, against the plain samples that they stand for."""

from random import Random

import pytest
import torch
from attention_reference import (
    Trees,
    assert_close,
    assert_same_bits,
    bounds,
    differentiate,
    inputs,
    random_samples,
    subtree_ends_of,
)

from rl_attention import Backend, Packing, attention

TRUNK = list(range(70))
SHAPES = {
    "a branch at the first token": [[0] + [mark] * 70 for mark in (1, 2, 3)],
    "no shared token": [[mark] * 20 for mark in (1, 2)],
    "a branch at the last token": [[*TRUNK, mark] for mark in (1, 2, 3)],
    "equal samples": [TRUNK, TRUNK],
    "one is another's prefix": [TRUNK[:33], TRUNK, [*TRUNK[:33], 99]],
    "200 turns, side branches first": [[1] * turn + [0] for turn in range(1, 201)],
    "200 turns, side branches last": [[1] * turn + [2] for turn in range(1, 201)],
    "branches at page edges": [[1] * depth + [0] * 3 for depth in (63, 64, 65, 128)],
}


def check(trees, heads=(4, 2, 16), dtype=torch.float32, **options):
    tensors = inputs(trees.lengths, *heads, dtype=dtype)
    packing = Packing(bounds(trees.lengths), subtree_ends=trees.ends)
    got = differentiate(attention, tensors, packing, **options)
    assert_close(got, trees.oracle(tensors, **options))
    expanded = [x[trees.rows] for x in tensors[:3]]
    plain = attention(*expanded, bounds(trees.sample_lengths), **options)
    assert_same_bits([got[0][trees.rows]], [plain])


@pytest.mark.parametrize("window", [None, 10])
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_have_the_values_and_forward_bits_of_plain_samples(shape, window):
    check(Trees(SHAPES[shape]), (2, 1, 8), window=window)


@pytest.mark.parametrize("seed", range(24))
def test_random_forests(seed):
    random = Random(seed)
    forests = [
        random_samples(random, random.randint(1, 8), 90) for _ in range(random.randint(1, 3))
    ]
    heads = random.choice([(1, 1, 5), (9, 3, 64), (7, 1, 24)])
    dtype = random.choice([torch.float32, torch.bfloat16, torch.float64])
    check(Trees(*forests), heads, dtype, window=random.choice([None, None, 1, 17, 64]))


def test_a_tree_ignores_the_other_trees_of_its_forest():
    tree = SHAPES["a branch at the first token"]
    alone, among = Trees(tree), Trees([[-1] * 5, *tree, [9] * 3])
    tensors = inputs(alone.lengths)
    padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, 5, 3), value=torch.nan) for x in tensors]
    expected, got = (
        differentiate(attention, x, Packing(bounds(trees.lengths), subtree_ends=trees.ends))
        for x, trees in ((tensors, alone), (padded, among))
    )
    assert_same_bits([x[5:-3] for x in got], expected)


def test_the_work_is_that_of_the_tree_not_of_its_samples_or_its_square():
    # 2,000 leaves of 2 tokens under a trunk of 256: 4,256 tokens, and 516,000 as samples.
    parents = [*range(-1, 255), *(p for leaf in range(2000) for p in (255, 256 + 2 * leaf))]
    packing = Packing([0, len(parents)], subtree_ends=subtree_ends_of(parents))
    blocks = packing._placement.route(2**30, 0, torch.device("cpu")).pairing.blocks(64)
    _, count, depth, *_ = blocks.queries.T
    assert count.sum() == len(parents)
    assert (count * (depth + count)).sum() < 1.01 * (256 * 257 / 2 + 2000 * (257 + 258))
    assert blocks.table.numel() + blocks.key_rows.numel() < 40 * len(parents)


@pytest.mark.parametrize(
    ("ends", "error", "message"),
    [
        ([2, 2, 4, 4], ValueError, "whole batch's 6 tokens, but it has 4"),
        ([2, 2, 6, 6, 6, 6], ValueError, "token 0 of sample 1 the end 6, which must .* within"),
        ([2, 1, 4, 4, 4, 4], ValueError, "token 1 of sample 0 the end 1, which must lie after it"),
        (
            [2, 2, 2, 4, 4, 4],
            ValueError,
            "token 1 of sample 1 the end 4, which lies past its parent",
        ),
        (
            [2, 2, 3, 2, 4, 4],
            ValueError,
            "token 2 of sample 1 the end 4, which lies past its parent",
        ),
        ([2.0] * 6, TypeError, "subtree_ends must hold integers"),
    ],
)
def test_ends_that_are_no_forest_are_refused(ends, error, message):
    with pytest.raises(error, match=message):
        Packing([0, 2, 6], subtree_ends=ends)


def test_what_would_ignore_the_trees_is_refused():
    class Mine(Backend):
        name = "mine"

        def __call__(self, q, k, v, plan, scale):
            return q

    qkv, packing = inputs([3])[:3], Packing([0, 3], subtree_ends=[3, 2, 3])
    with pytest.raises(ValueError, match="trees is causal"):
        attention(*qkv, packing, causal=False)
    with pytest.raises(ValueError, match=r"'mine' cannot run this call: .*trees"):
        attention(*qkv, packing, backend=Mine())
