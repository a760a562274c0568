import itertools
import time

import pytest
import torch
import torch.distributed as dist
from det_reference import (
    FLOATS,
    HALVES,
    INTEGERS,
    assert_same,
    backends,
    device,
    leaves,
    transports,
    tree,
)

import rl_detcollective
from rl_detcollective import DeterministicCollective, tree_sum
from rl_testing import run_ranks


def eight_leaves_over_subgroups():
    for size in (1, 2, 4, 8):
        group, _ = dist.new_subgroups(size)
        for collective in transports(group, max_size_bytes=4096):
            for dtype in FLOATS:
                values = leaves(8, (2500,), dtype)
                own, expected = tree_sum(values.chunk(size)[collective.rank]), tree(values)
                case = (size, collective.transport, dtype)
                for _ in range(2):
                    assert_same(collective.all_reduce(own), expected, case)
                assert collective.all_reduce(own, out=own) is own
                assert_same(own, expected, case)


@backends(8)
def test_groups_of_1_2_4_and_8_give_the_same_bits(backend):
    run_ranks(eight_leaves_over_subgroups, 8, backend=backend)


def uneven_subgroups():
    for size in (3, 5, 6, 7):
        members = list(range(7 - size, 7))
        group = dist.new_group(members)
        if dist.get_rank() not in members:
            with pytest.raises(ValueError, match="not a member"):
                DeterministicCollective(group)
            continue
        for collective in transports(group, max_size_bytes=4100):
            for dtype in FLOATS[:3]:
                values = leaves(size, (size, 257), dtype)
                own, total, case = values[collective.rank], tree(values), (size, dtype)
                assert_same(collective.all_reduce(own), total, case)
                assert_same(collective.reduce_scatter(own)[0], total[collective.rank], case)
            assert_same(collective.all_gather(own), values.flatten(0, 1))
            assert_same(collective.all_to_all(own), values[:, collective.rank])
            assert_same(collective.all_reduce(own[0, :2]), total[0, :2])


@backends(7)
def test_groups_of_3_5_6_and_7_match_the_reference(backend):
    run_ranks(uneven_subgroups, 7, backend=backend)


def cancellation():
    for size in (1, 2, 4):
        group, _ = dist.new_subgroups(size)
        for collective in transports(group):
            share = torch.tensor([1e8, 1, -1e8, 1], device=device()).chunk(size)[collective.rank]
            for length in (1, 1_500_000):
                own = tree_sum(share).repeat(length)
                assert_same(collective.all_reduce(own), torch.zeros(length))


@backends(4)
def test_cancelling_values_give_the_trees_zero_at_any_message_size(backend):
    run_ranks(cancellation, 4, backend=backend)


def dtypes_and_shapes(c):
    ranks = c.world_size
    for dtype in FLOATS + INTEGERS:
        for shape in [(), (0,), (0, 3), (1,), (257,), (ranks * 2, 3, 401)]:
            values = leaves(ranks, shape, dtype)
            own = values[c.rank].clone()
            assert_same(c.all_reduce(own), tree(values), (dtype, shape))
            assert_same(c.all_gather(own), values.flatten(0, 1) if shape else values)
            if shape and shape[0] % ranks == 0:
                assert_same(c.reduce_scatter(own), tree(values).tensor_split(ranks)[c.rank])
                assert_same(c.all_to_all(own), values.tensor_split(ranks, 1)[c.rank].flatten(0, 1))
            assert_same(own, values[c.rank])
    lone = leaves(ranks, (1, 2))
    assert c.all_reduce(lone[c.rank, :, 0]).item() == tree(lone)[0, 0]
    flags = leaves(ranks, (9,)) > 0
    assert_same(c.all_gather(flags[c.rank]), flags.flatten())
    assert_same(c.all_to_all(flags[c.rank, :ranks]), flags[:, c.rank])
    for dtype in HALVES:
        values = leaves(ranks, (ranks, 999), dtype)
        total = tree(values.float()).to(dtype)
        assert_same(c.all_reduce(values[c.rank], accumulate_float32=True), total)
        assert_same(c.reduce_scatter(values[c.rank], accumulate_float32=True)[0], total[c.rank])
        infinite = torch.full((2999,), (-1) ** c.rank * torch.inf, dtype=dtype, device=c.device)
        assert_same(c.all_reduce(infinite), torch.full_like(infinite, torch.nan))


