"""Grouped products have the bits of one `matmul` for each group, and float64's values."""

import itertools
import random

import pytest
import torch
from det_reference import assert_same, strided

from rl_detcollective import ExactSum, add_grouped_products, grouped_matmul, matmul


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def cases(seed, chunks=1):
    """GroupedJob of no, few and many tokens, in both dtypes and on one to three threads."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(30):
        torch.set_num_threads(draw.randint(1, 3))
        groups = draw.randint(1, 6)
        sizes = [draw.choice([0, 0, 1, 3, 8, 9, 70, 300, 1100]) for _ in range(groups * chunks)]
        widths = [draw.choice([1, 5, 32, 70, 128, 384]) for _ in range(2)]
        dtype = draw.choice([torch.float32, torch.bfloat16])
        yield draw, groups, [0, *itertools.accumulate(sizes)], *widths, dtype


def test_each_group_s_rows_are_those_of_matmul():
    for draw, groups, bounds, inner, columns, dtype in cases(0):
        a = strided(torch.randn(bounds[-1], inner).to(dtype), draw)
        b = torch.randn(groups, columns, inner).to(dtype).mT
        b = b if draw.random() < 0.6 else b.contiguous()
        found = grouped_matmul(a, b, torch.tensor(bounds))
        for weight, (i, j) in zip(b, itertools.pairwise(bounds), strict=True):
            assert_same(found[i:j], matmul(a[i:j], weight), (bounds, inner, columns))
            expected = a[i:j].double() @ weight.double()
            torch.testing.assert_close(found[i:j].double(), expected, rtol=0, atol=2e-4)


def test_products_are_added_to_their_own_group():
    for draw, groups, bounds, rows, columns, dtype in cases(1):
        a, b = (strided(torch.randn(bounds[-1], n).to(dtype), draw) for n in (rows, columns))
        before = torch.randn(groups, rows, columns)
        add_grouped_products(found := before.clone(), a.T, b, torch.tensor(bounds))
        terms = [matmul(a[i:j].T, b[i:j]) for i, j in itertools.pairwise(bounds)]
        assert_same(found, before + torch.stack(terms), (bounds, rows, columns))


def test_an_exact_sum_takes_one_term_for_each_chunk_of_each_group():
    for draw, groups, bounds, rows, columns, dtype in cases(2, chunks=3):
        a, b = (strided(torch.randn(bounds[-1], n).to(dtype), draw) for n in (rows, columns))
        total = ExactSum((groups, rows, columns), compact=True)
        found = total.add_grouped_products(a.T, b, torch.tensor(bounds)).value()
        for group in range(groups):
            alone = ExactSum((rows, columns), compact=True)
            alone.add_products(a.T, b, bounds[3 * group : 3 * group + 4])
            assert_same(found[group], alone.value(), (bounds, rows, columns))


def test_wrong_arguments_are_named():
    a, b, bounds = torch.ones(4, 3), torch.ones(2, 3, 5), torch.tensor([0, 1, 4])
    compact = ExactSum((2, 3, 3), compact=True)
    for cause, call in {
        "never fall": lambda: grouped_matmul(a, b, torch.tensor([0, 5, 4])),
        "from 0 to 4": lambda: grouped_matmul(a, b, torch.tensor([0, 1, 3])),
        "need 3 bounds": lambda: grouped_matmul(a, b, torch.tensor([0, 4])),
        "groups, K, N": lambda: grouped_matmul(a, b[0], bounds),
        "int64": lambda: grouped_matmul(a, b, [0, 1, 4]),
        "do not fit": lambda: add_grouped_products(b, a.T, a, bounds),
        "equally many": lambda: compact.add_grouped_products(a.T, a, torch.tensor([0, 4])),
        "compact=True": lambda: ExactSum((2, 3, 3)).add_grouped_products(a.T, a, bounds),
    }.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


@pytest.mark.parametrize("sizes", [(0, 1, 8, 33, 301), (4301, 2), (77,)])
def test_pairs_stay_within_their_groups(sizes):
    draw, generator = random.Random(0), torch.manual_seed(0)
    bounds = torch.tensor([0, *sizes]).cumsum(0)
    # Sums of small integers are exact in any order.
    x, grad, weights = (
        torch.randint(-3, 4, shape, generator=generator).bfloat16()
        for shape in ((sum(sizes), 64), (sum(sizes), 130), (len(sizes), 130, 64))
    )
    xs, grads = x.double().split(sizes), grad.double().split(sizes)
    found = grouped_matmul(x, weights.mT, bounds, dtype=torch.bfloat16, paired=True)
    expected = torch.cat([some @ w.double().T for some, w in zip(xs, weights, strict=True)])
    assert torch.equal(found, expected.bfloat16())
    expected = torch.stack([g.T @ some for g, some in zip(grads, xs, strict=True)])
    for _ in range(4):
        total = torch.ones(weights.shape)
        add_grouped_products(total, strided(grad.T, draw), strided(x, draw), bounds, paired=True)
        assert torch.equal(total.double(), expected + 1)
