"""The plugin, as its users meet it: through runs of pytest."""

import subprocess
import sys

import pytest
import torch.distributed as dist
from testing_helper import sum_of_ranks

from rl_testing import Layout, layout_grid

pytest_plugins = ["pytester"]


@pytest.mark.ranks(Layout(dp=2, tp=2), Layout(cp=2, pp=2))
def test_coordinates_agree_with_the_groups(rank, rank_layout):
    assert rank.layout == rank_layout
    assert (rank.global_rank, rank.device.type) == (dist.get_rank(), "cpu")
    for axis in ("dp", "tp", "cp", "pp"):
        group = getattr(rank, f"{axis}_group")
        assert group.rank() == getattr(rank, f"{axis}_rank")
        assert group.size() == getattr(rank_layout, axis)
    fast, slow = (
        (rank.tp_group, rank.dp_group) if rank_layout.tp > 1 else (rank.cp_group, rank.pp_group)
    )
    assert sum_of_ranks(fast) == [1, 1, 5, 5][rank.global_rank]
    assert sum_of_ranks(slow) == [2, 4, 2, 4][rank.global_rank]


def test_a_grid_is_the_product_of_its_axes():
    assert layout_grid(dp=[1, 2], cp=(1, 2, 2), tp=2, max_ranks=4) == [
        Layout(tp=2),
        Layout(tp=2, cp=2),
        Layout(tp=2, dp=2),
    ]
    with pytest.raises(ValueError, match="the grid is empty"):
        layout_grid(dp=4, max_ranks=2)
    with pytest.raises(ValueError, match="cp must be at least 1"):
        Layout(cp=0)


PASSING = """
import os, pytest

@pytest.fixture
def shared(tmp_path, rank_layout, scale):
    yield tmp_path
    written = sorted(path.name for path in tmp_path.iterdir())
    assert written == [str(r * scale) for r in range(rank_layout.world_size)]

@pytest.mark.parametrize("scale", [1, 3])
@pytest.mark.ranks(dp=[1, 2], cp=[1, 2], max_ranks=2)
def test_grid(rank, shared, scale):
    (shared / str(rank.global_rank * scale)).touch()

@pytest.mark.ranks(1, 2)
class TestInAClass:
    def test_without_the_fixture(self):
        assert "RANK" in os.environ

@pytest.mark.parametrize("n", [pytest.param(2, marks=pytest.mark.ranks(2))])
def test_marked_by_its_parameter(rank, n):
    assert rank.layout.world_size == n
"""

FAILING = """
import pytest

@pytest.mark.ranks(2)
def test_fails(rank):
    import torch.distributed as dist
    print("said by", rank.dp_rank)
    dist.barrier()
    rows = [f"{n}% of a row" for n in range(30)]
    assert rank.dp_rank == 0 or rows == [*rows[:20], "other", *rows[21:]]

@pytest.mark.ranks(2)
def test_never_reached():
    pass
"""


@pytest.fixture
def run(pytester):
    def run(source, *options):
        pytester.makepyfile(**{"some-dir/test_inner": source})
        return pytester.runpytest_inprocess("--strict-markers", "-ra", *options)

    return run


def test_grids_parameters_fixtures_and_classes(run):
    run(PASSING).assert_outcomes(passed=9)


def test_layouts_can_be_selected_by_name(run):
    result = run(PASSING, "-v", "-k", "cp2")
    result.assert_outcomes(passed=2, deselected=7)
    result.stdout.fnmatch_lines(["*test_grid[[]*dp1-tp1-cp2-pp1*PASSED*"])


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_a_failure_shows_values_and_labelled_output(run, mode):
    result = run(FAILING, "-x", f"--import-mode={mode}")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        [
            "rank 1 raised AssertionError: assert (1 == 0*",
            '*test_inner.py", line 9, in test_fails',
            "*- '20% of a row',",
            "*+ 'other',",
        ]
    )
    for rank in range(2):
        result.stdout.fnmatch_lines(["*Captured stdout call*", f"[[]rank {rank}] said by {rank}"])
    result.stdout.no_fnmatch_line("*pluggy/*")


def test_skips_and_expected_failures(run):
    result = run("""
        import pytest

        @pytest.mark.ranks(2)
        def test_skips_inside():
            pytest.importorskip("no_such_module")

        @pytest.mark.ranks(2)
        def test_xfails_inside():
            pytest.xfail("known")

        @pytest.mark.xfail(strict=True)
        @pytest.mark.ranks(2)
        def test_xfails(rank):
            assert rank.dp_rank == 0

        @pytest.mark.skipif(True, reason="marked")
        @pytest.mark.ranks(2)
        def test_skipped():
            assert False

        @pytest.mark.cuda(99)
        def test_needs_gpus():
            assert False

        @pytest.mark.ranks(64, backend="nccl")
        def test_needs_a_gpu_a_rank():
            assert False
    """)
    result.assert_outcomes(skipped=4, xfailed=2)
    result.stdout.fnmatch_lines_random(
        [
            "SKIPPED*test_inner.py*no_such_module*",
            "SKIPPED*test_inner.py*needs 99 CUDA GPU(s), found *",
            "SKIPPED*test_inner.py*needs 64 CUDA GPU(s), found *",
        ]
    )


def test_misuse_is_named(run):
    result = run("""
        import threading, unittest, pytest

        @pytest.fixture
        def lock():
            return threading.Lock()

        @pytest.fixture
        def too_early(rank):
            return rank.cp_rank

        @pytest.mark.ranks(1)
        def test_unpicklable_fixture(lock): pass

        @pytest.mark.ranks(1)
        def test_returns(): return False

        @pytest.mark.ranks(1)
        def test_fixture_uses_rank(too_early): pass

        @pytest.mark.ranks(cpp=2)
        def test_typo(): pass

        @pytest.mark.ranks
        def test_no_size(): pass

        def test_no_marker(rank): pass

        @pytest.mark.ranks(1)
        async def test_async(): pass

        @pytest.mark.ranks(2)
        class TestOld(unittest.TestCase):
            def test_case(self): pass
    """)
    result.assert_outcomes(failed=2, errors=6)
    result.stdout.fnmatch_lines_random(
        [
            "*argument 'lock' cannot be pickled*",
            "*a test must return None*",
            "*rank.cp_rank exists only in the test's body*",
            "*has no option 'cpp'*",
            "*takes either rank counts*",
            "*needs @pytest.mark.ranks*",
            "*needs a plain test*",
        ]
    )


def test_xdist(pytester):
    pytest.importorskip("xdist")
    pytester.makepyfile(PASSING + FAILING)
    # Both workers collect, and must agree on the ids. One runs, which saves a fork server.
    result = pytester.runpytest_subprocess("-n2", "--dist=loadfile")
    result.assert_outcomes(passed=10, failed=1)
    result.stdout.fnmatch_lines(["rank 1 raised AssertionError*", "[[]rank 1] said by 1"])


def test_loading_the_plugin_imports_neither_torch_nor_megatron(pytester):
    pytester.makepyfile("""
        import sys

        def test_modules(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("rl_testing")
            assert not {"torch", "megatron"} & sys.modules.keys()
    """)
    subprocess.run([sys.executable, "-m", "pytest"], check=True)
