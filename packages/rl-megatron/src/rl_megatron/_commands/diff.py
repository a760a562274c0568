"""`diff`: the settings in which two runs differ, and where their results first do."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rl_envs.support import escaped
from rl_megatron._commands.plot import read_curves
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import dotted_settings, resolve, stored_settings
from rl_megatron._data.sample import is_finite
from rl_megatron._errors import InputError
from rl_megatron._logs.metrics import depends_on_machine

Row = dict[str, Any]

# A step's stages in their order, each with its fields in `samples.jsonl`.
_STAGES = {
    "the prompts": ("prompt", "label"),
    "the answers": ("response", "messages"),
    "the rewards": ("reward", "rewards", "overlong_penalty"),
}
_SAMPLER = "the sampler's log-probabilities, kept ids or routing"
_OF_UPDATE = ("grad_norm", "lr", "weights_digest", "weights_order_digest")
_SHOWN_CHARACTERS = 100


class Divergence(NamedTuple):
    """The first thing in which two runs differ, and its value in each."""

    stage: str
    what: str
    values: tuple[Any, Any]


class _LoggedRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.expanduser()
        if not (folder / "metrics.jsonl").is_file():
            raise InputError(f"{folder}: there is no metrics.jsonl, so it is not a run's folder")
        self.settings = stored_settings(path := folder / "resolved.toml")
        if not self.settings:
            raise InputError(f"{path}: missing, or not valid TOML")
        with suppress(InputError):  # fills in the keys that an earlier release lacked
            kind = RunConfig if "steps" in self.settings else TrainerConfig
            self.settings = dotted_settings(resolve(kind, path, {}))
        self.metrics: dict[float, dict[str, float]] = {}
        for name, curve in read_curves(folder / "metrics.jsonl").items():
            for step, value in curve.items():
                self.metrics.setdefault(step, {})[name] = value
        self._steps = itertools.groupby(_rows(folder / "samples.jsonl"), lambda row: row["step"])
        self._step = -math.inf
        self._episodes: list[Row] = []
        self.unseen_step: float | None = None  # the first that was made, and has no episodes

    def episodes(self, step: float) -> list[Row]:
        """Steps must be asked for in order: the file is read once, and may be huge."""
        while self._step < step:
            self._step, rows = next(self._steps, (math.inf, ()))
            self._episodes = list(rows)
        if self._step != step and self.unseen_step is None and "grad_norm" in self.metrics[step]:
            self.unseen_step = step
        return self._episodes if self._step == step else []


def diff_runs(first: Path, second: Path) -> bool:
    """Print the comparison, and return whether the runs agree in all the steps that both made."""
    a, b = _LoggedRun(first), _LoggedRun(second)
    keys = [key for key in a.settings | b.settings if key != "out"]
    changed = [key for key in keys if a.settings.get(key) != b.settings.get(key)]
    print("settings that differ:" if changed else "the settings are the same")
    for key in changed:
        values = (
            json.dumps(run.settings[key]) if key in run.settings else "unset" for run in (a, b)
        )
        print(escaped(f"  {key}: {' | '.join(values)}"))
    steps = sorted(a.metrics.keys() & b.metrics.keys())
    if not (made := [step for step in steps if "grad_norm" in a.metrics[step] | b.metrics[step]]):
        raise InputError(f"{first} and {second} have no step in common")
    has_told_of_evaluation = False
    for step in steps:
        if divergence := _in_training(a, b, step):
            _tell(f"the runs part at step {step:.0f}, in {divergence.stage}", divergence, a, b)
            break
        held_out = [name for name in a.metrics[step] if name.startswith("eval_")]
        if not has_told_of_evaluation and (found := _in_metrics("", held_out, a, b, step)):
            _tell(f"the evaluations differ at step {step:.0f}", found, a, b)
            has_told_of_evaluation = True
    else:
        print(f"the runs agree in all the steps that both made, {made[0]:.0f} to {made[-1]:.0f}")
    for run in (a, b):
        if run.unseen_step is not None:
            print(
                escaped(f"{run.folder} logs no episodes of step {run.unseen_step:.0f} to compare")
            )
    if not (a.settings.get("exact") and b.settings.get("exact")):
        print("not both are exact, so rounding alone may part them, and no weights are compared")
    elif not all("weights_order_digest" in run.metrics[made[-1]] for run in (a, b)):
        print("an earlier release logged no digest of groups, the sampler or the weights' order")
    return divergence is None


def _in_training(a: _LoggedRun, b: _LoggedRun, step: float) -> Divergence | None:
    episodes = a.episodes(step), b.episodes(step)
    if all(episodes) and (found := _in_episodes(*episodes)):
        if found.stage == "the prompts" and "drawn_prompts" in a.metrics[step] | b.metrics[step]:
            why = "dynamic sampling chose them by their answers' rewards, which may be the cause"
            return found._replace(what=f"{found.what} ({why})")
        return found
    stage = "the answers' token ids or masks" if all(episodes) else "the samples"
    of_samples = ["samples_digest", "response_length", "trained_tokens"]
    others = [name for name in a.metrics[step] if not name.startswith("eval_")]
    return (
        _in_metrics(stage, of_samples, a, b, step)
        or _in_metrics("the groups", ["groups_digest"], a, b, step)
        or _in_metrics(_SAMPLER, ["sampler_digest"], a, b, step)
        or _in_metrics("the rewards", ["reward"], a, b, step)
        or _in_metrics("the update", [*_OF_UPDATE, *others], a, b, step)
    )


def _in_episodes(ours: Sequence[Row], theirs: Sequence[Row]) -> Divergence | None:
    for stage, fields in _STAGES.items():
        unit = "episode"
        sides = [ours, theirs]
        if stage == "the prompts":  # once for each group, whose size is a matter of the answers
            unit = "group"
            sides = [list({row.get("group_index"): row for row in rows}.values()) for rows in sides]
        for index, (one, other) in enumerate(zip(*sides, strict=False)):
            for name in fields:
                values = one.get(name), other.get(name)
                if values[0] != values[1] and repr(values[0]) != repr(values[1]):  # as of NaNs
                    return Divergence(stage, f"the {name} of {unit} {index}", values)
        if len(sides[0]) != len(sides[1]):
            return Divergence(stage, f"the number of {unit}s", (len(sides[0]), len(sides[1])))
    return None


def _in_metrics(
    stage: str, names: Sequence[str], a: _LoggedRun, b: _LoggedRun, step: float
) -> Divergence | None:
    for name in names:
        one, other = a.metrics[step].get(name), b.metrics[step].get(name)
        if one is None or other is None or depends_on_machine(name):
            continue
        if one != other and not (math.isnan(one) and math.isnan(other)):
            return Divergence(stage, name, (one, other))
    return None


def _tell(heading: str, divergence: Divergence, a: _LoggedRun, b: _LoggedRun) -> None:
    print(escaped(f"{heading}: {divergence.what}"))
    texts = [repr(value) for value in divergence.values]
    alike = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, *texts)))
    start = max(0, alike - _SHOWN_CHARACTERS // 2)
    for run, text in zip((a, b), texts, strict=True):
        end = start + _SHOWN_CHARACTERS
        excerpt = "..." * bool(start) + text[start:end] + "..." * (len(text) > end)
        print(escaped(f"  {run.folder}: {excerpt}"))


def _rows(path: Path) -> Iterator[Row]:
    """Its own lines, less any half of one that a live or killed run has left at the end."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line) if line.strip() else None
                except (RecursionError, ValueError) as error:
                    if not line.endswith("\n"):
                        return
                    raise InputError(f"{path}:{number}: not valid JSON: {error}") from None
                if isinstance(row, dict) and "step" in row:  # any other line is the user's
                    if not is_finite(row["step"]):
                        raise InputError(f"{path}:{number}: step must be a number")
                    yield row
    except FileNotFoundError:
        return  # `step` writes none
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
