"""A run's metrics as curves, and which of them are worth a panel in a plot or a report."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rl_envs.support import JsonRows, canonical, escaped, read_file
from rl_megatron._data.sample import is_finite
from rl_megatron._errors import InputError, listed, shown, suggestion
from rl_megatron._logs.metrics import sources_of

Curve = dict[float, float]
"""A metric's value at each step. NaN is a gap in the line."""

# What is drawn unless the user chooses. A star stands for each source's name.
_TITLES = {
    "eval_reward": "Held-out reward",
    "eval_loss": "Held-out loss",
    "eval_accuracy": "Held-out accuracy",
    "reward": "Training reward",
    "accuracy": "Training accuracy",
    "eval_reward/*": "Held-out reward by source",
    "eval_loss/*": "Held-out loss by source",
    "source/*/reward": "Training reward by source",
    "eval_margin": "Held-out margin",
    "margin": "Margin",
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
_SMOOTH_FROM = 60
_BEFORE = re.compile(r"^(eval_\w+)_before(?=/|$)")


class Panel(NamedTuple):
    """One chart. `metrics` has each metric with its source's name, which is empty for the whole."""

    title: str
    metrics: dict[str, str]
    window: int  # the number of steps in the moving mean


def read_curves(path: Path) -> dict[str, Curve]:
    """Each metric that has a number at some step. A step given twice keeps its last line."""
    steps: dict[float, dict[str, object]] = {}
    file = read_file(path)
    if file.format != "text":
        raise InputError(f"{file.name}: expected a run's folder or its metrics.jsonl")
    for source, row in JsonRows(file.name, _whole_lines(file.lines())):
        values = {_spelling(name): value for name, value in row.items()}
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


def by_step(curves: dict[str, Curve]) -> dict[float, dict[str, float]]:
    """Each step's metrics, in the order of the steps."""
    rows: dict[float, dict[str, float]] = {}
    for name, curve in curves.items():
        for step, value in curve.items():
            rows.setdefault(step, {})[name] = value
    return dict(sorted(rows.items()))


def _whole_lines(lines: list[str]) -> list[str]:
    """All but a last line that a live run is still writing."""
    try:
        list(JsonRows("", lines[-1:] if lines[-1].startswith("{") else []))
    except InputError:
        return lines[:-1]
    return lines


def _number(value: Any) -> float:
    return float(value) if is_finite(value) else math.nan


def _spelling(name: str) -> str:
    """What follows a slash is the user's name for a source or a reward, and stays as it is."""
    ours, slash, theirs = name.partition("/")
    return canonical(ours) + slash + theirs


def usual_panels(runs: Sequence[dict[str, Curve]]) -> list[Panel]:
    """The rewards, and the well-known metrics that moved. Failing those, every metric."""
    present = metric_names(runs)
    panels = []
    for pattern in _TITLES:
        metrics = sources_of(pattern, present)
        # One source's curve is the same as the whole run's.
        if len(metrics) > 1 if "*" in pattern else _is_telling(pattern, runs):
            panels.append(_panel(pattern, metrics, runs))
    return panels or named_panels(runs, present)


def named_panels(runs: Sequence[dict[str, Curve]], names: Sequence[str]) -> list[Panel]:
    """A panel for each name. One with a star, such as `source/*/reward`, has several metrics."""
    present = dict.fromkeys(metric_names(runs))
    panels = []
    for name in dict.fromkeys(map(_spelling, names)):
        if not (metrics := {name: ""} if name in present else sources_of(name, present)):
            raise InputError(
                f"no run has values of {name!r}{suggestion(name, present)}; "
                f"there are {listed(present)}"
            )
        panels.append(_panel(name, metrics, runs))
    return panels


def metric_names(runs: Sequence[dict[str, Curve]]) -> list[str]:
    return list(dict.fromkeys(metric for run in runs for metric in run))


def _panel(name: str, metrics: dict[str, str], runs: Sequence[dict[str, Curve]]) -> Panel:
    # One window for the panel, or a shorter run would look noisier than it is.
    longest = max(len(run.get(metric, ())) for run in runs for metric in metrics)
    is_smoothed = longest >= _SMOOTH_FROM and not name.startswith("eval_")
    window = longest // 40 * 2 + 1 if is_smoothed else 1
    return Panel(_TITLES.get(name, escaped(name)), metrics, window)


def _is_telling(metric: str, runs: Sequence[dict[str, Curve]]) -> bool:
    """Whether a metric moved, or says something by standing still."""
    values = [x for run in runs for x in run.get(metric, {}).values() if not math.isnan(x)]
    if not values:
        return False
    if metric in ("eval_reward", "eval_loss", "eval_accuracy", "reward", "accuracy"):
        return True
    if metric in _FAULTS:
        return max(values) > 0
    return max(values) - min(values) > (_ROUNDING if metric in _NEAR_ZERO else 0)


def run_names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    runs = [Path(os.path.abspath(path)) for path in paths]
    parts = [(run.parent if run.name == "metrics.jsonl" else run).parts for run in runs]
    depth = 1
    while len({run[-depth:] for run in parts}) < len(set(parts)):
        depth += 1
    return [os.path.join(*run[-depth:]) for run in parts]
