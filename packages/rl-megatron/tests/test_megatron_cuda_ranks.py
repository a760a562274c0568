"""What ranks do differently on CUDA, with a simulated device and real gloo groups."""

import importlib.util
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
from rl_megatron._model.arithmetic import Arithmetic
from rl_megatron._model.matrices import ColumnMatrix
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


def order_of_a_backward_pass():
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
            events.append("input's gradient")
            return super().product(*args)

        def add_outer(self, *args):
            events.append("weight's gradient")
            super().add_outer(*args)

    torch.manual_seed(0)
    x, weight, grad = (torch.randn(shape).double() for shape in ((6, 5), (8, 5), (6, 8)))
    rank = dist.get_rank()
    param = torch.nn.Parameter(weight.chunk(2)[rank].float(), requires_grad=False)
    param.main_grad = torch.zeros(4, 5)
    matrix = ColumnMatrix(mock.Mock(param=param), Noting(mock.Mock(tp=dist.group.WORLD)))
    exchanges = {
        "all_gather_into_tensor": noted("gather", dist.all_gather_into_tensor),
        "reduce_scatter_tensor": noted("sum", dist.reduce_scatter_tensor),
    }
    with mock.patch.multiple(dist, **exchanges):
        mine = grad.chunk(2, 1)[rank].float(), x.chunk(2)[rank].float()
        grad_x = matrix.overlapped_backward(*mine, mock.Mock(chunks=None))
    torch.testing.assert_close(grad_x, (grad @ weight).chunk(2)[rank].float())
    torch.testing.assert_close(param.main_grad, (grad.T @ x).chunk(2)[rank].float())
    return events


def test_each_tp_exchange_of_the_backward_pass_runs_beside_a_product():
    expected = ["gather", "input's gradient", "sum", "wait for gather", "weight's gradient"]
    found = run_ranks(order_of_a_backward_pass, 2, preload=PRELOAD, timeout=120)
    assert found == [[*expected, "wait for sum"]] * 2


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
