import math
import statistics
from fractions import Fraction

import cp_reference as ref
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rl_cp import Metrics, _exact

KINDS = ("sum", "mean", "std", "min", "max")


def report(pieces, mask=None, **options):
    metrics = Metrics()
    for piece in pieces:
        for kind in KINDS:
            getattr(metrics, kind)(kind, piece, mask=mask)
    return metrics.reduce(None, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@ref.seeded(max_examples=40)
@given(data=st.data())
def test_results_are_the_true_values_rounded_once(dtype, data):
    sizes = st.floats(2.0**-100, 2.0**100, width=8 * dtype.itemsize)
    values = data.draw(st.lists(sizes | sizes.map(lambda x: -x), min_size=2, max_size=20))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(values)), max_size=2)))
    exact = list(map(Fraction, values))
    assert report(torch.tensor(values, dtype=dtype).tensor_split(cuts)) == {
        "sum": math.fsum(values),
        "mean": float(statistics.mean(exact)),
        "std": math.sqrt(statistics.variance(exact)),
        "min": min(values),
        "max": max(values),
    }


def test_a_deviation_survives_a_large_mean():
    assert report([1e15 + 1, [1e15 + 2], torch.tensor([10**15 + 3])])["std"] == 1
    metrics = Metrics()
    metrics.std("x", [1, 3], unbiased=False)
    metrics.std("one", 7)
    assert metrics.reduce(None) == {"one": 0, "x": 1}


def test_masked_entries_are_not_read_or_counted():
    values = torch.tensor([2, math.nan, 4], requires_grad=True)
    expected = {"sum": 6, "mean": 3, "std": math.sqrt(2), "min": 2, "max": 4}
    assert report([values], torch.tensor([1, 0, 1])) == expected
    nothing = {"sum": 0, "mean": -1, "std": -1, "min": -1, "max": -1}
    assert report([values], torch.zeros(3), empty=-1) == nothing
    assert report([[]]) == dict.fromkeys(KINDS, 0)


def test_infinity_and_nan_are_reported():
    for pieces in ([1.0, math.nan], [math.nan, 1.0]):
        assert all(map(math.isnan, report(pieces).values()))
    infinite = report([1.0, math.inf])
    assert (infinite["sum"], infinite["mean"], infinite["max"]) == (math.inf,) * 3
    assert math.isnan(infinite["std"])
    assert math.isnan(report([-math.inf, math.inf])["sum"])
    huge = report([1e308, 1e308])
    assert (huge["sum"], huge["mean"]) == (math.inf, 1e308)


def test_means_weigh_by_count_not_by_call():
    metrics = Metrics()
    metrics.mean("loss", 6.0)
    metrics.mean("loss", 3.0, count=3)
    metrics.mean("loss", torch.tensor(1.0), count=torch.tensor(1))
    assert metrics.reduce(None) == metrics.reduce(None) == {"loss": 2}


def test_bad_input_names_the_metric_and_loses_nothing():
    metrics = Metrics()
    metrics.sum("x", 1)
    for call, message in (
        (lambda: metrics.mean("x", 2), "'x' is recorded as both mean and sum"),
        (lambda: metrics.sum("x", [1, 2], mask=torch.ones(3)), "'x': values has shape"),
        (lambda: metrics.sum("x", "one"), "'x' must be numbers"),
        (lambda: metrics.mean("y", 1, count=torch.ones(2)), "'y': count has shape"),
        (lambda: metrics.sum(3, 1), "name is a string"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert metrics.reduce(None) == {"x": 1}


@ref.seeded(max_examples=60)
@given(st.lists(st.floats() | st.floats(-4, 4), max_size=12), st.sampled_from([1, 3000]))
def test_a_cpu_fills_the_very_cells_that_a_gpu_would(values, repeats):
    terms = torch.tensor(values, dtype=torch.float64).repeat(repeats)
    scattered = _exact.accumulate(terms, torch.zeros_like(terms, dtype=torch.int64), 1)
    assert torch.equal(_exact.accumulate_each([terms]), scattered)
