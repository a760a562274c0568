"""Token-by-token statements of what rl-cp promises, and the plumbing that its tests share."""

import functools
import math
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

seeded = functools.partial(settings, derandomize=True, database=None, deadline=None)
AVERAGES = ("token", "sample", "rollout", "prompt", "constant")
# Imported once for all ranks. DDP, meta tensors and `backward(gradient)` each pull in the first.
PRELOAD = ["torch._dynamo", "hypothesis", "pytest"]
KINDS = ("zigzag", "contiguous")


def held_positions(total, cp_size, cp_rank, kind="zigzag", alignment=1, pad=False):
    if cp_size == 1:
        return list(range(math.ceil(total / alignment) * alignment if pad else total))
    owners = list(range(cp_size))
    if kind == "zigzag":
        owners += reversed(range(cp_size))
    size = alignment
    while size * len(owners) < total:
        size += alignment
    end = size * len(owners) if pad else total
    return [p for p in range(end) if owners[p // size] == cp_rank]


def scored_response_tokens(total, response, *layout):
    prompt = total - response
    return [p + 1 - prompt for p in held_positions(total, *layout) if prompt <= p + 1 < total]


def average(name, samples, values, length):
    """`values` has one tensor per sample, with an entry for every response token."""
    units = {}
    for i, (sample, row) in enumerate(zip(samples, values, strict=True)):
        key = {"token": 0, "sample": i, "prompt": sample.prompt}.get(name, sample.rollout)
        units.setdefault(key, []).extend(row[t] for t, on in enumerate(sample.mask) if on)
    divisor = (lambda unit: length) if name == "constant" else (lambda unit: max(len(unit), 1))
    return sum(sum(unit) / divisor(unit) for unit in units.values()) / max(len(units), 1)


@st.composite
def samples(draw, longest=40):
    response = draw(st.just(0) | st.integers(0, 5) | st.integers(0, longest))
    mixed = st.lists(st.integers(0, 1), min_size=response, max_size=response)
    rollout = draw(st.integers(0, 3))
    return SimpleNamespace(
        total=response + draw(st.integers(1, longest)),
        response=response,
        mask=draw(mixed | st.just([1] * response) | st.just([0] * response)),
        rollout=rollout,
        prompt="ab"[rollout // 2],
    )


def columns(batch):
    return [s.total for s in batch], [s.response for s in batch], [s.mask for s in batch]


def draw_examples(strategy, count):
    """Examples drawn here, so that one launch of ranks can go through them all."""
    examples = []

    @seeded(max_examples=count, phases=[Phase.generate])
    @given(strategy)
    def collect(example):
        examples.append(example)

    collect()
    return examples


class Groups:
    """Process groups of consecutive ranks. Every rank must ask for the same ones in turn."""

    def __init__(self):
        self._made = {}

    def grid(self, dp_size, cp_size):
        """The DP × CP group of the first ranks, and this rank's CP group; `None` outside it."""
        whole = self._group(0, dp_size * cp_size)
        rows = [self._group(dp * cp_size, cp_size) for dp in range(dp_size)]
        row = dist.get_rank() // cp_size
        return (whole, rows[row]) if row < dp_size else None

    def _group(self, first, size):
        if (first, size) not in self._made:
            self._made[first, size] = dist.new_group(list(range(first, first + size)))
        return self._made[first, size]


@contextmanager
def bare_mpu(cp_size, cp_rank):
    """A stand-in for Megatron with two functions and no `__spec__`, removed on exit."""
    mpu = SimpleNamespace(
        get_context_parallel_world_size=lambda: cp_size, get_context_parallel_rank=lambda: cp_rank
    )
    core = SimpleNamespace(mpu=mpu)
    with modules_replaced({"megatron": SimpleNamespace(core=core), "megatron.core": core}):
        yield mpu


@contextmanager
def modules_replaced(modules):
    # mock.patch.dict would also forget every module first imported inside the block.
    before = {name: sys.modules.get(name, mock.DEFAULT) for name in modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name, module in before.items():
            if module is mock.DEFAULT:
                del sys.modules[name]
            else:
                sys.modules[name] = module
