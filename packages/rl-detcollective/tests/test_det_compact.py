"""The compact `ExactSum`, products as its terms, and reducing it in place."""

import itertools
import random
from fractions import Fraction
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from det_reference import assert_same, backends, device, leaves, strided

from rl_detcollective import ExactSum, matmul
from rl_detcollective._bins import reference as plain_bins
from rl_detcollective._exact_sum import counts
from rl_testing import run_ranks

# Just under a bin's upper edge, so that 4,096 of them fill a count.
FULL_DIGIT = 255.99


def compact(terms):
    return ExactSum(terms.shape[1:], terms.device, compact=True).add_stacked(terms)


def all_over_the_range(count, width):
    generator = torch.manual_seed(2)
    exponents = torch.randint(-140, 80, (width,), generator=generator)
    exponents = exponents + torch.randint(0, 40, (count, width), generator=generator)
    return (leaves(count, (width,)).cpu().double() * 2.0 ** exponents.double()).float()


def test_any_order_and_kernel_give_the_same_bits_within_the_stated_bound():
    terms = all_over_the_range(9, 1003)
    terms[:2, 0] = torch.finfo(torch.float32).max * torch.tensor([1, -1])
    found = compact(terms).value(out=torch.empty(1003, dtype=torch.float64))
    for column, value in zip(terms.T.tolist(), found.tolist(), strict=True):
        bound = 9 * max(2**-20 * max(map(abs, column)), 2**-132)
        assert abs(Fraction(value) - sum(map(Fraction, column))) <= bound

    terms[3, 1:4], terms[5, 3:6], terms[7, 5:8] = torch.inf, -torch.inf, torch.nan
    expected = compact(terms).value()
    assert_same(
        expected[1:7], torch.tensor([1, 1, torch.nan, -1, torch.nan, torch.nan]).mul(torch.inf)
    )
    in_torch = ExactSum(1003, compact=True)
    in_torch._counts.kernels = plain_bins
    assert_same(in_torch.add_stacked(terms[4:]).add_stacked(terms[:4]).value(), expected)
    assert_same(compact(terms.flip(0)[:, 5::7]).value(), expected[5::7])


def test_counts_carry_and_then_refuse():
    terms = torch.tensor([FULL_DIGIT, -FULL_DIGIT, 0.125]).repeat(20_000, 1)
    total = compact(terms)
    assert_same(total.value(), (terms[0].double() * 20_000).float())
    total._counts.carries.high.fill_(1 << 30)
    with pytest.raises(OverflowError, match=r"2\*\*27 terms"):
        total.add_stacked(terms)


@pytest.mark.parametrize("is_compact", [True, False])
def test_products_are_the_terms_that_matmul_gives(is_compact):
    draw = random.Random(0)
    for rows, inner, columns in ((1, 5, 1), (50, 90, 23), (13, 4300, 17), (130, 1500, 600)):
        dtype = draw.choice([torch.float32, torch.bfloat16])
        a, b = leaves(rows, (inner,), dtype), leaves(inner, (columns,), dtype, seed=1)
        cuts = 2300 if inner == 4300 and is_compact else 3
        bounds = sorted([*draw.sample(range(inner + 1), cuts), inner // 2, inner // 2])
        expected = ExactSum((rows, columns), compact=is_compact)
        for first, end in itertools.pairwise(bounds):
            expected.add(matmul(a[:, first:end], b[first:end]))
        total = ExactSum((rows, columns), compact=is_compact).add_products(a, b, [])
        for left in (a.T.contiguous().T, strided(a, draw)):
            total.zero_().add_products(left, strided(b, draw), bounds)
            assert_same(total.value(), expected.value(), inner)


def test_a_buffer_holds_counts_and_then_the_value():
    terms, buffer = leaves(5, (30, 41)), torch.full((30, 41), torch.nan)
    total = ExactSum((30, 41), compact=True, buffer=buffer)
    for some in (terms, terms[:2]):
        assert_same(total.add_stacked(some).value(), compact(some).value())
        assert total.value(out=buffer) is buffer
        assert_same(buffer, compact(some).value())


def test_bad_arguments_are_named():
    total, a = ExactSum((2, 2), compact=True), torch.ones(2, 5)
    for message, call in {
        "needs compact": lambda: ExactSum((2, 5), buffer=a),
        "contiguous float32": lambda: ExactSum((5, 2), compact=True, buffer=a.T),
        "does not fit": lambda: total.add_products(a.T, a, [0, 2]),
        "never fall": lambda: total.add_products(a, a.T, [0, 3, 2]),
        "K = 5": lambda: total.add_products(a, a.T, [0, 6]),
        "do not share 4": lambda: total.reduce_scatter_([3]),
        "most_terms=1": lambda: total.add_products(a, a.T, [0, 1, 5]).all_reduce(most_terms=1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def reduce_in_shares():
    rank, sizes = dist.get_rank(), [100, 0, 500]
    own = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
    terms = all_over_the_range(8, 600).to(device())
    full = torch.full((3000, 600), FULL_DIGIT, device=device())  # fits on each rank, not on all

    def own_part(terms):
        whole = compact(terms).value()
        return torch.zeros_like(whole).slice_scatter(whole[own], 0, own.start, own.stop)

    # One promise serves any number of repeated calls.
    total = ExactSum(600, device(), compact=True)
    for term in terms:
        total.add(term).reduce_scatter_(sizes, most_terms=8, repeated=True)
    assert_same(total.value(), own_part(terms.repeat(3, 1)))

    total = compact(terms[:5][rank::3]).reduce_scatter_(sizes, most_terms=2)
    assert_same(total.value(), own_part(terms[:5]))
    total.add(terms[5 + rank]).reduce_scatter_(sizes)
    assert_same(total.value(), own_part(terms))
    total.add_stacked(full).reduce_scatter_(sizes, most_terms=3008)
    everything = torch.cat([terms, full, full, full])
    assert_same(total.value(), own_part(everything))
    assert_same(total.reduce_scatter().value(), compact(everything).value().chunk(3)[rank])
    assert_same(total.all_reduce().value(), compact(everything).value())
    with pytest.raises(ValueError, match="in shares of"):
        total.reduce_scatter_([rank, 600 - rank, 0])


def reduce_both_ways():
    reduce_in_shares()
    # The back end's own collectives, as on CUDA.
    with mock.patch.object(counts, "native_group", lambda collective: collective._group):
        reduce_in_shares()


@backends(3)
def test_shares_of_any_size_can_be_added_to_and_reduced_again(backend):
    run_ranks(reduce_both_ways, 3, backend=backend)
