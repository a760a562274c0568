"""Draw the curves of one or more runs."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_envs.support import escaped
from rl_megatron._errors import InputError, listed
from rl_megatron._logs.curves import (
    Curve,
    Panel,
    named_panels,
    read_curves,
    run_names,
    usual_panels,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_DASHES = ("-", "--", ":", "-.")
_MOST_NAMED_SOURCES = 10  # as many as there are colours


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
    chosen = named_panels(curves, metrics) if metrics else usual_panels(curves)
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
    names = [_as_label(name) for name in run_names(paths)]
    legend_columns = max(1, min(len(names), int(width / (0.7 + 0.085 * max(map(len, names))))))
    height = 2.9 * rows + 0.25 * math.ceil(len(names) / legend_columns) + 0.2
    figure = Figure(figsize=(width, height), layout="constrained")
    styles: list[dict[str, Any]] = [
        {"color": f"C{n % 10}", "linestyle": _DASHES[n // 10 % 4]} for n in range(len(paths))
    ]
    for index, panel in enumerate(chosen):
        shared = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, columns, index + 1, sharex=shared)
        if any(panel.metrics.values()):
            _draw_sources(axes, panel, dict(zip(names, curves, strict=True)))
        else:
            [metric] = panel.metrics
            for run, style in zip(curves, styles, strict=True):
                if metric in run:
                    _draw_curve(axes, run[metric], panel.window, style)
        if panel.window > 1:
            axes.set_title(f"mean of {panel.window} steps", loc="right", fontsize=8, color="gray")
        axes.set_title(panel.title, loc="left", fontsize=11, parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, names, loc="outside upper center", ncols=legend_columns, frameon=False)
    return figure


def _as_label(name: str) -> str:
    """A dollar sign would start a formula."""
    return escaped(name).replace("$", r"\$")


def _draw_sources(axes: "Axes", panel: Panel, runs: dict[str, dict[str, Curve]]) -> None:
    """Here the colour tells the source and the dashes the run, so the panel has its own legend."""
    from matplotlib.lines import Line2D

    # By name, so that a source has one colour in every panel.
    sources = sorted(panel.metrics.items(), key=lambda item: item[1])
    colours = {source: f"C{9 - n % 10}" for n, (_, source) in enumerate(sources)}
    dashes = {name: _DASHES[n % len(_DASHES)] for n, name in enumerate(runs)}
    for metric, source in sources:
        for name, run in runs.items():
            if metric in run:
                style = {"color": colours[source], "linestyle": dashes[name]}
                _draw_curve(axes, run[metric], panel.window, style)
    if len(sources) <= _MOST_NAMED_SOURCES:
        keys = [(Line2D([], [], color=c), _as_label(source)) for source, c in colours.items()]
        if len(runs) > 1:
            keys += [(Line2D([], [], color="black", ls=d), name) for name, d in dashes.items()]
        axes.legend(*zip(*keys, strict=True), fontsize=8, framealpha=0.6)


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
