"""The tree as the README defines it, and inputs that tell one order of addition from another."""

import pytest
import torch
import torch.distributed as dist

from rl_detcollective import DeterministicCollective
from rl_detcollective._collectives.pieces import PieceByPiece
from rl_detcollective._collectives.work import CallQueue
from rl_detcollective._transports.base import AllToAll

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [torch.float32, *HALVES, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def backends(ranks):
    """Run a test over gloo, and over NCCL where each rank can have a GPU."""
    nccl = pytest.param("nccl", marks=pytest.mark.cuda(ranks))
    return pytest.mark.parametrize("backend", ["gloo", nccl])


def device():
    return torch.device("cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu")


def leaves(count, shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = (count, *shape)
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        values = torch.randint(limits.min, limits.max, size, generator=generator)
    else:
        scales = 2.0 ** torch.randint(-6, 6, size, generator=generator)
        values = torch.randn(size, generator=generator, dtype=torch.float64) * scales
    return values.to(dtype).to(device())


def tree(values):
    level = [value.cpu() for value in values]
    while len(level) > 1:
        pairs = [level[i : i + 2] for i in range(0, len(level), 2)]
        level = [pair[0] + pair[1] if len(pair) == 2 else pair[0] for pair in pairs]
    return level[0]


def bits(tensor):
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def assert_same(found, expected, case=None):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), case
    assert bits(found) == bits(expected), case


def transports(group=None, **options):
    """One collective for each transport that the group's device has."""
    with DeterministicCollective(group, **options) as default:
        yield default
    if default.device.type == "cuda" or default.world_size == 1:
        return
    assert default.transport == "shared memory"
    with DeterministicCollective(group, shared_memory=False, **options) as plain:
        assert plain.transport == "gloo"
        yield plain
    # The transport that NCCL gets, carried by gloo.
    with DeterministicCollective(group, **options) as forced:
        capacity = forced._pieces.transport.capacity
        limit = dist.constants.default_pg_timeout
        carrier = AllToAll(group or dist.group.WORLD, forced.device, capacity, limit)
        forced._pieces, forced.transport = PieceByPiece(carrier, forced.device), carrier.name
        forced._queue = CallQueue(forced.device, threaded=False)
        yield forced


def strided(x, draw):
    """The same matrix, laid out in one of the ways that views are, with NaN in the gaps."""
    if is_turned := draw.random() < 0.5:
        x = x.T
    skip, gap = draw.choice([(1, 0), (1, 0), (1, 5), (1, 5), (2, 1)])
    frame = x.new_full((len(x), x.shape[1] * skip + gap), torch.nan)
    view = frame[:, gap::skip].copy_(x)
    return view.T if is_turned else view
