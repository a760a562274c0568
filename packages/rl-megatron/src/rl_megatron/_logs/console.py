"""A step's line on the terminal: what tells whether the run is healthy, and the time left."""

import itertools
import statistics
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._logs.loggers import Episodes, Logger, write

_SHOWN = {
    "reward": "reward {:.3f}",
    "drawn_reward": "before filtering {:.3f}",
    "drawn_prompts": "prompts drawn {:.0f}",
    "eval_reward": "eval_reward {:.3f}",
    "loss": "loss {:.4f}",
    "eval_loss": "eval_loss {:.4f}",
    "teacher_kl": "teacher_kl {:.4f}",
    "equal_groups": "equal groups {:.0%}",
    "turns": "turns {:.2f}",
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


def say(text: str) -> None:
    """Print a line once, whichever ranks call this."""
    if dist.get_rank() == 0:
        write(text)


class Console(Logger):
    def __init__(self, config: TrainerConfig) -> None:
        self._algorithm = algorithm = config.algorithm
        self._steps = config.steps if isinstance(config, RunConfig) else 0
        self._seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        # A policy-gradient loss is near 0 however the run goes, and one step never clips.
        self._hidden = {"loss"} if algorithm.name != "sft" else set()
        if algorithm.epochs * algorithm.mini_batches == 1:
            self._hidden.add("clip_fraction")
        if isinstance(config, RunConfig) and config.sampling.group_size == 1:
            self._hidden.add("equal_groups")

    def log(self, metrics: Mapping[str, float], episodes: Episodes) -> None:
        names = [name for name in _SHOWN if name in metrics and name not in self._hidden]
        line = ", ".join(
            [*(_SHOWN[name].format(metrics[name]) for name in names), self._times(metrics)]
        )
        for text in (line, *self._remarks(metrics)):
            write(f"step {metrics['step']}: {text}")
        firsts: dict[object, Mapping[str, Any]] = {}
        for episode in episodes:
            firsts.setdefault(episode["group_index"], episode)
        for episode in list(firsts.values())[:2]:
            prompt, reward = episode["prompt"], episode.get("reward")
            asked = _short(prompt if isinstance(prompt, str) else prompt[-1]["content"])
            scored = "" if reward is None else f" (reward {reward:g})"
            write(f"    {' -> '.join([asked, *map(_short, _replies(episode))])}{scored}")

    def _times(self, metrics: Mapping[str, float]) -> str:
        seconds = metrics.get("step_seconds", metrics["update_seconds"])
        self._seconds.append(seconds + metrics.get("save_seconds", 0.0))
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
            cause = (
                ", as each group's rewards are equal" if metrics.get("equal_groups") == 1 else ""
            )
            yield f"every advantage is 0{cause}, so there was nothing to learn from"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _replies(episode: Mapping[str, Any]) -> list[str]:
    """The last few messages from the model's first turn on."""
    messages = episode.get("messages", ())
    later = itertools.dropwhile(lambda message: message["role"] != "assistant", messages)
    return [message["content"] for message in later][-3:] or [episode["response"]]


def _short(text: str) -> str:
    line = " ".join(text.split())
    return repr(line if len(line) <= 70 else line[:67] + "...")
