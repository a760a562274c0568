"""What the terminal shows: a line for each step, a few episodes, and a closing summary."""

import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rl_envs.support import escaped
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.files import dotted_settings
from rl_megatron._dist.compiling import compile_seconds
from rl_megatron._errors import InputError
from rl_megatron._logs.excerpts import before_and_after, best_and_worst, first_answers
from rl_megatron._logs.health import Health, has_tools
from rl_megatron._logs.loggers import Episodes, Logger, write
from rl_megatron._logs.metrics import sources_of
from rl_megatron._logs.reading import logged_rows

_SHOWN = {
    "reward": "reward {:.3f}",
    "drawn_reward": "before filtering {:.3f}",
    "drawn_prompts": "prompts drawn {:.0f}",
    "rested_prompts": "rested {:.0f}",
    "eval_reward": "eval_reward {:.3f}",
    "loss": "loss {:.4f}",
    "eval_loss": "eval_loss {:.4f}",
    "accuracy": "accuracy {:.0%}",
    "eval_accuracy": "eval_accuracy {:.0%}",
    "margin": "margin {:.3f}",
    "eval_margin": "eval_margin {:.3f}",
    "teacher_kl": "teacher_kl {:.4f}",
    "equal_groups": "equal groups {:.0%}",
    "turns": "turns {:.2f}",
    "tool_calls": "tool calls {:.2f}",
    "tool_errors": "tool errors {:.2f}",
    "response_length": "length {:.0f}",
    "truncated": "truncated {:.0%}",
    "entropy": "entropy {:.3f}",
    "reference_kl": "reference_kl {:.4f}",
    "clip_fraction": "clipped {:.1%}",
    "value_loss": "value_loss {:.4f}",
    "grad_norm": "grad_norm {:.3g}",
    "peak_memory_gib": "{:.1f} GiB",
}
_RECENT_STEPS = 50
_BY_SOURCE = {
    "reward": "source/*/reward",
    "eval_reward": "eval_reward/*",
    "eval_loss": "eval_loss/*",
}
_MOST_SOURCES = 8


def say(text: str) -> None:
    """Print a line once, whichever ranks call this."""
    if dist.get_rank() == 0:
        write(text)


class Console(Logger):
    """`folder` has the logs of the steps before a resume, which the summary covers too."""

    def __init__(self, config: TrainerConfig, folder: Path | None = None) -> None:
        self._algorithm = algorithm = config.algorithm
        self._folder = folder
        self._steps = config.steps if isinstance(config, RunConfig) else 0
        settings = dotted_settings(config) if isinstance(config, RunConfig) else None
        self._health = None if settings is None else Health(settings)
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._last_step_compiled = False
        self._compile_seconds = compile_seconds()
        self._held_out: dict[int, Episodes] = {}  # a few of each evaluation, by step
        self._hidden = set()
        if algorithm.epochs * algorithm.mini_batches == 1:  # one optimizer step never clips
            self._hidden.add("clip_fraction")
        if isinstance(config, RunConfig) and config.sampling.group_size == 1:
            self._hidden.add("equal_groups")
        if settings is not None and not has_tools(settings):
            self._hidden |= {"tool_calls", "tool_errors"}

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        if not self._seconds and metrics["step"] > 1:
            self._recall(int(metrics["step"]))
        # A policy-gradient loss, which comes with a clip fraction, is near 0 however the run goes.
        hidden = self._hidden | ({"loss"} if "clip_fraction" in metrics else set())
        names = [name for name in _SHOWN if name in metrics and name not in hidden]
        line = ", ".join(
            [*(_SHOWN[name].format(metrics[name]) for name in names), self._times(metrics)]
        )
        started = self._health.observe(metrics) if self._health else ()
        warnings = [f"warning: {text}" for text in started]
        for text in (line, *_by_source(metrics), *self._remarks(metrics), *warnings):
            write(f"step {metrics['step']}: {text}")
        for text in best_and_worst(episodes):
            write(f"    {text}")

    def log_held_out(self, step: int, metrics: Mapping[str, float], episodes: Episodes) -> None:
        self._held_out[step] = first_answers(episodes)

    def close(self) -> None:
        if len(steps := sorted(step for step, some in self._held_out.items() if some)) > 1:
            write("held-out answers, before and after:")
            ends = {step: self._held_out[step] for step in (steps[0], steps[-1])}
            for text in before_and_after(ends):
                write(f"    {text}")
        for text in self._health.summary() if self._health else ():
            write(f"warning, {text}")

    def _recall(self, step: int) -> None:
        """Take in the steps before a resume, without telling of them again."""
        if self._folder is None or self._health is None:
            return
        for row in _rows(self._folder / "metrics.jsonl"):
            if row["step"] < step:
                self._health.observe(row)
        rows = _rows(self._folder / "eval_samples.jsonl")
        if earliest := next(itertools.groupby(rows, lambda row: row["step"]), None):
            self._held_out[earliest[0]] = first_answers(earliest[1])

    def _times(self, metrics: Mapping[str, float]) -> str:
        seconds = metrics.get("step_seconds", metrics["update_seconds"])
        compiling = compile_seconds() - self._compile_seconds
        self._compile_seconds += compiling
        # Such a step may also have waited for other ranks' kernels, so it counts only this once.
        if self._last_step_compiled:
            self._seconds.pop()
        self._last_step_compiled = compiling > 0
        self._seconds.append(max(seconds - compiling, 0.0) + metrics.get("save_seconds", 0.0))
        if (steps_left := self._steps - metrics["step"]) <= 0 or "step_seconds" not in metrics:
            return _duration(seconds)
        left = steps_left * statistics.fmean(self._seconds)
        return f"{_duration(seconds)}, {_duration(left)} left"

    def _remarks(self, metrics: Mapping[str, float]) -> Iterator[str]:
        if metrics["skipped"]:
            yield "the gradient was not finite, so its update was skipped"
        if not metrics["trained_tokens"]:
            yield "every token is masked, so nothing was trained"
        elif metrics["step"] <= self._algorithm.critic_warmup:
            yield "the critic is warming up, and the policy stays as it is"
        if metrics.get("masked_by_correction") == 1:
            yield (
                "the importance correction masked every token, so the rewards taught nothing; see "
                "sampler_gap, algorithm.correction_low and algorithm.correction_high"
            )
        if metrics.get("zero_advantages") == 1:
            if metrics.get("equal_groups") != 1:
                yield "every advantage is 0, so there was nothing to learn from"
            else:
                why = f": {self._health.why_equal(metrics)}" if self._health else ""
                yield f"every advantage is 0, as each group's rewards are equal{why}"


def _by_source(metrics: Mapping[str, float]) -> Iterator[str]:
    """A line for each main metric that is split between two or more sources."""
    for name, pattern in _BY_SOURCE.items():
        values = sorted((one, metrics[key]) for key, one in sources_of(pattern, metrics).items())
        if len(values) > 1:
            parts = [f"{escaped(one)} {value:.3f}" for one, value in values[:_MOST_SOURCES]]
            if len(values) > _MOST_SOURCES:
                parts.append(f"and {len(values) - _MOST_SOURCES} more")
            yield f"{name} by source: {', '.join(parts)}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """A log that was removed or edited only makes the summary shorter."""
    with suppress(InputError):
        yield from (row for _, row in logged_rows(path))
