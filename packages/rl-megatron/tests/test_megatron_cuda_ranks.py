"""What ranks do differently on CUDA, with a simulated device and real gloo groups."""

import importlib.util
from itertools import pairwise
from unittest import mock

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
import torch
import torch.distributed as dist
from megatron_fixtures import PRELOAD, layout_id, make_config, on_ranks, slow
from megatron_simulated_cuda import DeviceFault, simulated_cuda
from test_megatron_simulated_cuda import SHAPE, two_steps

import rl_megatron
from rl_megatron._batch.plan import plan_batch
from rl_megatron._config import Layout
from rl_megatron._dist import local, world
from rl_megatron._dist.shared_gpu import copy_for_gloo
from rl_megatron._errors import InputError
from rl_megatron._learner.learner import network_of
from rl_megatron._model import cuda_overlap
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.dispatch import Dispatch, FixedDispatch, fixed_dispatch_pays
from rl_megatron._model.matrices import ColumnMatrix, RowMatrix
from rl_megatron._model.row import Row
from rl_megatron.models import Router
from rl_testing import run_ranks

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="needs Triton and no GPU",
)


def meet_on_one_gpu(folder, rank):
    with simulated_cuda() as device:
        device.is_shared = True
        gpu = {"device_count": lambda: 1, "set_device": (chosen := []).append}
        send = dist.ProcessGroup.send
        with mock.patch.multiple(torch.cuda, **gpu):
            with pytest.raises(InputError, match="needs 2 GPUs"):
                local.LocalLauncher().start(Layout(dp=2)).__enter__()
            local._meet(folder, rank, 2)
        assert (chosen, dist.get_backend()) == ([0], "gloo")

        mine = torch.full((3,), 1.0 + rank, device="cuda")
        with pytest.raises(DeviceFault, match="gloo cannot"):
            send(dist.group.WORLD, [mine], 1 - rank, 0)
        # Both receive first, as interleaved pipeline stages do.
        theirs = torch.zeros(3, device="cuda", requires_grad=True)
        for work in [dist.irecv(theirs, 1 - rank), dist.isend(mine, 1 - rank)]:
            work.wait()
        dist.destroy_process_group()
        return theirs.tolist()


def test_two_ranks_meet_on_one_gpu(tmp_path):
    def run():
        ticket = dist.get_rank()
        dist.destroy_process_group()
        return meet_on_one_gpu(tmp_path, ticket)

    assert run_ranks(run, 2, preload=PRELOAD, timeout=120) == [[2.0] * 3, [1.0] * 3]


def test_a_gpu_for_each_rank_takes_nccl(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    monkeypatch.setattr(world.dist, "init_process_group", lambda name, **_: chosen.append(name))
    local._meet(tmp_path, 1, 2)
    assert chosen == [1, "nccl"]


def steps_on_a_shared_gpu(config):
    with simulated_cuda() as device:
        device.is_shared = True
        copy_for_gloo()
        return two_steps(config)


@pytest.mark.parametrize(
    "layout",
    [
        slow({"pp": 2}),
        slow({"pp": 2, "vpp": 2, "max_tokens": 1}),
        slow({"cp": 2}),
        slow({"dp": 2, "distributed_optimizer": True}),
    ],
    ids=layout_id,
)
def test_ranks_on_a_shared_gpu_have_the_cpu_s_bits(tiny, layout):
    layers = layout.get("pp", 1) * layout.get("vpp", 1)
    model = tiny("qwen3", **SHAPE | {"num_hidden_layers": layers})
    alone, spread = (make_config(model, x, exact=True, exact_chunk=4) for x in ({}, layout))
    assert on_ranks(steps_on_a_shared_gpu, spread) == 2 * on_ranks(two_steps, alone)


def orders_of_exchanges_and_products():
    events = []

    def noted(name, function):
        def call(*args, **options):
            events.append(name)
            if (work := function(*args, **options)) and options.get("async_op"):
                return mock.Mock(wait=lambda: (events.append(f"wait for {name}"), work.wait()))
            return None

        return call

    class Noting(Arithmetic):
        def product(self, *args):
            events.append("product")
            return super().product(*args)

        def product_into(self, *args):
            events.append("product")
            super().product_into(*args)

        def add_outer(self, *args):
            events.append("weight's gradient")
            super().add_outer(*args)

    def own(x, dim):
        return x.chunk(3, dim)[dist.get_rank()].float().cuda()

    def matrix(kind, part):
        param = torch.nn.Parameter(part, requires_grad=False)
        param.main_grad = torch.zeros_like(part)
        ranks = mock.Mock(tp=dist.group.WORLD, device=torch.device("cuda"))
        return kind(mock.Mock(param=param, packed=None), Noting(ranks))

    def check(found, expected):
        torch.testing.assert_close(found.cpu(), expected.cpu())
        orders.append(", ".join(events))
        events.clear()

    torch.manual_seed(0)
    x, weight, y = (torch.randn(shape).double() for shape in ((6, 24), (9, 24), (6, 9)))
    orders, row = [], mock.Mock(chunks=None)
    with simulated_cuda(), mock.patch.object(cuda_overlap, "PIECE_FLOPS", 1):
        exchanges = {
            "all_gather_into_tensor": noted("gather", dist.all_gather_into_tensor),
            "reduce_scatter_tensor": noted("sum", dist.reduce_scatter_tensor),
        }
        up, down = matrix(ColumnMatrix, own(weight, 0)), matrix(RowMatrix, own(weight.T, 1))
        with mock.patch.multiple(dist, **exchanges):
            check(up.forward(own(x, 0), row), own(x @ weight.T, 1))
            check(down.backward(own(x, 0), row)[0], own(x @ weight.T, 1))
            check(down.forward(own(y, 1), row), own(y @ weight, 0))
            check(up.backward(own(y, 1), row)[0], own(y @ weight, 0))
            check(up.overlapped_backward(own(y, 1), own(x, 0), row), own(y @ weight, 0))
        torch.testing.assert_close(up.param.main_grad.cpu(), own(y.T @ x, 0).cpu())
    return orders


def test_each_tp_exchange_runs_beside_a_product():
    found = run_ranks(orders_of_exchanges_and_products, 3, preload=PRELOAD, timeout=120)
    scattering = "product, sum, product, sum, wait for sum, wait for sum"
    both = "gather, product, sum, wait for gather, weight's gradient, wait for sum"
    for rank, orders in enumerate(found):
        # The middle rank has others' tokens on both sides of its own.
        gathering = "gather, product, wait for gather, product" + ", product" * (rank == 1)
        assert orders == [gathering, gathering, scattering, scattering, both]


def steps_in_pieces(config):
    with simulated_cuda(), mock.patch.object(cuda_overlap, "PIECE_FLOPS", 1):
        return two_steps(config)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}], ids=["whole", "lora"])
