"""The invariance check. Distances in ulps are checked against `nextafter`."""

import dataclasses
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

from rl_testing import Layout, RankError, assert_invariant, layout_grid
from rl_testing._comparing import Tolerance, describe_difference

EXACT = Tolerance(True, None, None)
DEFAULT = Tolerance(False, None, None)


def sharded_sum(rank, values):
    total = torch.zeros(2, 3)
    for value in values.chunk(rank.layout.cp)[rank.cp_rank]:
        total[1, 2] += value
    dist.all_reduce(total, group=rank.cp_group)
    return {"grads": [total]}


# In order, float32 loses both halves of an ulp. Two ranks add them up first, and keep them.
ROUNDS_DIFFERENTLY = torch.tensor([1.0, 0.0, 2**-24, 2**-24])


def test_rounding_passes_by_default_and_fails_to_the_bit():
    layouts = layout_grid(cp=[1, 2])
    assert_invariant(sharded_sum, layouts, args=(ROUNDS_DIFFERENTLY,))
    assert_invariant(sharded_sum, layouts, args=(torch.arange(4.0),), exact=True)
    with pytest.raises(AssertionError) as caught:
        assert_invariant(sharded_sum, layouts, args=(ROUNDS_DIFFERENTLY,), exact=True)
    assert str(caught.value).splitlines() == [
        "layout dp1-tp1-cp2-pp1 disagrees with the reference, layout dp1-tp1-cp1-pp1",
        "  result['grads'][0] on rank 0, against the reference's rank 0: first at index [1, 2], "
        "1.0000001192092896 against 1.0, 1 ulp apart; 1 of 6 float32 elements differ in their bits",
    ]


def test_stages_may_each_return_their_own_part():
    @dataclasses.dataclass
    class Part:
        layers: dict
        loss: float | None

    def stage(rank):
        layers = {i: torch.tensor(i) for i in range(rank.pp_rank, 4, rank.layout.pp)}
        return Part(layers, 1.5 if rank.pp_rank == rank.layout.pp - 1 else None)

    assert_invariant(stage, [1, Layout(pp=2)], exact=True)


@pytest.mark.parametrize(
    ("fn", "layouts", "text"),
    [
        (lambda rank: float(rank.dp_rank), [1, 2], "result on rank 1"),
        (lambda rank: float(rank.dp_rank), [2, 1], "layout dp2-tp1-cp1-pp1 disagrees"),
        (lambda rank: [0] * rank.layout.dp, [1, 2], r"result\[1\] on rank 0 is not in the ref"),
        (lambda rank: [0] * rank.layout.dp, [2, 1], r"result\[1\] is missing"),
        (lambda rank: None, [1, 2], "returned anything to compare"),
    ],
)
def test_disagreements(fn, layouts, text):
    with pytest.raises(AssertionError, match=text):
        assert_invariant(fn, layouts)


def test_a_crash_names_its_layout():
    with pytest.raises(RankError, match="at layout dp2-tp1-cp1-pp1: rank 1 raised ZeroDivision"):
        assert_invariant(lambda rank: 1 / (1 - rank.dp_rank), [1, 2])


@pytest.mark.parametrize(
    ("layouts", "options", "text"),
    [
        ([1], {}, "at least two layouts"),
        ([1, 2], {"exact": True, "atol": 0.1}, "takes no atol"),
        ([1, 2], {"rtol": -1}, "rtol must be"),
    ],
)
def test_bad_input_is_named(layouts, options, text):
    with pytest.raises(ValueError, match=text):
        assert_invariant(print, layouts, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_ulps_count_representable_values(dtype):
    up, zero = torch.tensor(math.inf, dtype=dtype), torch.zeros((), dtype=dtype)
    below_zero = torch.nextafter(torch.nextafter(zero, -up), -up)
    for start in (below_zero, zero - 1, zero + 2 - torch.finfo(dtype).eps):
        moved = start
        for _ in range(5):
            moved = torch.nextafter(moved, up)
        assert "5 ulps apart" in describe_difference(moved, start, EXACT)


@pytest.mark.parametrize(
    ("value", "reference", "tolerance", "text"),
    [
        (-0.0, 0.0, EXACT, "-0.0 against 0.0, 0 ulps apart"),
        (-0.0, 0.0, DEFAULT, None),
        (math.nan, math.nan, EXACT, None),
        (math.nan, math.nan, DEFAULT, "NaN has no distance"),
        (math.inf, math.inf, DEFAULT, None),
        (1.0, math.inf, Tolerance(False, 1.0, None), "1.0 against inf"),
        (1.1, 1.0, Tolerance(False, None, 0.2), None),
        (1.1, 1.0, Tolerance(False, 0.05, None), "beyond rtol=0.05, atol=0"),
        (torch.tensor(2**60 + 1), torch.tensor(2**60), DEFAULT, "1 ulp apart"),
        (torch.tensor([True]), torch.tensor([False]), DEFAULT, "True against False"),
        (torch.ones(2), torch.ones(1), DEFAULT, "shape [2] against [1]"),
        (torch.ones(1), torch.ones(1).double(), DEFAULT, "dtype torch.float32 against"),
        (torch.ones(0), torch.ones(0), EXACT, None),
        (torch.eye(2).to_sparse(), torch.eye(2), EXACT, None),
        (torch.tensor([[0.0, 1], [1, 0]]).t(), torch.zeros(2, 2), EXACT, "index [0, 1]"),
        (torch.tensor([1 + 2j]), torch.tensor([1 + 2j]).conj(), DEFAULT, "index [0, 1]"),
        (np.arange(3.0)[::-1], np.array([2.0, 1, 5]), DEFAULT, "index [2]"),
        ("a", "b", DEFAULT, "'a' against 'b'"),
        (torch.ones(2), "b", DEFAULT, "against 'b'"),
    ],
)
def test_edge_values(value, reference, tolerance, text):
    difference = describe_difference(value, reference, tolerance)
    assert difference is None if text is None else text in difference
