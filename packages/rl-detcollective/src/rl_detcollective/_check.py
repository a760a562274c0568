"""Checks and timings that run on the user's own cluster, over the default group."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ._collectives.api import DeterministicCollective
from ._exact_sum.api import ExactSum
from ._transports.connect import SMALLEST_STAGING
from ._tree import reference
from ._tree.api import FLOATS, tree_sum


def _leaves(count: int, width: int, dtype: torch.dtype) -> Tensor:
    """Values whose sum depends on its order, made from integers so that every host has the same."""
    generator = torch.Generator().manual_seed(0)
    digits = torch.randint(-(2**52), 2**52, (count, width), generator=generator)
    scales = 1 << torch.randint(48, 60, (count, width), generator=generator)
    return (digits.double() / scales.double()).to(dtype)


def compare_bits(collective: DeterministicCollective) -> Iterator[tuple[str, list[int]]]:
    """Each check's name, and the ranks whose bits were wrong."""
    device = collective.device
    rank = collective.rank
    ranks = collective.world_size

    def wrong_ranks(*pairs: tuple[Tensor, Tensor]) -> list[int]:
        wrong = torch.zeros(ranks, dtype=torch.int32, device=device)
        wrong[rank] = not all(
            torch.equal(found.cpu().view(torch.uint8), expected.view(torch.uint8))
            for found, expected in pairs
        )
        dist.all_reduce(wrong)
        return wrong.nonzero().flatten().tolist()

    width = ranks * (4099 // ranks + 1)
    with DeterministicCollective(
        device=device, max_size_bytes=max(SMALLEST_STAGING, 16 * ranks), shared_memory=False
    ) as in_pieces:
        for dtype in FLOATS:
            leaves = _leaves(ranks, width, dtype)
            own = leaves[rank].to(device)
            total = reference.tree_sum(leaves)
            yield (
                f"{dtype} against the reference tree",
                wrong_ranks(
                    (collective.all_reduce(own), total),
                    (collective.all_reduce(own, async_op=True).result(), total),
                    (in_pieces.all_reduce(own), total),
                    (collective.reduce_scatter(own), total.chunk(ranks)[rank]),
                    (collective.all_gather(own), leaves.flatten()),
                ),
            )

    leaves = _leaves(max(8, 1 << (ranks.bit_length() - 1)), width, torch.float32)
    for size in (1 << level for level in range(ranks.bit_length())):
        # Spreading the members out makes even a small group cross hosts.
        members = list(range(0, ranks, ranks // size))[:size]
        group = dist.new_group(members)
        pairs = []
        if rank in members:
            with DeterministicCollective(group, device) as subgroup:
                own = tree_sum(leaves.chunk(size)[subgroup.rank].to(device))
                pairs.append((subgroup.all_reduce(own), reference.tree_sum(leaves)))
        yield f"{len(leaves)} leaves over a group of {size}", wrong_ranks(*pairs)

    spread = ExactSum(width, device).add_stacked(leaves[rank::ranks].to(device))
    alone = ExactSum(width, "cpu").add_stacked(leaves.flip(0))
    yield (
        "ExactSum against one rank",
        wrong_ranks((spread.all_reduce(collective).value(), alone.value())),
    )


def time_all_reduce(
    collectives: Sequence[DeterministicCollective], size: int, rounds: int = 5
) -> list[float]:
    """Seconds per in-place call on `size` bytes for each collective, then for the stock call.

    They take turns. A round counts for its slowest rank, and the best round is kept.
    """
    device = collectives[0].device
    x = torch.zeros(size // 4, device=device)
    calls = [partial(c.all_reduce, x, out=x) for c in collectives] + [partial(dist.all_reduce, x)]
    repeats = min(20, math.ceil((16 << 20) / size))
    seconds = torch.empty(rounds + 1, len(calls))
    for turn in range(rounds + 1):
        for index, call in enumerate(calls):
            dist.all_reduce(torch.zeros(1, device=device))
            torch.get_device_module(device).synchronize()
            started = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.get_device_module(device).synchronize()
            seconds[turn, index] = (time.perf_counter() - started) / repeats
    slowest = seconds[1:].to(device)  # the first round warms up
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.amin(0).tolist()
