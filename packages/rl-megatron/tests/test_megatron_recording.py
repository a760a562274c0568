"""The recorder on a CPU: a replay on new values against torch's own operators, to the bit."""

import random

import pytest
import torch
import torch.nn.functional as F

from rl_detcollective import matmul
from rl_megatron._model import kernels
from rl_megatron._model.recording.cpu import CpuRecording
from rl_megatron._model.recording.cpu_calls import CallList
from rl_megatron._model.recording.cpu_memory import BufferPool

SPECIAL = [0.0, -0.0, 1.0, -1.0, float("inf"), -float("inf"), float("nan"), 1e-40, 3e38]


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def refill(x, generator):
    if not x.is_floating_point():
        return x.copy_(torch.randint(-4, 5, x.shape, generator=generator))
    values = torch.randn(x.shape, generator=generator, dtype=torch.float64) * 3
    special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), x.shape, generator=generator)]
    return x.copy_(values.where(torch.rand(x.shape, generator=generator) < 0.9, special))


def bits(x):
    if not x.is_floating_point():
        return x
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    return x.masked_fill(x.isnan(), torch.nan).view(integers)


def check(function, *inputs, is_native=True):
    generator = torch.Generator().manual_seed(0)
    for x in inputs:
        refill(x, generator)
    recording = CpuRecording(lambda: function(*inputs), BufferPool())
    assert recording.obstacle is None
    assert all(isinstance(part, CallList) for part in recording.parts) == is_native
    for _ in range(2):
        for x in inputs:
            refill(x, generator)
        expected = function(*inputs)
        found = recording()
        assert found.dtype == expected.dtype
        assert torch.equal(bits(found), bits(expected))


def strided(draw, shape, dtype):
    """A tensor of that shape, with gaps between its elements or its axes in another order."""
    steps = [draw.choice([1, 1, 2]) for _ in shape]
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.3 else range(len(shape))
    whole = torch.empty([shape[axis] * steps[axis] for axis in order], dtype=dtype)
    whole = whole.permute([list(order).index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(None, None, step) for step in steps)]


ON_FLOATS = [
    lambda x, y: x + y,
    lambda x, y: x - y,
    lambda x, y: x * y,
    lambda x, y: x / y,
    lambda x, y: x.clone().add_(y).mul_(y),
    lambda x, y: -x,
    lambda x, y: x.reciprocal(),
    lambda x, y: x.relu(),
    lambda x, y: x.clamp(-1.3, 0.7) + y.clamp(max=0.1) + y.clamp(min=-2),
    lambda x, y: x[(0,) * (x.dim() - 2)].repeat(2, 3),
    lambda x, y: x.double().cumsum(0),
    lambda x, y: x.double().amax(0) + 0,  # which makes -0 equal to 0
    lambda x, y: x + 0.1,
    lambda x, y: x - 257,
    lambda x, y: x * 0.1,
    lambda x, y: x / 0.3,
    lambda x, y: x.to(y.dtype, copy=True),
    lambda x, y: torch.zeros_like(x).copy_(y),
    lambda x, y: torch.cat([x, y.expand_as(x), x[..., :1]], -1),
    lambda x, y: torch.stack([x, x * y]),
    lambda x, y: F.pad(x, (1, 2, 0, 3), value=0.3),
    lambda x, y: x.new_ones(x.shape[-1]) * torch.arange(x.shape[-1]).float() + x,
]


@pytest.mark.parametrize("seed", range(12))
def test_plain_arithmetic_replays_natively_with_torch_s_bits(seed):
    draw = random.Random(seed)
    dtypes = torch.float32, torch.bfloat16, torch.float64
    for function in ON_FLOATS:
        shape = draw.choice([(1, 1), (3, 37), (2, 3, 64), (2, 1, 3, 33), (48, 512)])
        x = strided(draw, shape, dtypes[seed % 3])
        broadcast = [draw.choice([1, size, size]) for size in shape][draw.randrange(2) :]
        check(function, x, strided(draw, broadcast, draw.choice(dtypes)))


