"""A product whose right operand is written piece by piece, against the plain product."""

import ctypes
import itertools

import pytest
import torch

from rl_detcollective import grouped_matmul, matmul
from rl_detcollective._matmul.deferred import Deferred
from rl_detcollective._runtime.threads import NativeFunction


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def deferred(weight):
    """Its transpose, which starts as NaN and is copied from the weight as the product asks."""
    room = torch.full_like(weight, torch.nan)
    row_bytes = weight.shape[-1] * weight.itemsize

    def write(request):
        context, column, count, target = (ctypes.c_int64 * 4).from_address(request)
        shift = ctypes.c_int64.from_address(context).value
        ctypes.memmove(target, column + shift, count * row_bytes)

    context = (ctypes.c_int64 * 1)(weight.data_ptr() - room.data_ptr())
    return Deferred(room.mT, NativeFunction(write), context)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_has_the_bits_of_the_plain_product(dtype):
    generator = torch.Generator().manual_seed(0)
    for rows, inner, columns in itertools.product((1, 7, 40, 300), (30, 1024), (5, 67, 200)):
        a = torch.randn(rows, inner, generator=generator).to(dtype)
        weights = torch.randn(4, columns, inner, generator=generator).to(dtype)
        for options in ({"leaves": 2}, {"paired": True}):
            expected = matmul(a, weights[1].T, **options)
            assert torch.equal(matmul(a, deferred(weights[1]), **options), expected)
        bounds = torch.tensor([0, 1, 1, max(1, rows // 5), rows])
        expected = grouped_matmul(a, weights.mT, bounds)
        assert torch.equal(grouped_matmul(a, deferred(weights), bounds), expected)


def test_a_product_that_would_not_write_it_is_refused():
    operand = deferred(torch.ones(3, 4))
    with pytest.raises(ValueError, match="not differentiable"):
        matmul(torch.ones(2, 4, requires_grad=True), operand)
    elsewhere = operand._replace(room=operand.room.to("meta"))
    with pytest.raises(ValueError, match="only a CPU"):
        matmul(torch.ones(2, 4, device="meta"), elsewhere)
