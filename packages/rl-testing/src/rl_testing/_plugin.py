"""The pytest plugin. Loading it must not import torch."""

import inspect
import unittest
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import pytest

from rl_testing._failures import RankError
from rl_testing._launch import gpu_shortage, run_layout
from rl_testing._layout import Layout, Rank, as_layout, check_count, layout_grid
from rl_testing._stand_in import megatron_is_installed, megatron_stand_in

_GRID_OPTIONS = ("dp", "tp", "cp", "pp", "max_ranks")
_LAUNCH_OPTIONS = ("timeout", "backend", "preload", "check_collectives", "megatron")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda(count=1): skip unless this many GPUs are visible")
    config.addinivalue_line(
        "markers",
        f"ranks(*layouts, {', '.join(_GRID_OPTIONS + _LAUNCH_OPTIONS)}): "
        "run the test on every rank of each layout; the `rank` fixture tells it which",
    )


def _layouts(mark: pytest.Mark) -> list[Layout]:
    if unknown := mark.kwargs.keys() - {*_GRID_OPTIONS, *_LAUNCH_OPTIONS}:
        known = ", ".join(_GRID_OPTIONS + _LAUNCH_OPTIONS)
        raise TypeError(f"the ranks marker has no option {min(unknown)!r}; it has {known}")
    grid = {name: mark.kwargs[name] for name in _GRID_OPTIONS if name in mark.kwargs}
    if bool(grid) == bool(mark.args):
        raise TypeError(
            "the ranks marker takes either rank counts and Layouts, or sizes for dp, tp, cp and pp"
        )
    if grid:
        return layout_grid(**grid)
    listed = [x for arg in mark.args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    if not listed:
        raise ValueError("the ranks marker got an empty list of layouts")
    return [as_layout(layout) for layout in listed]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    mark = metafunc.definition.get_closest_marker("ranks")
    if mark is None:
        return
    try:
        layouts = _layouts(mark)
    except (TypeError, ValueError):
        return  # Reported at this test's setup, so that the rest of its module still runs.
    if len(layouts) > 1:
        if "rank_layout" not in metafunc.fixturenames:
            metafunc.fixturenames.append("rank_layout")
        metafunc.parametrize("rank_layout", layouts, ids=str)


def _layout_of(item: pytest.Item) -> Layout:
    mark = item.get_closest_marker("ranks")
    if mark is None:
        pytest.fail("this fixture needs @pytest.mark.ranks on the test", pytrace=False)
    layouts = _layouts(mark)
    callspec = getattr(item, "callspec", None)
    chosen = callspec.params.get("rank_layout") if callspec else None
    if chosen in layouts:
        return chosen
    if chosen is not None or len(layouts) > 1:
        raise ValueError("a ranks marker added after collection must be alone, with one layout")
    return layouts[0]


def pytest_runtest_setup(item: pytest.Item) -> None:
    for cuda in item.iter_markers("cuda"):
        _require_gpus(*cuda.args, **cuda.kwargs)
    mark = item.get_closest_marker("ranks")
    if mark is None:
        return
    if (
        not isinstance(item, pytest.Function)
        or isinstance(item.instance, unittest.TestCase)
        or inspect.iscoroutinefunction(item.obj)
        or inspect.isasyncgenfunction(item.obj)
    ):
        raise TypeError("the ranks marker needs a plain test: not async, and not in a TestCase")
    layout = _layout_of(item)
    if mark.kwargs.get("backend") == "nccl":
        _require_gpus(layout.world_size)
    if mark.kwargs.get("megatron") == "real" and not megatron_is_installed():
        _skip("needs megatron-core, which is not installed")


def _require_gpus(count: int = 1) -> None:
    check_count("the cuda marker's count", count)
    if shortage := gpu_shortage(count):
        _skip(shortage)


def _skip(reason: str) -> NoReturn:
    raise pytest.skip.Exception(reason, _use_item_location=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    run_layout(
        _run_test,
        _layout_of(pyfuncitem),
        args=(pyfuncitem.obj,),
        kwargs={name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames},
        **{name: mark.kwargs[name] for name in _LAUNCH_OPTIONS if name in mark.kwargs},
    )
    return True


def _run_test(rank: Rank, test: Callable[..., object], /, **fixtures: Any) -> None:
    result = test(
        **{k: rank if isinstance(v, _RankPlaceholder) else v for k, v in fixtures.items()}
    )
    if result is not None:
        raise TypeError(f"a test must return None, not {type(result).__name__}; use assert")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Any:
    report = yield
    if (
        report.failed
        and call.excinfo is not None
        and call.excinfo.errisinstance(RankError)
        and item.get_closest_marker("ranks")
    ):
        # The ranks' tracebacks are in the message; the caller's holds only pytest's own frames.
        report.longrepr = call.excinfo.getrepr(style="value", chain=False)
    return report


class _RankPlaceholder:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"rank.{name} exists only in the test's body: fixtures run once, before the ranks "
            "start, and can ask for `rank_layout`"
        )


@pytest.fixture
def rank_layout(request: pytest.FixtureRequest) -> Layout:
    """The layout that a test marked `ranks` runs at."""
    return _layout_of(request.node)


@pytest.fixture
def rank(rank_layout: Layout) -> object:
    """In the body of a test marked `ranks`: this rank's coordinates and groups."""
    return _RankPlaceholder()


@pytest.fixture
def mpu_stand_in() -> Iterator[ModuleType]:
    """`megatron.core.mpu`, reporting CP 1 until the test ends."""
    with megatron_stand_in() as mpu:
        yield mpu
