"""Draw the curves of one or more runs."""

import io
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_envs.support import JsonRows, canonical, escaped, read_file
from rl_megatron._data.sample import is_finite
from rl_megatron._errors import InputError, listed, shown, suggestion

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curve = dict[float, float]
"""A metric's value at each step. NaN is a gap in the line."""

_TITLES = {
    "eval_reward": "Held-out reward",
    "eval_loss": "Held-out loss",
    "reward": "Training reward",
    "teacher_kl": "KL to the teacher",
    "response_length": "Sampled tokens",
    "truncated": "Cut off",
    "equal_groups": "Groups with equal rewards",
    "identical_groups": "Groups with one text",
    "turns": "Turns",
    "tool_calls": "Tool calls",
    "tool_errors": "Tool errors",
    "loss": "Loss",
    "value_loss": "Value loss",
    "grad_norm": "Gradient norm",
    "entropy": "Entropy",
    "kl": "KL",
    "clip_fraction": "Clip fraction",
    "reference_kl": "KL to the reference",
    "sampler_gap": "Sampler's gap",
}
# A flat line of these is news too, unless it is at 0: every answer cut off, or every call failed.
_FAULTS = ("truncated", "equal_groups", "identical_groups", "tool_errors")
# These are often 0 but for rounding, which is not worth a panel.
_NEAR_ZERO = ("loss", "kl", "sampler_gap")
_ROUNDING = 1e-3
_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_SMOOTH_FROM = 60
_BEFORE = re.compile(r"^(eval_\w+)_before(?=/|$)")


def plot_runs(runs: Sequence[Path], out: Path, metrics: Sequence[str] | None = None) -> None:
    """Write a picture with a panel for each metric and a line for each run.

    A run is a folder that holds `metrics.jsonl`, or that file. Without `metrics`, the usual
    ones that moved are drawn.
    """
    out = Path(out)
    kind = out.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise InputError(f"{out}: the picture's name must end in one of {listed(_FORMATS)}")
    picture = io.BytesIO()
    draw_runs(runs, metrics).savefig(picture, format=kind, dpi=130)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(picture.getvalue())
    except OSError as error:
        raise InputError(f"{out}: cannot write the picture: {error.strerror}") from None


def draw_runs(runs: Sequence[Path], metrics: Sequence[str] | None = None) -> "Figure":
    if not runs:
        raise InputError("name at least one run to plot")
    paths = [run / "metrics.jsonl" if run.is_dir() else run for run in map(Path, runs)]
    curves = [read_curves(path) for path in paths]
    chosen = _choose(curves, metrics)
    try:
        from matplotlib.figure import Figure
        from matplotlib.lines import Line2D
    except ImportError as error:
        raise InputError(
            f"plotting needs matplotlib ({error}); install rl-megatron's `plot` extra, "
            "or run `pip install matplotlib`"
        ) from None

    columns = 2 if len(chosen) == 4 else min(len(chosen), 3)
    rows = math.ceil(len(chosen) / columns)
    width = max(4.0 * columns, 6.0)
    # A dollar sign would start a formula.
    names = [escaped(name).replace("$", r"\$") for name in _names(paths)]
    legend_columns = max(1, min(len(names), int(width / (0.7 + 0.085 * max(map(len, names))))))
    height = 2.9 * rows + 0.25 * math.ceil(len(names) / legend_columns) + 0.2
    figure = Figure(figsize=(width, height), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{n % 10}", "linestyle": ("-", "--", ":", "-.")[n // 10 % 4]}
        for n in range(len(paths))
    ]
    for index, metric in enumerate(chosen):
        shared = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=shared)
        # One window for the panel, or a shorter run would look noisier than it is.
        longest = max(len(run.get(metric, ())) for run in curves)
        is_smoothed = longest >= _SMOOTH_FROM and not metric.startswith("eval_")
        window = longest // 40 * 2 + 1 if is_smoothed else 1
        for run, style in zip(curves, styles, strict=True):
            if metric in run:
                _draw_curve(axes, run[metric], window, style)
        if window > 1:
            axes.set_title(f"mean of {window} steps", loc="right", fontsize=8, color="gray")
        axes.set_title(
            _TITLES.get(metric, escaped(metric)), loc="left", fontsize=11, parse_math=False
        )
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, names, loc="outside upper center", ncols=legend_columns, frameon=False)
    return figure


