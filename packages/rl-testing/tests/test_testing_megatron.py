"""The stand-in and `compat`.

All of it runs in ranks, which start without Megatron whatever this process has imported.
"""

import os
import socket
import sys

import psutil
import pytest
import torch
import torch.distributed as dist
from testing_helper import reported_cp

from rl_testing import megatron_stand_in, run_ranks

pytest_plugins = ["pytester"]

in_a_new_process = pytest.mark.ranks(1)


def megatron_modules():
    return {name for name in sys.modules if name.partition(".")[0] == "megatron"}


@pytest.fixture
def small_megatron(tmp_path, monkeypatch):
    """An installed package with Megatron's shape, which imports in no time."""
    core = tmp_path / "megatron" / "core"
    core.mkdir(parents=True)
    (core.parent / "__init__.py").touch()
    (core / "__init__.py").write_text("from megatron.core import parallel_state as mpu\nSIZE = 3")
    (core / "parallel_state.py").write_text(
        "get_context_parallel_world_size = get_context_parallel_rank = lambda: 0\nREAL = True"
    )
    (core / "models.py").write_text("from megatron.core import parallel_state")
    monkeypatch.syspath_prepend(tmp_path)


@in_a_new_process
def test_the_context_manager_undoes_itself():
    assert not megatron_modules()
    with megatron_stand_in(4, 3) as held:
        held.extra = 1
        with pytest.raises(KeyError), megatron_stand_in(2, 1):
            raise KeyError(reported_cp())
        assert reported_cp() == (4, 3)
    assert not megatron_modules()
    with megatron_stand_in(2, 1):
        assert held.get_context_parallel_rank() == 1
        assert not hasattr(held, "extra")
    with pytest.raises(ValueError, match="cp_rank must be an integer from 0 to 1"):
        megatron_stand_in(2, 2)


def test_the_fixture_undoes_itself(pytester):
    pytester.makepyfile("""
        import sys

        def state():
            mpu = getattr(sys.modules.get("megatron.core"), "mpu", None)
            return mpu, getattr(mpu, "get_context_parallel_rank", None)

        BEFORE = state()

        def test_uses(mpu_stand_in):
            from megatron.core import mpu
            assert mpu is mpu_stand_in and mpu.get_context_parallel_world_size() == 1
            mpu.get_context_parallel_rank = lambda: 5

        def test_after():
            assert state() == BEFORE
    """)
    pytester.runpytest_inprocess().assert_outcomes(passed=2)


@in_a_new_process
def test_compat_installs_cp_1_and_changes_the_module_in_place():
    from rl_testing import compat

    assert reported_cp() == (1, 0)
    from megatron.core import mpu as held

    compat.stub_megatron_in_worker(4, 2)
    assert sys.modules["megatron.core"].mpu is held
    assert reported_cp() == (4, 2)
    with megatron_stand_in():
        assert reported_cp() == (1, 0)
    assert reported_cp() == (4, 2)


@in_a_new_process
def test_an_imported_megatron_is_kept(small_megatron):
    from megatron.core import parallel_state

    from rl_testing import compat

    with megatron_stand_in(2, 1) as mpu:
        assert mpu is parallel_state
        assert reported_cp() == (2, 1)
    assert reported_cp() == (0, 0)
    with pytest.raises(RuntimeError, match="call stub_megatron_in_worker first"):
        compat.cp_chunk_response_tensor(torch.ones(2), 4, 2)
    compat.stub_megatron_in_worker(2, 1)
    assert parallel_state.get_context_parallel_rank() == 1


@pytest.mark.parametrize(
    "statement",
    [
        "from megatron.core import parallel_state",
        "from megatron.core.models import parallel_state",
        "import megatron.core.parallel_state as parallel_state",
        "from megatron.core import SIZE, parallel_state",
    ],
)
@in_a_new_process
def test_compat_gives_way_to_a_later_import_of_megatron(small_megatron, statement):
    from rl_testing import compat

    compat.stub_megatron_in_worker(2, 1)
    from megatron.core import mpu as held

    names = {}
    exec(statement, names)
    assert names["parallel_state"] is sys.modules["megatron.core"].mpu
    assert held.REAL
    assert reported_cp() == (2, 1)
    held.get_context_parallel_rank = lambda: 0
    assert reported_cp() == (2, 0)
    compat.stub_megatron_in_worker(4, 3)
    assert held.get_context_parallel_rank() == 3


@in_a_new_process
def test_chunks_follow_the_zigzag():
    from rl_testing import compat

    def scored(total, response, cp_size, cp_rank):
        compat.stub_megatron_in_worker(cp_size, cp_rank)
        tokens = torch.arange(total - response, total)
        return compat.cp_chunk_response_tensor(tokens, total, response).tolist()

    assert [scored(12, 8, 2, rank) for rank in range(2)] == [[10, 11], [4, 5, 6, 7, 8, 9]]
    assert [scored(10, 2, 2, rank) for rank in range(2)] == [[], [8, 9]]
    for cp_size in (1, 2, 3, 4):
        for total in range(1, 20):
            padded = torch.arange(total + -total % (2 * cp_size)).chunk(2 * cp_size)
            for response in range(total):
                for rank in range(cp_size):
                    following = (torch.cat([padded[rank], padded[-1 - rank]]) + 1).tolist()
                    expected = [t for t in following if total - response <= t < total]
                    assert scored(total, response, cp_size, rank) == expected
    with pytest.raises(ValueError, match="x has 3 entries"):
        compat.cp_chunk_response_tensor(torch.ones(3), 12, 8)


def pick_port():
    from rl_testing import compat

    return compat.free_port()


def four_rollout_report(port):
    from rl_testing import compat

    rank = int(os.environ["RANK"])
    group = compat.init_worker_process_group(rank, 4, port)
    assert compat.init_worker_process_group(rank, 4, port) is group
    with pytest.raises(RuntimeError, match=f"already rank {rank} of 4"):
        compat.init_worker_process_group(0, 1, port)
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    compat.stub_megatron_in_worker(2, rank % 2)
    samples = zip(
        compat.FOUR_ROLLOUT_X_VALUES,
        compat.FOUR_ROLLOUT_TOTAL_LENGTHS,
        compat.FOUR_ROLLOUT_RESPONSE_LENGTHS,
        strict=True,
    )
    report = sum(
        compat.cp_chunk_response_tensor(torch.tensor(x), total, response).sum() / response
        for x, total, response in list(samples)[rank // 2 :: 2]
    )
    dist.all_reduce(report, group=group)
    return report.item() / 4, compat.FOUR_ROLLOUT_EXPECTED_REPORT


def test_the_four_rollout_check_through_compats_own_group():
    (port,) = run_ranks(pick_port, 1)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", port))
    assert run_ranks(four_rollout_report, 4, args=(port,), backend=None) == [(1249.875,) * 2] * 4


def test_without_megatron_auto_is_the_stand_in_and_real_skips(tmp_path, monkeypatch, pytester):
    (tmp_path / "megatron.py").touch()  # Hides the installed package.
    monkeypatch.syspath_prepend(tmp_path)
    pytester.makepyfile("""
        import pytest

        @pytest.mark.ranks(cp=2, megatron="auto")
        def test_auto(rank):
            from megatron.core import mpu
            assert mpu.get_context_parallel_rank() == rank.global_rank
            assert not hasattr(mpu, "initialize_model_parallel")

        @pytest.mark.ranks(cp=2, megatron="real")
        def test_real():
            assert False
    """)
    pytester.runpytest_inprocess().assert_outcomes(passed=1, skipped=1)
