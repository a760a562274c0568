"""Episodes on one line each, since reading answers is how people find a cheat."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rl_megatron._logs.loggers import Episodes

Episode = Mapping[str, Any]  # a row of `samples.jsonl`

_HELD_OUT_PROMPTS = 4
_WIDTH = 70


def best_and_worst(episodes: Episodes) -> list[str]:
    """A step's two extremes, or its first episode if the rewards do not rank them."""
    scored = [one for one in episodes if one.get("reward") is not None]
    if len({one["reward"] for one in scored}) < 2:
        return [f"{_question(one)} -> {_answer(one)}" for one in (scored or episodes)[:1]]
    best = max(scored, key=lambda one: one["reward"])
    worst = min(scored, key=lambda one: one["reward"])
    return [
        f"best:  {_question(best)} -> {_answer(best)}",
        f"worst: {_question(worst)} -> {_answer(worst)}",
    ]


def first_answers(episodes: Iterable[Episode]) -> Episodes:
    """One for each of the first prompts. They are not picked, so they cannot flatter the run."""
    groups = itertools.groupby(episodes, lambda one: one["group_index"])
    return [next(group) for _, group in itertools.islice(groups, _HELD_OUT_PROMPTS)]


def before_and_after(evaluations: Mapping[int, Episodes]) -> Iterator[str]:
    """Each prompt, with its answer at each of these steps."""
    for episodes in zip(*evaluations.values(), strict=False):
        questions = [_question(one) for one in episodes]
        for at, (step, episode) in enumerate(zip(evaluations, episodes, strict=True)):
            if not at or questions[at] != questions[at - 1]:  # a resume may have changed the file
                yield questions[at]
            yield f"    step {step}: {_answer(episode)}"


def _question(episode: Episode) -> str:
    prompt = episode["prompt"]
    return _short(prompt if isinstance(prompt, str) else prompt[-1].get("content"))


def _answer(episode: Episode) -> str:
    """The last few messages from the model's first turn on, and how they were judged."""
    messages = episode.get("messages", ())
    later = itertools.dropwhile(lambda message: message["role"] != "assistant", messages)
    replies = [message.get("content") for message in later][-3:] or [episode["response"]]
    notes = [] if episode.get("reward") is None else [f"reward {episode['reward']:g}"]
    if episode.get("truncated"):
        notes.append("cut off")
    return " -> ".join(map(_short, replies)) + (f" ({', '.join(notes)})" if notes else "")


def _short(text: object) -> str:
    """Both ends are kept, as the question or the final answer often comes last."""
    line = " ".join(str(text or "").split())
    if len(line) > _WIDTH:
        line = f"{line[: _WIDTH // 2 - 3]} ... {line[-(_WIDTH // 2 - 2) :]}"
    return repr(line)  # which also escapes a terminal's control codes
