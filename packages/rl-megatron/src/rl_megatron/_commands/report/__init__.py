"""`report`: one page with the curves, warnings, settings and episodes of some runs."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_envs.support import escaped
from rl_megatron._commands.report.choice import held_out_episodes, training_episodes
from rl_megatron._commands.report.document import Document, check_replaceable
from rl_megatron._commands.report.packing import Pack, Room
from rl_megatron._config.files import stored_settings
from rl_megatron._errors import InputError
from rl_megatron._files import replace_text, writing
from rl_megatron._logs.curves import (
    Curve,
    by_step,
    metric_names,
    named_panels,
    read_curves,
    run_names,
    usual_panels,
)
from rl_megatron._logs.health import Health
from rl_megatron._logs.metrics import over_sources

# The file, and the text that it unpacks over all runs. Both are set by the time it takes to open.
PAGE_BYTES = 14_000_000
TEXT_BYTES = 20_000_000

_HELD_OUT_SHARE = 0.25  # at most; training's episodes get whatever is left
_MOST_POINTS = 500_000  # over all curves
_MOST_POINTS_OF_A_CURVE = 2_000


class _ReportedRun:
    """What a run's folder holds, but for its episodes. None of the run's code is loaded."""

    def __init__(self, folder: Path) -> None:
        if not (folder / "metrics.jsonl").is_file():
            raise InputError(
                f"{escaped(str(folder))}: there is no metrics.jsonl, so it is not a run's folder, "
                "or the run has no finished step yet"
            )
        self.folder = folder
        self.curves = read_curves(folder / "metrics.jsonl")
        self.settings = stored_settings(folder / "resolved.toml")
        if not self.settings and (folder / "resolved.toml").exists():
            raise InputError(f"{escaped(str(folder / 'resolved.toml'))}: not valid TOML")
        rows = by_step(self.curves)
        self.first_step = min(rows)
        self.last_step = max(rows)
        self.health = Health(self.settings)
        for step, row in rows.items():
            self.health.observe({"step": step} | row)


def write_report(folders: Sequence[Path], out: Path) -> None:
    """Write a page that needs no server or network. It replaces only an earlier report."""
    out = Path(out).expanduser()
    check_replaceable(out)
    paths = [Path(folder).expanduser() for folder in folders]
    if not paths:
        raise InputError("name at least one run to report on")
    runs = [_ReportedRun(path) for path in {path.resolve(): path for path in paths}.values()]
    names = [escaped(name) for name in run_names([run.folder for run in runs])]
    document = Document(title=", ".join(names))
    document.add("overview", Pack.of(_overview(runs, names)))
    room = Room(packed=document.room_below(PAGE_BYTES), text=TEXT_BYTES)
    for index, run in enumerate(runs):
        share = room.times(1 / (len(runs) - index))
        held_out = Pack(share.times(_HELD_OUT_SHARE))
        note = held_out_episodes(run.folder / "eval_samples.jsonl", run.last_step, held_out)
        document.add(f"held-out-{index}", held_out, note)
        training = Pack(share.less(held_out))
        warned = [symptom.spans[0][0] for symptom in run.health.symptoms.values()]
        note = training_episodes(run.folder / "samples.jsonl", run.last_step, warned, training)
        document.add(f"training-{index}", training, note)
        room = room.less(held_out).less(training)
    check_replaceable(out)  # again, since reading a long run takes a while
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    replace_text(out.resolve(), document.html())


def _overview(runs: Sequence[_ReportedRun], names: Sequence[str]) -> dict[str, Any]:
    """All that the page shows above the episodes."""
    curves = [run.curves for run in runs]
    usual = usual_panels(curves)
    drawn = {metric for panel in usual for metric in panel.metrics}
    rest = [name for name in metric_names(curves) if name not in drawn]
    rest = [name for name in rest if not name.endswith("_digest")]
    others = named_panels(curves, sorted({over_sources(name)[0] for name in rest}))
    most_points = max(2, min(_MOST_POINTS_OF_A_CURVE, _MOST_POINTS // sum(map(len, curves))))
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "out")
    return {
        "runs": [_run_overview(*pair, most_points) for pair in zip(runs, names, strict=True)],
        "usualPanels": [panel._asdict() for panel in usual],
        "otherPanels": [panel._asdict() for panel in others],
        "settings": [[key, [_setting(run.settings, key) for run in runs]] for key in keys],
    }


def _run_overview(run: _ReportedRun, name: str, most_points: int) -> dict[str, Any]:
    warnings = [
        {"metric": metric, "when": run.health.when(one), "text": one.text, "spans": one.spans}
        for metric, one in run.health.symptoms.items()
    ]
    return {
        "name": name,
        "model": str(run.settings.get("model", "")),
        "algorithm": str(run.settings.get("algorithm.name", "")),
        "firstStep": run.first_step,
        "lastStep": run.last_step,
        "plannedSteps": run.settings.get("steps"),
        "warnings": warnings,
        "curves": {
            metric: _points(curve, most_points)
            for metric, curve in run.curves.items()
            if not metric.endswith("_digest")
        },
    }


def _points(curve: Curve, most: int) -> dict[str, Any]:
    """A curve that is too long has a mean for each `stride` steps, at the last of them."""
    stride = math.ceil(len(curve) / most)
    steps = list(curve)
    buckets = [steps[start : start + stride] for start in range(0, len(steps), stride)]
    values = []
    for bucket in buckets:
        known = [curve[step] for step in bucket if not math.isnan(curve[step])]
        values.append(float(f"{statistics.fmean(known):.6g}") if known else None)
    return {"steps": [bucket[-1] for bucket in buckets], "values": values, "stride": stride}


def _setting(settings: dict[str, Any], key: str) -> str | None:
    return json.dumps(settings[key], ensure_ascii=False, default=str) if key in settings else None
