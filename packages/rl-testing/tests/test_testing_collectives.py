"""The collective check, on real gloo groups."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import all_reduce

from rl_testing import RankError, run_ranks


def mismatch(*calls):
    """Run each call on its own rank."""
    with pytest.raises(RankError, match=r"^collective mismatch") as caught:
        run_ranks(lambda: calls[dist.get_rank()](), len(calls), timeout=60, check_collectives=True)
    return str(caught.value)


def reduces():
    all_reduce(torch.ones(4))


def broadcasts():
    dist.broadcast(torch.ones(4), src=0)


def test_both_call_sites_are_shown():
    text = mismatch(reduces, broadcasts)
    assert "rank 0 called all_reduce(float32[4], op=SUM)" in text
    assert "rank 1 called broadcast(float32[4], root=0)" in text
    for fn, source in ((reduces, "all_reduce(torch.ones(4))"), (broadcasts, "dist.broadcast(")):
        line = fn.__code__.co_firstlineno + 1
        assert f'File "{__file__}", line {line}, in {fn.__name__}\n    {source}' in text


def gathers(size):
    return lambda: dist.all_gather([torch.empty(size), torch.empty(size)], torch.ones(size))


def gathers_flat(size):
    return lambda: dist.all_gather_into_tensor(torch.empty(2 * size), torch.ones(size))


def scatters_sum(size):
    return lambda: dist.reduce_scatter_tensor(torch.empty(size), torch.ones(2 * size))


def exchanges(gets):
    return lambda: dist.all_to_all_single(torch.empty(sum(gets)), torch.ones(2), gets, [1, 1])


MISMATCHES = {
    "size": (reduces, lambda: all_reduce(torch.ones(400)), "float32[400]"),
    "shape": (reduces, lambda: all_reduce(torch.ones(2, 2)), "float32[2, 2]"),
    "dtype": (reduces, lambda: all_reduce(torch.ones(4).int()), "int32[4]"),
    "op": (reduces, lambda: all_reduce(torch.ones(4), dist.ReduceOp.MAX), "op=MAX"),
    "root": (broadcasts, lambda: dist.broadcast(torch.ones(4), src=1), "root=1"),
    "barrier": (reduces, lambda: dist.barrier(), "rank 1 called barrier()"),
    "gather": (gathers(2), gathers(3), "all_gather(float32[3])"),
    "flat gather": (gathers_flat(2), gathers_flat(3), "all_gather_into_tensor(float32[3])"),
    "scattered sum": (scatters_sum(2), scatters_sum(3), "reduce_scatter_tensor(float32[3], op"),
    "splits": (exchanges([1, 1]), exchanges([2, 1]), "gets=[2, 1]"),
    "absent": (reduces, lambda: None, "rank 1 returned without joining"),
    "pair": (
        lambda: dist.send(torch.ones(4), 1),
        lambda: dist.recv(torch.ones(4).double(), 0),
        "recv(float64[4], tag=0)",
    ),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_each_kind_of_mismatch(kind):
    *calls, text = MISMATCHES[kind]
    assert text in mismatch(*calls)


def test_ranks_that_wait_on_different_groups():
    def wrong_group():
        other = dist.new_group([0, 1])
        all_reduce(torch.ones(1), group=other if dist.get_rank() else None)

    text = mismatch(wrong_group, wrong_group)
    assert "wait for each other" in text
    assert text.count("in wrong_group") == 2


def correct_but_uneven_traffic():
    rank, size = dist.get_rank(), dist.get_world_size()
    pair = dist.new_group([1, 2])
    on_world, on_pair = torch.ones(2), torch.ones(3)
    starts = [lambda: all_reduce(on_world, async_op=True)]
    if rank > 0:  # The two members start their calls in opposite orders.
        starts.insert(rank - 1, lambda: all_reduce(on_pair, group=pair, async_op=True))
        dist.broadcast(torch.ones(1), src=2, group=pair)
    for work in [start() for start in starts]:
        work.wait()

    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    parts = [torch.empty(1) for _ in range(size)] if rank == 1 else None
    dist.gather(torch.ones(1), parts, dst=1)
    dist.scatter(torch.empty(1), parts, src=1)
    dist.reduce(torch.ones(1), dst=2)
    dist.all_gather_into_tensor(torch.empty(size), torch.ones(1))
    dist.reduce_scatter_tensor(torch.empty(1), torch.ones(size))
    uneven = torch.empty(6)
    dist.all_to_all_single(uneven, torch.ones(size * (rank + 1)), [1, 2, 3], [rank + 1] * size)

    ring = torch.empty(1)
    ops = [
        dist.P2POp(dist.isend, torch.tensor([float(rank)]), (rank + 1) % size),
        dist.P2POp(dist.irecv, ring, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    if rank == 0:
        dist.recv(torch.empty(1), tag=5)  # From any source.
    elif rank == 2:
        dist.send(torch.ones(1), 0, tag=5)
    dist.monitored_barrier()
    return on_world[0].item(), on_pair[0].item(), objects, ring.item()


def test_correct_programs_pass_with_their_results_unchanged():
    assert run_ranks(correct_but_uneven_traffic, 3, timeout=60, check_collectives=True) == [
        (3.0, on_pair, ["", "x", "xx"], ring) for on_pair, ring in [(1, 2), (2, 0), (2, 1)]
    ]