def read_curves(path: Path) -> dict[str, Curve]:
    """Each metric that has a number at some step. A step given twice keeps its last line."""
    steps: dict[float, dict[str, object]] = {}
    file = read_file(path)
    if file.format != "text":
        raise InputError(f"{file.name}: expected a run's folder or its metrics.jsonl")
    for source, row in JsonRows(file.name, _whole_lines(file.lines())):
        values = {canonical(name): value for name, value in row.items()}
        step = values.pop("step", None)
        if math.isnan(_number(step)):
            raise InputError(f"{source}: step must be a number, not {shown(step)}")
        for name in [name for name in values if _BEFORE.match(name)]:
            if (before := values.pop(name)) is not None:
                steps.setdefault(step - 1, {}).setdefault(_BEFORE.sub(r"\1", name), before)
        for metric in _TITLES:
            if not isinstance(value := values.get(metric), int | float | None):
                raise InputError(f"{source}: {metric} must be a number, not {shown(value)}")
        steps[step] = values
    curves: dict[str, Curve] = {}
    for step in sorted(steps):
        for metric, value in steps[step].items():
            if isinstance(value, int | float):
                curves.setdefault(metric, {})[step] = _number(value)
    curves = {name: c for name, c in curves.items() if not all(map(math.isnan, c.values()))}
    if not curves:
        raise InputError(f"{file.name}: the run has no finished step yet")
    return curves


def _whole_lines(lines: list[str]) -> list[str]:
    """All but a last line that a live run is still writing."""
    try:
        list(JsonRows("", lines[-1:] if lines[-1].startswith("{") else []))
    except InputError:
        return lines[:-1]
    return lines


def _number(value: Any) -> float:
    return float(value) if is_finite(value) else math.nan


def _choose(runs: Sequence[dict[str, Curve]], metrics: Sequence[str] | None) -> list[str]:
    present = list(dict.fromkeys(metric for run in runs for metric in run))
    if not metrics:
        return [metric for metric in _TITLES if _is_telling(metric, runs)] or present
    chosen = list(dict.fromkeys(map(canonical, metrics)))
    for metric in chosen:
        if metric not in present:
            raise InputError(
                f"no run has values of {metric!r}{suggestion(metric, present)}; "
                f"there are {listed(present)}"
            )
    return chosen


def _is_telling(metric: str, runs: Sequence[dict[str, Curve]]) -> bool:
    """Whether a metric moved, or says something by standing still."""
    values = [x for run in runs for x in run.get(metric, {}).values() if not math.isnan(x)]
    if not values:
        return False
    if metric in ("eval_reward", "eval_loss", "reward"):
        return True
    if metric in _FAULTS:
        return max(values) > 0
    return max(values) - min(values) > (_ROUNDING if metric in _NEAR_ZERO else 0)


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    runs = [Path(os.path.abspath(path)) for path in paths]
    parts = [(run.parent if run.name == "metrics.jsonl" else run).parts for run in runs]
    depth = 1
    while len({run[-depth:] for run in parts}) < len(set(parts)):
        depth += 1
    return [os.path.join(*run[-depth:]) for run in parts]


def _draw_curve(axes: "Axes", curve: Curve, window: int, style: dict[str, Any]) -> None:
    steps, values = list(curve), list(curve.values())
    if window == 1 or len(steps) < window:
        marker = "o" if len(steps) <= 20 else None
        axes.plot(steps, values, marker=marker, markersize=3.5, **style)
        return
    import numpy

    axes.plot(steps, values, alpha=0.25, linewidth=0.8, **style)
    known = ~numpy.isnan(values)
    total = numpy.convolve(numpy.where(known, values, 0.0), numpy.ones(window), "same")
    count = numpy.convolve(known, numpy.ones(window), "same")
    axes.plot(steps, total / numpy.where(count > 0, count, math.nan), **style)
