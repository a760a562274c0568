"""Signs that a run has gone wrong, even where its reward looks fine."""

import itertools
import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rl_megatron._config.sources import TURN_KEYS
from rl_megatron._data.sample import is_finite
from rl_megatron._logs.metrics import sources_of

Row = Mapping[str, float]

_WINDOW = 3  # steps that are averaged, as one small batch may be odd by chance
_NEARLY_ALL = 0.9
_COLLAPSE = 0.1  # of the entropy at the run's start
_GAP_JUMP = 10  # times the usual gap
_GAP_FLOOR = 0.01  # below this, a jump is only rounding
_GAP_STEPS = 50
_LIMIT = "sampling.max_new_tokens"


@dataclass
class Symptom:
    """What was said when a sign first showed, and the steps that had it."""

    text: str
    spans: list[list[int]] = field(default_factory=list)  # the first and last step of each stretch


class Health:
    """Reads a run's rows of `metrics.jsonl` in order, and tells of each sign once.

    It goes by those rows and the settings alone, so a resumed run and a report find what the
    console did. The settings have dotted keys, and may be those of an earlier release.

    Attributes:
        symptoms: By the metric that shows each.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.symptoms: dict[str, Symptom] = {}
        self._settings = settings
        self._recent: deque[Row] = deque(maxlen=_WINDOW)
        self._first_entropy: float | None = None
        self._full_reward = settings.get("eval_pass_reward", 1.0)
        # By lag, since off-policy answers are rightly further from the trainer than fresh ones.
        self._gaps: dict[float, deque[float]] = defaultdict(lambda: deque(maxlen=_GAP_STEPS))

    def observe(self, metrics: Mapping[str, Any]) -> list[str]:
        """Take a step's metrics, and return the signs that have newly started."""
        # A NaN of the live run is a null in its file, and both must count alike.
        row = {name: value for name, value in metrics.items() if is_finite(value)}
        if "truncated" not in row:  # nothing was sampled
            return []
        if not row.get("lr"):  # the policy took no step, and its entropy of 0 means nothing
            row.pop("entropy", None)
        self._recent.append(row)
        self._full_reward = max(self._full_reward, row.get("best_reward", -math.inf))
        step = int(row["step"])
        started = []
        signs = self._of_answers(), self._of_sources(row), self._of_entropy(row), self._of_gap(row)
        for metric, text in itertools.chain(*signs):
            if metric not in self.symptoms:
                self.symptoms[metric] = Symptom(text)
                started.append(text)
            spans = self.symptoms[metric].spans
            if spans and spans[-1][1] == step - 1:
                spans[-1][1] = step
            else:
                spans.append([step, step])
        return started

    def summary(self) -> Iterator[str]:
        """Each sign that the run has had, and whether it lasts."""
        for symptom in self.symptoms.values():
            yield f"{self.when(symptom)}: {symptom.text}"

    def when(self, symptom: Symptom) -> str:
        first = symptom.spans[0][0]
        last = symptom.spans[-1][1]
        until = "the end" if last == self._recent[-1]["step"] else f"step {last}"
        count = sum(end - start + 1 for start, end in symptom.spans)
        share = f", in {count} of those steps" if len(symptom.spans) > 1 else ""
        return f"from step {first} to {until}{share}"

    def why_equal(self, row: Row) -> str:
        """Tells a hard or an easy batch from a collapse. All three have groups of equal rewards."""
        if self._is_solved(row.get("reward", math.nan)):
            return "the answers are right, so these prompts are too easy"
        if row.get("identical_groups", 0) >= _NEARLY_ALL:
            return "each group's answers are the same text, so the policy has stopped exploring"
        if self._is_solved(row.get("best_reward", math.nan)):
            return "some prompts are always solved, and the others never"
        return "the answers still vary, so the batch is too hard, or the reward cannot rank them"

    def _of_answers(self) -> Iterator[tuple[str, str]]:
        is_one_limit = not any(re.fullmatch(r"data\..+\.max_new_tokens", k) for k in self._settings)
        if text := self._cut_off("", _LIMIT if is_one_limit else "their max_new_tokens"):
            yield "truncated", text
        share = self._mean("identical_groups")
        if share >= _NEARLY_ALL and not self._has_solved_the_task():
            yield (
                "identical_groups",
                f"in {share:.0%} of groups all answers are the same text, though the task is not "
                "solved, so there is nothing to compare; lower the learning rate or raise the "
                "temperature",
            )
        if has_tools(self._settings) and (text := self._no_call_worked("")):
            yield "tool_calls", text

    def _of_sources(self, row: Row) -> Iterator[tuple[str, str]]:
        """A small source can fail wholly, and hardly move the whole run's means."""
        for name in sources_of("source/*/truncated", row).values():
            prefix = f"source/{name}/"
            # A source may have one prompt in a step, so it gets the whole window.
            if sum(f"{prefix}truncated" in one for one in self._recent) < _WINDOW:
                continue
            # A name may go on with a `data_source`. What holds for all of it is told only there.
            source, slash, _ = name.partition("/")
            wholes = ["", f"source/{source}/"] if slash else [""]
            keys = f"data.sources.{source}."
            limit = f"{keys}max_new_tokens"
            text = self._cut_off(prefix, limit if limit in self._settings else _LIMIT)
            if text and not any(self._cut_off(whole, limit) for whole in wholes):
                yield f"{prefix}truncated", f"in the source {name!r}, {text}"
            # A source's own environment or agent replaces the tools of `[data]`.
            own = [key for key in TURN_KEYS if keys + key in self._settings]
            if "tools" in own or (not own and "data.tools" in self._settings):
                text = self._no_call_worked(prefix)
                if text and not any(map(self._no_call_worked, wholes)):
                    yield f"{prefix}tool_calls", f"in the source {name!r}, {text}"

    def _cut_off(self, prefix: str, limit: str) -> str | None:
        if (share := self._mean(f"{prefix}truncated")) >= _NEARLY_ALL:
            tokens = f" ({self._settings[limit]})" if limit in self._settings else ""
            return (
                f"{share:.0%} of answers are cut off at {limit}{tokens}, so the reward sees "
                "unfinished text"
            )
        return None

    def _no_call_worked(self, prefix: str) -> str | None:
        if (calls := self._mean(f"{prefix}tool_calls")) <= self._mean(f"{prefix}tool_errors"):
            cause = "every call was malformed or failed" if calls else "the model makes none"
            return f"no tool call has worked: {cause}, so any reward was won without the tools"
        return None

    def _of_entropy(self, row: Row) -> Iterator[tuple[str, str]]:
        if "entropy" not in row:
            return
        if self._first_entropy is None:
            self._first_entropy = row["entropy"]
        entropy = self._mean("entropy")
        # A policy that has solved its task is rightly sure of its answers.
        if entropy < _COLLAPSE * self._first_entropy and not self._has_solved_the_task():
            yield (
                "entropy",
                f"entropy has collapsed from {self._first_entropy:.3f} to {entropy:.3f}, though "
                "the task is not solved; lower the learning rate, or set algorithm.entropy_coef "
                "or algorithm.kl_coef",
            )

    def _of_gap(self, row: Row) -> Iterator[tuple[str, str]]:
        lag = row.get("lag", 0)
        # In partial rollouts the gap follows whichever old tokens a step happens to have.
        if (gap := row.get("sampler_gap")) is None or row.get("staleness_max", lag) > lag:
            return
        earlier = self._gaps[lag]
        floor = 0 if self._settings.get("exact") and not lag else _GAP_FLOOR
        if earlier and gap > max(floor, _GAP_JUMP * (usual := statistics.median(earlier))):
            yield (
                "sampler_gap",
                f"sampler_gap has jumped from {usual:.2g} to {gap:.2g}, so the answers come from "
                "another policy than the one that is trained",
            )
            # A gap that stays must not become the usual one. With a lag it may, since there it
            # rightly grows with the updates, as during a warm-up.
            if not lag:
                return
        earlier.append(gap)

    def _mean(self, name: str) -> float:
        """Over the recent steps. NaN, which fails every comparison, if none has the metric."""
        values = [row[name] for row in self._recent if name in row]
        return statistics.fmean(values) if values else math.nan

    def _has_solved_the_task(self) -> bool:
        # The mean trails a reward that rises fast, so the latest step counts too.
        latest = self._recent[-1].get("reward", math.nan)
        return self._is_solved(latest) or self._is_solved(self._mean("reward"))

    def _is_solved(self, reward: float) -> bool:
        return reward >= self._full_reward - (1 - _NEARLY_ALL) * abs(self._full_reward)


def has_tools(settings: Mapping[str, Any]) -> bool:
    """Whether the run, or any of its sources, gives the model tools."""
    return any(re.fullmatch(r"data\.(sources\..+\.)?tools", key) for key in settings)
