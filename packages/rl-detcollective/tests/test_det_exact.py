import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from det_reference import assert_same, backends, device, leaves
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rl_detcollective import DeterministicCollective, ExactSum
from rl_detcollective._bins import formats
from rl_detcollective._bins import reference as plain_bins
from rl_testing import run_ranks

INF, NAN = math.inf, math.nan
LARGEST = torch.finfo(torch.float32).max
# Just under a bin's upper edge, so that 65,536 of them fill a count.
FULL_DIGIT = 65535.99


@pytest.fixture(params=["numba", "torch", pytest.param("cuda", marks=pytest.mark.cuda)])
def total_of(request):
    def total(terms, dtype=torch.float32):
        terms = torch.as_tensor(terms).to("cuda" if request.param == "cuda" else "cpu")
        result = ExactSum(terms.shape[1:], terms.device)
        if request.param == "torch":
            result._counts.kernels = plain_bins
        for part in terms.tensor_split(3):
            result.add_stacked(part)
        return result.value(out=terms.new_empty(terms.shape[1:], dtype=dtype)).cpu()

    return total


def any_floats(count, width):
    """Each column spans some 80 binary exponents, somewhere in float32's range."""
    generator = torch.Generator().manual_seed(1)
    exponents = torch.randint(-150, 40, (width,), generator=generator)
    exponents = exponents + torch.randint(0, 80, (count, width), generator=generator)
    return (leaves(count, (width,)).cpu().double() * 2.0 ** exponents.double()).float()


def wide_value(total):
    return total.value(out=torch.empty(total.shape, dtype=torch.float64, device=total.device))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ([1e8, 1, -1e8, 1], 2),
        ([1e18, 2**-30, -1e18], 2**-30),
        ([1e-45] * 3, 4e-45),
        ([LARGEST, LARGEST, -LARGEST], LARGEST),
        ([LARGEST, LARGEST], INF),
        ([-LARGEST, -LARGEST], -INF),
        ([1, INF, -LARGEST, INF], INF),
        ([-INF, 1], -INF),
        ([INF, 1, -INF], NAN),
        ([1, -NAN, INF], NAN),
        ([-0.0, -0.0], 0),
        ([-1.5, 1.5], 0),
        ([], 0),
    ],
)
def test_known_sums_in_either_direction(total_of, terms, expected):
    for order in (terms, terms[::-1]):
        assert_same(total_of(torch.tensor(order).float()), torch.tensor(expected).float())


def test_other_dtypes_are_taken_without_rounding(total_of):
    assert total_of(torch.tensor([1 + 2.0**-40, -1], dtype=torch.float64)) == 2.0**-40
    assert total_of(torch.tensor([2**40 + 1, -(2**40)])) == 1
    assert total_of(torch.ones(1000, dtype=torch.bfloat16)) == 1000
    assert total_of(torch.tensor([1e300, 1], dtype=torch.float64)) == INF
    assert_same(total_of(torch.tensor([-1e-50], dtype=torch.float64)), torch.tensor(0.0))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1), st.data())
def test_any_order_gives_the_same_bits_within_the_stated_bound(terms, data):
    terms += [-term for term in data.draw(st.lists(st.sampled_from(terms), max_size=3))]
    shuffled = data.draw(st.permutations([*terms, 0.0, -0.0]))
    found = wide_value(ExactSum(()).add_stacked(torch.tensor(terms)))
    assert_same(wide_value(ExactSum(()).add_stacked(torch.tensor(shuffled))), found)
    exact = sum(map(Fraction, terms))
    bound = len(terms) * 2**-47 * max(map(abs, terms)) + 2**-52 * abs(exact)
    assert abs(Fraction(found.item()) - exact) <= bound


def test_bits_depend_on_neither_kernel_nor_order_nor_neighbours(total_of):
    terms = any_floats(12, 1500)
    terms[3, ::97] = INF
    one_by_one = ExactSum(1500)
    for term in terms:
        one_by_one.add(term)
    expected = wide_value(one_by_one)
    assert_same(total_of(terms.flip(0), torch.float64), expected)
    assert_same(total_of(terms[:, 5::7], torch.float64), expected[5::7])
    assert_same(total_of(terms), expected.float())


def test_ordinary_sums_are_correctly_rounded(total_of):
    terms = leaves(300, (200,))
    assert_same(total_of(terms), torch.tensor([math.fsum(column) for column in terms.T.tolist()]))


def test_counts_carry_and_never_wrap(total_of):
    terms = torch.tensor([FULL_DIGIT, -FULL_DIGIT, 0.1, 1]).repeat(200_000, 1)
    terms[-1, 3] = 1e12
    expected = torch.tensor([math.fsum(column) for column in terms.T.tolist()])
    assert_same(total_of(terms), expected)
    assert_same(total_of(terms, torch.float64), total_of(terms.flip(0), torch.float64))


def test_many_small_terms_need_no_more_memory():
    total = ExactSum(()).add_stacked(torch.ones(200_000))
    assert total.value() == 200_000
    assert total._counts.carries is None


def test_parts_from_several_threads():
    terms = any_floats(6, 40 * 33).view(6, 40, 33)
    total = ExactSum((40, 33))

    def add_rows(first):
        rows = torch.arange(first, first + 10).flip(0)
        for term in terms[:3]:
            total.add(term[first : first + 10], start=first)
        total.add(terms[3, rows], rows=rows).add_stacked(terms[4:, rows], rows=rows.int())
        total.add(terms[0, :0], rows=rows[:0])
        total.add_stacked(torch.full((70_000, 1, 33), FULL_DIGIT), start=first)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_rows, range(0, 40, 10)))
    expected = ExactSum((40, 33)).add_stacked(terms)
    expected.add_stacked(torch.full((70_000, 4, 33), FULL_DIGIT), rows=torch.arange(0, 40, 10))
    assert_same(wide_value(total), wide_value(expected))