ON_INDICES = [
    lambda x, i: x[i],
    lambda x, i: x[:, 1][torch.stack([i, i - 1])],
    lambda x, i: (i.float() * 0.7).double().long(),
    lambda x, i: x.clone().scatter_(1, x.argsort(dim=1, stable=True)[:, :2].contiguous(), 0.1),
    lambda x, i: x.index_select(0, (i - 1).clamp(0, 3)),
    lambda x, i: x[i].masked_fill_((i != 1)[:, None], 0),
    lambda x, i: (i + i.clamp(-1, 2)).float(),
    lambda x, i: x.argsort(dim=1, descending=True, stable=True),
    lambda x, i: x.sort(stable=True).values,
    lambda x, i: x.gather(1, x.argsort(dim=1, stable=True)[:, :3].sort(1).values),
    lambda x, i: x[:, ::4].amax(-1, keepdim=True) + 0,  # which makes -0 equal to 0
    lambda x, i: (i // 3).cumsum(0),
    lambda x, i: i.new_zeros(9).index_add_(0, i + 4, i),
    lambda x, i: torch.empty_like(i).scatter_(0, i.argsort(stable=True), torch.arange(len(i))),
]


@pytest.mark.parametrize(("rows", "width"), [(5, 3), (7, 37), (300, 70)])
def test_lookups_and_routing_replay_natively(rows, width):
    for function in ON_INDICES:
        check(function, torch.empty(rows, width), torch.empty(rows + 8, dtype=torch.int64))


def test_any_other_operator_replays_through_torch():
    for function in (
        lambda x, y: x.add(y, alpha=3),
        lambda x, y: x.div(y, rounding_mode="floor"),
        lambda x, y: x.half() + y.half(),
        lambda x, y: x.bfloat16() * y[0, 0],
        lambda x, y: x.masked_fill(y > 0, -0.0),
        lambda x, y: torch.add(x, y, out=torch.empty_like(x)).unsqueeze_(0),
        lambda x, y: (x + y).exp_().max(1).indices,
        lambda x, y: x.clamp(-1, 1).cumsum(0),
        lambda x, y: F.pad(x, (-1, 2)).T.mm(y),
    ):
        check(function, torch.empty(4, 40), torch.empty(4, 40), is_native=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(1, i[:, None]),
        lambda x, i: i.new_zeros(3).index_add_(0, i, i),
    ],
)
def test_an_index_out_of_range_is_an_error_in_a_replay_too(function):
    picks = torch.tensor([0, 2])
    x = torch.ones(3, 3)
    recording = CpuRecording(lambda: function(x, picks), BufferPool())
    picks[1] = 1 << 40
    with pytest.raises(IndexError):
        recording()
    picks[1] = 1
    assert torch.equal(recording(), function(x, picks))


def test_a_deep_chain_of_kernels_is_one_parallel_region_on_a_few_buffers():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 256, generator=generator)
    weights = torch.randn(20, 512, 256, generator=generator) / 16

    def layers():
        hidden = x
        for weight in weights:
            normal = kernels.normalize(hidden, weight[0] + 1, 1e-5)
            hidden = hidden + kernels.gate(matmul(normal, weight.T), "silu")
        return hidden

    layers()
    recording = CpuRecording(layers, pool := BufferPool())
    (calls,) = recording.parts
    assert sum(call.wanted > 1 for call in calls.calls) >= 60
    assert len(list(pool.buffers())) < 10
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        x.normal_(generator=generator)
        assert torch.equal(recording(), layers())


def test_a_tensor_that_its_owner_drops_stays_good_for_replays():
    x = torch.ones(1000)
    table = {"values": torch.arange(1000.0)}
    recording = CpuRecording(lambda: x * table["values"], BufferPool())
    table.clear()
    others = [torch.zeros(1000) for _ in range(20)]
    assert torch.equal(recording(), torch.arange(1000.0) + others[0])
