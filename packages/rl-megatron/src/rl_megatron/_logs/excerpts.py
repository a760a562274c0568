"""Episodes on one line each, since reading answers is how people find a cheat."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from rl_envs.support import escaped
from rl_megatron._logs.loggers import Episodes

Episode = Mapping[str, Any]  # a row of `samples.jsonl`
Message = Mapping[str, Any]
T = TypeVar("T")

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
    """One for each of the first prompts, from the sources in turn.

    They are not picked by their rewards, so they cannot flatter the run.
    """
    by_source: dict[object, list[Episode]] = {}
    for _, group in itertools.groupby(episodes, lambda one: one.get("group_index")):
        first = next(group)
        some = by_source.setdefault(source_of(first), [])
        if len(some) < _HELD_OUT_PROMPTS:
            some.append(first)
    return in_turn(by_source.values())[:_HELD_OUT_PROMPTS]


def source_of(episode: Episode) -> str:
    return str(episode.get("source") or episode.get("data_source") or "")


def in_turn(lists: Iterable[Iterable[T]]) -> list[T]:
    """The first of each list, then the second of each, and so on."""
    return [one for row in itertools.zip_longest(*lists) for one in row if one is not None]


def before_and_after(evaluations: Mapping[int, Episodes]) -> Iterator[str]:
    """Each prompt, with its answer at each of these steps."""
    for episodes in zip(*evaluations.values(), strict=False):
        questions = [_question(one) for one in episodes]
        for at, (step, episode) in enumerate(zip(evaluations, episodes, strict=True)):
            if not at or questions[at] != questions[at - 1]:  # a resume may have changed the file
                yield questions[at]
            yield f"    step {step}: {_answer(episode)}"


def conversation(episode: Episode) -> tuple[list[Message], int]:
    """All of an episode's messages, and the place of the model's first turn among them."""
    if not episode.get("messages"):
        opening = as_conversation(episode.get("prompt"), "user")
        return opening + as_conversation(episode.get("response"), "assistant"), len(opening)
    messages = as_conversation(episode["messages"], "user")
    replies = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    # A prompt's worked examples are assistant messages too, so count back from the end.
    if isinstance(turns := episode.get("turns"), int):
        replies = replies[max(len(replies) - turns, 0) :]
    return messages, replies[0] if replies else len(messages)


def as_conversation(value: Any, role: str) -> list[Message]:
    """Messages as they are, and anything else as one message with this role."""
    if isinstance(value, list | tuple) and all(isinstance(one, Mapping) for one in value):
        return list(value)
    return [] if value is None else [{"role": role, "content": value}]


def _question(episode: Episode) -> str:
    prompt = as_conversation(episode.get("prompt"), "user")
    source = f"[{escaped(str(name))}] " if (name := episode.get("source")) else ""
    return source + _short(prompt[-1].get("content") if prompt else "")


def _answer(episode: Episode) -> str:
    """The last few messages from the model's first turn on, and how they were judged."""
    messages, first_turn = conversation(episode)
    replies = [message.get("content") for message in messages[first_turn:]][-3:] or [""]
    notes = [] if episode.get("reward") is None else [f"reward {episode['reward']:g}"]
    if branches := episode.get("branches"):
        # An agent's messages are several conversations, end to end. Its reply closes the first.
        replies = [episode.get("response")]
        notes.append(f"{branches} branches")
    if episode.get("truncated"):
        notes.append("cut off")
    if episode.get("rejected") is not None:
        notes.append(f"rejected: {_short(episode['rejected'])}")
    return " -> ".join(map(_short, replies)) + (f" ({', '.join(notes)})" if notes else "")


def _short(text: object) -> str:
    """Both ends are kept, as the question or the final answer often comes last."""
    # A space at either end stays, since it may be why an answer was not paid.
    line = re.sub(r"\s+", " ", str(text or ""))
    if len(line) > _WIDTH:
        line = f"{line[: _WIDTH // 2 - 3]} ... {line[-(_WIDTH // 2 - 2) :]}"
    return repr(line)  # which also escapes a terminal's control codes