def test_overlapped_exchanges_keep_the_cpu_s_bits(tiny, settings):
    model = tiny("qwen3", **SHAPE)
    alone, spread = (
        make_config(model, x, exact=True, exact_chunk=4, **settings) for x in ({}, {"tp": 2})
    )
    assert on_ranks(steps_in_pieces, spread) == 2 * on_ranks(two_steps, alone)


def fixed_and_counted_dispatches():
    """Each expert multiplies by its own number. Unused slots hold NaN, as they might on a GPU."""
    rank = dist.get_rank()
    alone, _ = dist.new_subgroups(1)
    pair, _ = dist.new_subgroups(2)
    torch.manual_seed(rank)
    x = torch.randn(5, 6)
    for etp, experts, top_k in (alone, 4, 2), (alone, 8, 3), (alone, 16, 3), (pair, 8, 2):
        row = Row(mock.Mock(ep=dist.group.WORLD, etp=etp, tp=alone), len(x), None)
        held = experts * etp.size() // 4
        weights = torch.rand(len(x), top_k)
        at_random = torch.rand(len(x), experts).topk(top_k).indices.sort(1).values
        all_alike = torch.arange(experts - top_k, experts).repeat(len(x), 1)  # fills every slot
        for chosen in (at_random, all_alike):
            results = []
            for kind in (Dispatch, FixedDispatch):
                dispatch = kind(chosen, experts, row)
                rows = dispatch.send(x)
                outputs = torch.full_like(rows, torch.nan)
                first = rank // etp.size() * held
                for expert, run in enumerate(pairwise(dispatch.groups.bounds.tolist()), first):
                    outputs[slice(*run)] = rows[slice(*run)] * (expert + 1)
                results.append(dispatch.combine(outputs, weights))
            assert torch.equal(*results)
            torch.testing.assert_close(results[1], x * (weights * (chosen + 1)).sum(1, True))


def test_fixed_buffers_hold_any_routing_and_give_the_counted_dispatch_s_bits():
    run_ranks(fixed_and_counted_dispatches, 4, preload=PRELOAD, timeout=120)


@pytest.mark.parametrize(
    ("router", "ep", "device", "longest"),
    [
        ((2048, 128, 8), 8, "cuda", 512),
        ((7168, 256, 8), 32, "cuda", 9),
        ((2048, 128, 8), 2, "cpu", 32),
    ],
    ids=["Qwen3-30B-A3B", "DeepSeek-V3", "Qwen3-30B-A3B on CPUs"],
)
def test_only_short_steps_take_fixed_buffers(router, ep, device, longest):
    spec = mock.Mock(mixtures=[mock.Mock(router=Router("router", *router))])
    one = mock.Mock(size=lambda: 1)
    ranks = mock.Mock(ep=mock.Mock(size=lambda: ep), etp=one, tp=one, device=torch.device(device))
    assert fixed_dispatch_pays(longest, spec, ranks, 2)
    assert not fixed_dispatch_pays(longest + 1, spec, ranks, 2)


def savings(config):
    def saved(**changes):
        learner = rl_megatron.Learner(config.model_copy(update=changes))
        network = network_of(learner)
        for shared in (3, 5):  # of two samples of 20 tokens
            samples = [
                rl_megatron.Sample([1] * shared + [x] * (20 - shared), 3, 0.0, 0) for x in (2, 3)
            ]
            plan = plan_batch(
                learner._scored_batch(samples), network.spec, network.config, network.ranks
            )
            yield round(40 * plan.metrics["tokens_saved"])

    with simulated_cuda():
        return list(saved()), list(saved(exact=True)), list(saved(dtype="float32"))


def test_a_gpu_builds_no_trees_that_save_under_a_tenth_if_it_has_a_choice(tiny):
    config = make_config(tiny("qwen3", **SHAPE), {}, dtype="bfloat16", exact=False)
    assert on_ranks(savings, config) == [([0, 5], [3, 5], [3, 5])]
