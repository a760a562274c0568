"""`diff`: the settings in which two runs differ, and where their results first do."""

import itertools
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rl_envs.support import escaped
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import dotted_settings, resolve, stored_settings
from rl_megatron._errors import InputError
from rl_megatron._logs.curves import by_step, read_curves
from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron._logs.reading import Row, logged_rows
from rl_megatron._run.chain import EVAL_DIGEST, STEP_DIGEST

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
    values: tuple[Any, Any] | None  # unless only digests of it are known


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
        self.metrics = by_step(read_curves(folder / "metrics.jsonl"))
        rows = (row for _, row in logged_rows(folder / "samples.jsonl"))
        self._steps = itertools.groupby(rows, lambda row: row["step"])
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
    if all(episodes) and (found := in_episodes(*episodes)):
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


def in_episodes(ours: Sequence[Row], theirs: Sequence[Row]) -> Divergence | None:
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
        # The chain also covers the earlier steps, and metrics that only one of the runs logs.
        is_chained = name in (STEP_DIGEST, EVAL_DIGEST)
        if one is None or other is None or is_chained or depends_on_machine(name):
            continue
        if one != other and not (math.isnan(one) and math.isnan(other)):
            return Divergence(stage, name, (one, other))
    return None


def _tell(heading: str, divergence: Divergence, a: _LoggedRun, b: _LoggedRun) -> None:
    print(describe(heading, divergence, (str(a.folder), str(b.folder))))


def describe(heading: str, divergence: Divergence, sides: tuple[str, str]) -> str:
    """With each side's value, cut to the place where they part."""
    lines = [f"{heading}: {divergence.what}"]
    if divergence.values is None:
        return escaped(lines[0])
    texts = [repr(value) for value in divergence.values]
    alike = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, *texts)))
    start = max(0, alike - _SHOWN_CHARACTERS // 2)
    for side, text in zip(sides, texts, strict=True):
        end = start + _SHOWN_CHARACTERS
        excerpt = "..." * bool(start) + text[start:end] + "..." * (len(text) > end)
        lines.append(f"  {side}: {excerpt}")
    return "\n".join(map(escaped, lines))