def test_reuse_and_strided_output():
    total = ExactSum((2, 3)).add(torch.tensor([[NAN, 1e30, 1], [INF, 1e-30, 0]]))
    assert_same(total.zero_().value(), torch.zeros(2, 3))
    total.add(torch.full((1, 3), 1e-40, requires_grad=True), start=1)
    out = torch.ones(3, 2).T
    assert total.value(out=out) is out
    assert_same(out, torch.tensor([[0.0] * 3, [1e-40] * 3]))
    assert ExactSum((0, 3)).add(torch.ones(0, 3)).all_reduce().value().shape == (0, 3)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.ones(3), {}, "does not fit"),
        (torch.ones(2, 3), {}, "does not fit"),
        (torch.ones(2, 2), {"start": 0}, "does not fit the rows"),
        (torch.ones(2, 3), {"start": 3}, "do not fit in 4 rows"),
        (torch.ones(2, 3), {"start": -1}, "do not fit in 4 rows"),
        (torch.ones(2, 3), {"rows": torch.tensor([1, 1])}, "distinct"),
        (torch.ones(2, 3), {"rows": torch.tensor([0, 4])}, "within 4 rows"),
        (torch.ones(2, 3), {"rows": torch.tensor([-1, 0])}, "within 4 rows"),
        (torch.ones(2, 3), {"rows": torch.tensor([0])}, "for a term of 2 rows"),
        (torch.ones(2, 3), {"rows": torch.tensor([True, False])}, "int64"),
        (torch.ones(1, 3), {"rows": torch.tensor([0]), "start": 0}, "not both"),
        (torch.ones(4, 3, device="meta"), {}, "is on meta"),
        (torch.ones(4, 3).cfloat(), {}, "real"),
        (1.0, {}, "expected a tensor"),
    ],
)
def test_a_bad_term_is_refused_and_changes_nothing(x, options, message):
    total = ExactSum((4, 3)).add(torch.ones(4, 3))
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        total.add(x, **options)
    assert_same(total.value(), torch.ones(4, 3))


def spread_over_ranks():
    rank = dist.get_rank()
    terms = any_floats(7, 12 * 23_000).view(7, 12, -1).to(device())
    terms[0, 0, :2], terms[1, 0, 1:3] = INF, -INF
    expected = wide_value(ExactSum(terms.shape[1:], device()).add_stacked(terms))

    def share(ranks):
        # The first rank adds nothing, and holds stale counts from an earlier use.
        total = ExactSum(terms.shape[1:], device()).add(terms[2]).zero_()
        return total.add_stacked(terms[rank - 1 :: ranks - 1]) if rank else total

    three = dist.new_group([0, 1, 2])
    if rank < 3:
        assert_same(wide_value(share(3).all_reduce(three)), expected)
    rows, _ = dist.new_subgroups(2)
    columns, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    assert_same(wide_value(share(4).all_reduce(rows).all_reduce(columns)), expected)
    total = share(4)
    before = wide_value(total)
    assert_same(wide_value(total.reduce_scatter()), expected.chunk(4)[rank])
    assert_same(wide_value(total), before)
    part = total.reduce_scatter(rows).all_reduce(columns)
    assert_same(wide_value(part), expected.chunk(2)[rank % 2])
    with pytest.raises(ValueError, match="does not split"):
        ExactSum(5, device()).reduce_scatter()

    # Counts that fit on each rank, but not in their total.
    full = torch.full((40_000 if rank else 1, 4), FULL_DIGIT, device=device())
    total = ExactSum(4, device()).add_stacked(full)
    expected = full[0].double() * 120_001
    assert_same(wide_value(total.reduce_scatter()), expected[:1])
    assert_same(wide_value(total.all_reduce()), expected)
    for _ in range(15):
        assert_same(wide_value(total.all_reduce()), expected := expected * 4)
    with pytest.raises(OverflowError, match="its limit"):
        total.all_reduce()
    assert_same(wide_value(total), expected)


@backends(4)
def test_any_assignment_to_ranks_matches_one_process(backend):
    run_ranks(spread_over_ranks, 4, backend=backend)


class LargestTemporary(TorchDispatchMode):
    """The most bytes in the result of one operation, views and in-place results aside."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and func._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_the_kernels_of_a_gpu_make_no_count_as_long_as_the_sum(monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", 64)
    terms = leaves(3, (5000,)).double()
    terms[1, ::3] *= 2.0**48
    total, out = ExactSum(5000), torch.empty(5000, dtype=torch.float64)
    total._counts.kernels = plain_bins
    total.add(terms[0])._counts.carry()
    total.add_stacked(terms[1:])  # moves a third of the windows, and leaves their carries behind
    with DeterministicCollective(max_size_bytes=4096) as alone, LargestTemporary() as mode:
        total.all_reduce(alone).value(out=out)
    assert mode.largest <= 5000  # a window has a byte an element
    assert_same(out, ExactSum(5000).add_stacked(terms).value(out=torch.empty_like(out)))
    assert ((out - terms.sum(0)).abs() <= 3 * 2.0**-47 * terms.abs().amax(0)).all()
