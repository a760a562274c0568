"""Signs that a run has gone wrong, even where its reward looks fine."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rl_megatron._config import RunConfig

Row = Mapping[str, float]

_WINDOW = 3  # steps that are averaged, as one small batch may be odd by chance
_NEARLY_ALL = 0.9
_COLLAPSE = 0.1  # of the entropy at the run's start
_GAP_JUMP = 10  # times the usual gap
_GAP_FLOOR = 0.01  # below this, a jump is only rounding
_GAP_STEPS = 50


@dataclass
class Symptom:
    """What was said when a sign first showed, and the steps that had it."""

    text: str
    first_step: int
    last_step: int


class Health:
    """Reads a run's rows of `metrics.jsonl` in order, and tells of each sign once."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._symptoms: dict[str, Symptom] = {}
        self._recent: deque[Row] = deque(maxlen=_WINDOW)
        self._first_entropy: float | None = None
        self._full_reward = config.eval_pass_reward
        # By lag, since off-policy answers are rightly further from the trainer than fresh ones.
        self._gaps: dict[float, deque[float]] = defaultdict(lambda: deque(maxlen=_GAP_STEPS))

    def observe(self, row: Row, best_reward: float = -math.inf) -> list[str]:
        """Take a step's metrics and its best episode's reward. Returns what has newly started."""
        if "truncated" not in row:  # nothing was sampled
            return []
        if not row.get("lr"):  # the policy took no step, and its entropy of 0 means nothing
            row = {name: value for name, value in row.items() if name != "entropy"}
        self._recent.append(row)
        self._full_reward = max(self._full_reward, best_reward)
        step = int(row["step"])
        started = []
        for name, text in (*self._of_answers(), *self._of_entropy(row), *self._of_gap(row)):
            if name not in self._symptoms:
                self._symptoms[name] = Symptom(text, step, step)
                started.append(text)
            self._symptoms[name].last_step = step
        return started

    def summary(self) -> Iterator[str]:
        """Each sign that the run has had, and whether it lasts."""
        for symptom in self._symptoms.values():
            lasts = symptom.last_step == self._recent[-1]["step"]
            until = "the end" if lasts else f"step {symptom.last_step}"
            yield f"from step {symptom.first_step} to {until}: {symptom.text}"

    def why_equal(self, row: Row) -> str:
        """Tells a hard or an easy batch from a collapse. All three have groups of equal rewards."""
        if self._is_solved(row.get("reward", math.nan)):
            return "every answer is right, so these prompts are too easy"
        if row.get("identical_groups", 0) >= _NEARLY_ALL:
            return "each group's answers are the same text, so the policy has stopped exploring"
        return "the answers still vary, so the batch is too hard, or the reward cannot rank them"

    def _of_answers(self) -> Iterator[tuple[str, str]]:
        if (share := self._mean("truncated")) >= _NEARLY_ALL:
            yield (
                "truncated",
                f"{share:.0%} of answers are cut off at sampling.max_new_tokens "
                f"({self._config.sampling.max_new_tokens}), so the reward sees unfinished text",
            )
        share = self._mean("identical_groups")
        if share >= _NEARLY_ALL and not self._is_solved(self._mean("reward")):
            yield (
                "identical",
                f"in {share:.0%} of groups all answers are the same text, though the task is not "
                "solved, so there is nothing to compare; lower the learning rate or raise the "
                "temperature",
            )
        calls = self._mean("tool_calls")
        if self._config.data.tools is not None and calls <= self._mean("tool_errors"):
            cause = "every call was malformed or failed" if calls else "the model makes none"
            yield (
                "tools",
                f"no tool call has worked: {cause}, so any reward was won without the tools",
            )

    def _of_entropy(self, row: Row) -> Iterator[tuple[str, str]]:
        if "entropy" not in row:
            return
        if self._first_entropy is None:
            self._first_entropy = row["entropy"]
        entropy = self._mean("entropy")
        # A policy that has solved its task is rightly sure of its answers.
        if entropy < _COLLAPSE * self._first_entropy and not self._is_solved(self._mean("reward")):
            yield (
                "entropy",
                f"entropy has collapsed from {self._first_entropy:.3f} to {entropy:.3f}, though "
                "the task is not solved; lower the learning rate, or set algorithm.entropy_coef "
                "or algorithm.kl_coef",
            )

    def _of_gap(self, row: Row) -> Iterator[tuple[str, str]]:
        if (gap := row.get("sampler_gap")) is None:
            return
        earlier = self._gaps[row.get("lag", 0)]
        floor = 0 if self._config.exact else _GAP_FLOOR
        if earlier and gap > max(floor, _GAP_JUMP * (usual := statistics.median(earlier))):
            yield (
                "gap",
                f"sampler_gap has jumped from {usual:.2g} to {gap:.2g}, so the answers come from "
                "another policy than the one that is trained",
            )
        earlier.append(gap)

    def _mean(self, name: str) -> float:
        """Over the recent steps. NaN, which fails every comparison, if none has the metric."""
        values = [row[name] for row in self._recent if row.get(name) is not None]
        return statistics.fmean(values) if values else math.nan

    def _is_solved(self, reward: float) -> bool:
        return reward >= self._full_reward - (1 - _NEARLY_ALL) * abs(self._full_reward)
