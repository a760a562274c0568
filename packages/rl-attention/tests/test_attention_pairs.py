"""The back end that multiplies bfloat16 in pairs."""

import pytest
import torch

from rl_attention import attention


@pytest.mark.parametrize(
    ("bounds", "heads", "groups", "dims", "window"),
    [
        ([0, 1, 38, 301], 3, 1, (40, 24), None),
        ([0, 333], 2, 2, (17, 17), 50),
        ([0, 1100], 9, 3, (64, 64), None),  # enough rows for the backward pass's larger tasks
    ],
)
def test_gradients_are_near_float64_s_and_the_output_and_exact_mode_are_untouched(
    bounds, heads, groups, dims, window
):
    generator = torch.manual_seed(0)
    shapes = (heads, dims[0]), (groups, dims[0]), (groups, dims[1]), (heads, dims[1])
    *qkv, d_out = (torch.randn(bounds[-1], *x, generator=generator).bfloat16() for x in shapes)

    def gradients(dtype, **options):
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in qkv]
        out = attention(*inputs, bounds, window=window, **options)
        return torch.autograd.grad(out, inputs, d_out.to(dtype))

    found = gradients(torch.bfloat16, backend="numba_pairs")
    for x, expected in zip(found, gradients(torch.float64), strict=True):
        assert (x - expected).norm() < 2**-8 * expected.norm()
    outputs = (attention(*qkv, bounds, window=window, backend=x) for x in ("numba_pairs", "numba"))
    assert torch.equal(*outputs)
    exact = gradients(torch.bfloat16, backend="numba_pairs", exact_chunk=1)
    assert all(map(torch.equal, exact, gradients(torch.bfloat16)))