def strides_and_lists(c):
    ranks = c.world_size
    values = leaves(ranks, (6, 12, 50))
    views = [
        lambda t: t.permute(1, 2, 0),
        lambda t: t[:, 1:-1, ::3],
        lambda t: t.flatten()[::2],
        lambda t: t[:1].expand(6, 12, 50),
        lambda t: t.half()[:, :0],
        lambda t: t.bfloat16(),
    ]
    inputs = [view(values[c.rank]) for view in views]
    totals = [tree(map(view, values)) for view in views]
    parts = [total.chunk(ranks)[c.rank] for total in totals]
    wholes = [torch.cat([view(value) for value in values]) for view in views]
    traded = [torch.cat([view(value).chunk(ranks)[c.rank] for value in values]) for view in views]
    calls = c.all_reduce, c.reduce_scatter, c.all_gather, c.all_to_all
    for call, results in zip(calls, (totals, parts, wholes, traded), strict=True):
        strided = [r.new_empty(*r.shape, 2, device=c.device)[..., 0] for r in results]
        assert call(inputs, out=strided) is strided
        for found in strided, call(inputs), map(call, inputs):
            for tensor, expected in zip(found, results, strict=True):
                assert_same(tensor, expected, call.__name__)
        assert call([]) == []


def strided_on_one_rank(c):
    # Only the others can send pieces ahead, so the ranks post their messages in different orders.
    values = leaves(c.world_size, (6 * 1100, 2))
    total = tree(values[..., 0])
    own = values[c.rank, :, 0] if c.rank == 1 else values[c.rank, :, 0].clone()
    assert_same(c.reduce_scatter(own), total.chunk(c.world_size)[c.rank])
    assert_same(c.all_reduce(own, out=own), total)
    values = leaves(c.world_size, (300_000, 2))  # Two ranks would swap a smaller one whole.
    own = values[c.rank, :, 0] if c.rank == 1 else values[c.rank, :, 0].clone()
    assert_same(c.all_reduce(own), tree(values[..., 0]))


def permuted_in_place(c):
    values = leaves(c.world_size, (10, 20, 30))
    total = tree(values)

    def laid_out(order):
        """This rank's values, with their dimensions in that order in memory."""
        own = torch.empty_permuted(total.shape, order, device=c.device)
        return own.copy_(values[c.rank])

    own = laid_out((2, 0, 1))
    assert_same(c.all_reduce(own, out=own), total)
    assert "_inputs" not in vars(c._pieces)  # so nothing was packed
    # Ranks whose layouts differ must notice it, before they add up unlike elements.
    for order, async_op in itertools.product([(0, 1, 2), (2, 1, 0)], [False, True]):
        own = [laid_out((0, 1, 2)), laid_out(order if c.rank == 1 else (2, 0, 1))]
        result = c.all_reduce(own, out=own, async_op=async_op)
        for found in result.result() if async_op else result:
            assert_same(found, total, order)


def many_tiny_tensors(c):
    shapes = [(33,), (), (0, 3), (4, 5), (1,)] * 40
    values = [leaves(c.world_size, shape, seed=seed) for seed, shape in enumerate(shapes)]
    own = [x[c.rank].clone() for x in values]
    for found in c.all_reduce(own), c.all_reduce(own, out=own):
        for tensor, x in zip(found, values, strict=True):
            assert_same(tensor, tree(x))


def overlapping_outputs(c):
    ranks = c.world_size
    values = leaves(ranks, (60, 60))
    total = tree(values)
    own = values[c.rank].clone()
    assert_same(c.all_reduce(own, out=own.T), total)
    for place in range(ranks):
        own = values[c.rank].clone()
        part = c.reduce_scatter(own, out=own.chunk(ranks)[place])
        assert_same(part, total.chunk(ranks)[c.rank])
        assert_same(c.all_gather(part, out=own), total)
    for shape in (ranks * 1500,), (ranks * 2, 1500):
        whole = leaves(1, shape)[0]
        own = torch.zeros_like(whole)
        part = own.chunk(ranks)[c.rank].copy_(whole.chunk(ranks)[c.rank])
        assert_same(c.all_gather(part, out=own), whole)
    for sent in values, values.flatten(1):
        own = sent[c.rank].clone()
        assert_same(c.all_to_all(own, out=own), sent.chunk(ranks, 1)[c.rank].flatten(0, 1))
    weight = torch.nn.Parameter(values[c.rank].clone())
    assert_same(c.all_reduce(weight, out=weight), total)
    with torch.inference_mode():
        frozen = values[c.rank].clone()
    assert_same(c.all_reduce(frozen, out=frozen), total)


