"""Asserts that a function's results do not depend on the layout."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rl_testing._failures import RankError
from rl_testing._launch import run_layout
from rl_testing._layout import Layout, as_layout

_MAX_LISTED = 10


def assert_invariant(
    fn: Callable[..., Any],
    layouts: Iterable[Layout | int],
    *,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> None:
    """Run `fn(rank)` at each layout, and assert that all results agree with the first layout's.

    A result is a tensor, an array or a plain value, or dicts, lists, tuples and dataclasses of
    them. Values are matched by their place in it. A rank may leave out a value, or give None, if
    another rank of its layout has it; all ranks that have it must agree.

    Args:
        exact: Compare bits.
        rtol, atol: Allow `abs(value - reference) <= atol + rtol * abs(reference)`. With neither,
            each dtype has the tolerances of `torch.testing.assert_close`; with one, the other is 0.
        options: Passed to `run_layout`.
    """
    __tracebackhide__ = True
    from rl_testing._comparing import Tolerance, describe_difference

    tolerance = Tolerance(exact, rtol, atol)
    grid = [as_layout(layout) for layout in layouts]
    if len(grid) < 2:
        raise ValueError(f"it takes at least two layouts to compare, not {len(grid)}")
    reference: dict[str, tuple[int, Any]] = {}
    for layout in grid:
        try:
            results = run_layout(fn, layout, **options)
        except RankError as error:
            raise RankError(f"at layout {layout}: {error}", error.rank) from None
        values = [
            (name, rank, value)
            for rank, result in enumerate(results)
            for name, value in _leaves("result", result)
        ]
        if not reference:
            for name, rank, value in values:
                reference.setdefault(name, (rank, value))
        if not reference:
            raise AssertionError(f"no rank of layout {layout} returned anything to compare")
        names = {name for name, _, _ in values}
        problems = {name: f"{name} is missing" for name in reference if name not in names}
        for name, rank, value in values:
            if name not in reference:
                problems.setdefault(name, f"{name} on rank {rank} is not in the reference")
            elif name not in problems:
                source, expected = reference[name]
                if difference := describe_difference(value, expected, tolerance):
                    where = f"{name} on rank {rank}, against the reference's rank {source}"
                    problems[name] = f"{where}: {difference}"
        if problems:
            lines = list(problems.values())
            if len(lines) > _MAX_LISTED:
                lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
            title = f"layout {layout} disagrees with the reference, layout {grid[0]}"
            raise AssertionError("\n  ".join([title, *lines]))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    children: Iterable[tuple[str, Any]]
    if isinstance(value, Mapping):
        children = ((f"[{key!r}]", item) for key, item in value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = ((f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value))
    elif isinstance(value, list | tuple):
        children = ((f"[{index}]", item) for index, item in enumerate(value))
    else:
        if value is not None:
            yield name, value
        return
    for suffix, child in children:
        yield from _leaves(name + suffix, child)
