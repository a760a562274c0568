"""An agent's stop strings, for generators that take them and for those that do not."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

from rl_envs._chat.vocabulary import Vocabulary
from rl_envs._episode import Answer


def first_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    return min(((text.find(stop), stop) for stop in stops if stop in text), default=None)


def until_stop(answer: Any, stops: Sequence[str], vocabulary: Vocabulary) -> Any:
    """The answer up to the token that completes a stop string."""
    tokens = list(map(int, answer.tokens))

    def has_stop(size: int) -> bool:
        return first_stop(vocabulary.decode(tokens[:size], skip_special=False), stops) is not None

    size = bisect.bisect_left(range(len(tokens)), True, key=has_stop)
    if size == len(tokens):
        return answer
    cut: dict[str, Any] = {"stop_reason": "stop"}
    for name in ("tokens", "log_probs", "kept_ids", "routed_experts"):
        if (values := getattr(answer, name, None)) is not None:
            cut[name] = values[: size - len(tokens)]
    if dataclasses.is_dataclass(answer) and hasattr(answer, "stop_reason"):
        return dataclasses.replace(answer, **cut)  # type: ignore[type-var]
    return Answer(**cut, version=getattr(answer, "version", None))


def tokens_before(text: str, tokens: list[int], vocabulary: Vocabulary) -> tuple[list[int], str]:
    """The most of the ids that spell a start of `text`, and the rest of that text."""
    size = len(tokens)
    while not text.startswith(start := vocabulary.decode(tokens[:size], skip_special=False)):
        size -= 1
    return tokens[:size], text[len(start) :]