def background_calls(c):
    values = leaves(c.world_size, (4, 600))
    with torch.inference_mode():
        works = [c.all_reduce(row, async_op=True) for row in values[c.rank]]
    gathered = c.all_gather(values[c.rank], async_op=True)
    # The group's own traffic may come before ours on one rank and after it on another.
    if c.rank == 0:
        gathered.wait()
    dist.all_reduce(torch.ones(3, device=c.device))
    assert_same(c.all_reduce(values[c.rank]), tree(values))
    assert_same(torch.stack([work.result() for work in works]), tree(values))
    assert_same(gathered.get_future().wait()[0], values.flatten(0, 1))
    assert all(work.is_completed() for work in works)


def on_every_transport(check):
    for size in (4096, 1 << 20):
        for collective in transports(max_size_bytes=size):
            check(collective)


@backends(3)
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    "check",
    [
        dtypes_and_shapes,
        strides_and_lists,
        strided_on_one_rank,
        permuted_in_place,
        many_tiny_tensors,
        overlapping_outputs,
        background_calls,
    ],
)
def test_on_every_transport_and_piece_size(check, ranks, backend):
    run_ranks(on_every_transport, ranks, args=(check,), backend=backend)


def returns_before_the_peer_arrives():
    for shared_memory in (True, False):
        with DeterministicCollective(shared_memory=shared_memory) as c:
            if c.rank == 1:
                dist.barrier()
            work = c.all_reduce(torch.ones(2), async_op=True)
            # A callback may itself wait for a call, as some of DDP's hooks do.
            again = work.get_future().then(
                lambda done, c=c: c.all_reduce(done.value()[0], async_op=True).result()
            )
            if c.rank == 0:
                with pytest.raises(TimeoutError):
                    work.wait(0.02)
                assert not work.is_completed()
                dist.barrier()
            assert again.wait().tolist() == [4, 4]


def test_an_asynchronous_call_really_runs_in_the_background():
    run_ranks(returns_before_the_peer_arrives, 2, timeout=30)


def gradients():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    xs, grads, tall = leaves(ranks, (8, 9)), leaves(ranks, (8, 9), seed=1), leaves(ranks, (32, 9))
    cases = {
        "all_reduce": (tree(xs), grads[rank], tree(grads)),
        "reduce_from_region": (tree(xs), grads[rank], grads[rank]),
        "copy_to_region": (xs[rank], grads[rank], tree(grads)),
        "reduce_scatter": (tree(xs).chunk(4)[rank], grads[rank, :2], grads[:, :2].flatten(0, 1)),
        "all_gather": (xs.flatten(0, 1), tall[rank], tree(tall).chunk(4)[rank]),
    }
    with DeterministicCollective() as collective:
        for group in (None, dist.group.WORLD, collective):
            for name, (result, upstream, gradient) in cases.items():
                x = xs[rank].clone().requires_grad_()
                y = getattr(rl_detcollective, name)(x, group)
                y.backward(upstream)
                assert_same(y, result, name)
                assert_same(x.grad, gradient, name)

    x = torch.tensor(1.0, device=device(), requires_grad=True)
    (slope,) = torch.autograd.grad(rl_detcollective.all_reduce(x) ** 2, x, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (32, 32)


@backends(4)
def test_differentiable_forms(backend):
    run_ranks(gradients, 4, backend=backend)


def status_bytes(field):
    with open("/proc/self/status") as status:
        return int(status.read().split(field)[1].split()[0]) << 10


def peak_growth():
    x = torch.ones(2048, 8192)[:, :4096]
    growth = []
    for c in transports(max_size_bytes=1 << 18):
        c.all_reduce(x[:64], out=x[:64])
        before = status_bytes("VmHWM:")
        c.all_reduce(x, out=x)
        growth.append(status_bytes("VmHWM:") - before)
    return max(growth)


def test_staging_does_not_grow_with_a_strided_32_mib_tensor():
    assert max(run_ranks(peak_growth, 3)) < 4 << 20


def bytes_sent():
    def written():
        with open("/proc/self/io") as counters:
            return int(counters.read().split("wchar:")[1].split()[0])

    x = torch.ones(3 << 20)
    with DeterministicCollective(shared_memory=False) as c:
        before = written()
        c.all_reduce(x)
        return (written() - before) / x.nbytes


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_sends_what_it_would_in_a_ring(ranks):
    ring = 2 * (ranks - 1) / ranks
    assert run_ranks(bytes_sent, ranks) == pytest.approx([ring] * ranks, rel=1e-3)


def cpu_time_while_waiting():
    spent = []
    for c in transports():
        if c.rank == 0:
            time.sleep(0.4)
        before = time.thread_time()
        c.all_reduce(torch.ones(1))
        spent.append(time.thread_time() - before)
    return max(spent)


def test_a_waiting_rank_sleeps():
    assert run_ranks(cpu_time_while_waiting, 2)[1] < 0.1
