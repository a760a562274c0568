"""A dense float64 oracle and token layouts, written apart from the package."""

from itertools import accumulate

import torch

# The largest error, as a share of the largest value (or of 1, if that is larger).
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
MASKS = [
    {"causal": True},
    {"causal": False},
    {"causal": True, "window": 19},
    {"causal": False, "window": 19},
]


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def inputs(lengths, heads=4, groups=2, head_dim=16, dtype=torch.float32, seed=0, device="cpu"):
    """q, k, v and the output's gradient."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(sum(lengths), count, head_dim, generator=generator).to(device, dtype)
        for count in (heads, groups, groups, heads)
    ]


def dense(q, k, v, lengths, causal=True, window=None, scale=None):
    sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths, dtype=torch.long))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = sample[:, None] == sample
    if causal:
        visible &= distance >= 0
    if window is not None:
        visible &= distance.abs() < window
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    weights = scores.masked_fill(~visible.to(q.device), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


def differentiate(function, tensors, *args, **options):
    """The output, dq, dk and dv."""
    *qkv, d_out = tensors
    qkv = [x.detach().requires_grad_() for x in qkv]
    out = function(*qkv, *args, **options)
    return [out.detach(), *torch.autograd.grad(out, qkv, d_out)]


def oracle(tensors, lengths, **options):
    return differentiate(dense, [x.double() for x in tensors], lengths, **options)


def assert_close(got, expected, label=""):
    for name, a, b in zip(("out", "dq", "dk", "dv"), got, expected, strict=True):
        assert a.shape == b.shape, (name, label)
        if b.numel():
            error = (a.double() - b).abs().max() / b.abs().max().clamp(min=1)
            assert error <= TOLERANCE[a.dtype], (name, float(error), label)


def assert_same_bits(got, expected, label=""):
    for index, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), (index, label)
        as_bytes = [x.flatten().clone().view(torch.uint8) for x in (a, b)]
        assert torch.equal(*as_bytes), (index, label)


def shard(lengths, kind, size, rank, unit=1):
    """One rank's rows of the whole batch, its boundaries and its positions.

    Samples are cut at multiples of `unit`, with no padding.
    """
    rows, counts, positions = [], [], []
    for first, length in zip(accumulate([0, *lengths]), lengths, strict=False):
        units = -(-length // unit)
        pieces, owned = {
            "zigzag": (2 * size, [rank, 2 * size - 1 - rank]),
            "contiguous": (size, [rank]),
            "backwards": (units, list(range(rank, units, size))[::-1]),
            "last rank only": (1, [0] if rank == size - 1 else []),
        }[kind]
        step = -(-units // max(pieces, 1)) * unit
        own = [p for piece in owned for p in range(piece * step, min(length, (piece + 1) * step))]
        rows += [first + p for p in own]
        positions += own
        counts.append(len(own))
    as_tensor = lambda values: torch.tensor(values, dtype=torch.long)  # noqa: E731
    return as_tensor(rows), bounds(counts), as_tensor(positions)
