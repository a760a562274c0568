import pytest
import torch
from det_reference import FLOATS, HALVES, INTEGERS, assert_same, bits, leaves, tree
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_detcollective import DeterministicCollective, tree_sum
from rl_detcollective._collectives.flat import FlatView


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_count_matches_the_definition(dtype):
    for count in range(1, 20):
        values = leaves(count, (257,), dtype)
        before = values.clone()
        assert_same(tree_sum(values), tree(values), count)
        assert_same(values, before)


def test_the_inputs_tell_the_tree_from_a_running_sum():
    for dtype in FLOATS:
        values = leaves(4, (257,), dtype)
        assert bits(sum(values)) != bits(tree(values))


@pytest.mark.parametrize("dtype", HALVES)
def test_float32_accumulation_rounds_once(dtype):
    for count in range(1, 10):
        values = leaves(count, (257,), dtype)
        assert_same(tree_sum(values, accumulate_float32=True), tree(values.float()).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_nan_has_the_same_bits(dtype):
    for size in (1, 67):
        infinite = torch.full((size,), torch.inf, dtype=dtype)
        nan = torch.full_like(infinite, torch.nan)
        assert_same(tree_sum([infinite, -infinite]), nan)
        assert_same(tree_sum([-nan, nan, infinite]), nan)


def test_large_leaves_which_take_a_compiled_kernel_match_the_definition():
    for count in (*range(1, 10), 23):
        values = leaves(count, (3, 11_001))
        values[:, 0, 0] = -0.0
        values[-1, 2, [5, -1]] = -torch.nan
        expected = tree(values).clone()
        expected[2, [5, -1]] = torch.nan
        assert_same(tree_sum(values), expected, count)
        assert_same(tree_sum(values.mT), expected.T, count)


def test_one_leaf_is_copied_and_gradients_flow():
    x = torch.ones(3, requires_grad=True)
    assert tree_sum([x]).data_ptr() != x.data_ptr()
    tree_sum([x, 2 * x, x]).sum().backward()
    assert x.grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "at least one"),
        ([torch.ones(2), torch.ones(1)], "cannot add"),
        ([torch.ones(2), torch.ones(2).half()], "cannot add"),
        ([torch.ones(2).bool()], "cannot sum"),
        ([1.0], "expected tensors"),
    ],
)
def test_bad_leaves_are_refused(tensors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tree_sum(tensors)


def test_without_a_process_group_there_is_one_rank():
    x = leaves(50, (70,))
    with DeterministicCollective(max_size_bytes=4096) as collective:
        for call in (collective.all_reduce, collective.reduce_scatter, collective.all_gather):
            assert_same(call(x.T), x.T)
    collective.close()
    with pytest.raises(RuntimeError, match="closed"):
        collective.all_reduce(x)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 4), max_size=4), min_size=1, max_size=3), st.data())
def test_any_range_of_strided_tensors_is_read_and_written(shapes, data):
    tensors = [
        leaves(1, shape)[0].permute(data.draw(st.permutations(range(len(shape)))))
        for shape in shapes
    ]
    expected = torch.cat([tensor.flatten() for tensor in tensors])
    start = data.draw(st.integers(0, len(expected)))
    stop = data.draw(st.integers(start, len(expected)))
    flat = FlatView(tensors)
    assert_same(flat.read(start, torch.empty(stop - start)), expected[start:stop])
    flat.write(start, -expected[start:stop])
    expected[start:stop] *= -1
    assert_same(torch.cat([tensor.flatten() for tensor in tensors]), expected)
