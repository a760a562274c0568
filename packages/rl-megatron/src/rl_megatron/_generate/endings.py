"""Finds the few drawn tokens at which an answer may end, so that the rules see only those."""

import functools
from typing import Any

import numpy as np

from rl_megatron._generate.answers import Lanes
from rl_megatron._generate.interface import StopReason
from rl_megatron._generate.rules import RequestRules
from rl_megatron._generate.step import Ints

_REMEMBERED = 1 << 18


class Endings:
    """Decoding each answer's tail after every token would cost more than the rest of a step."""

    def __init__(self, rules: RequestRules, tokenizer: Any) -> None:
        self._rules = rules
        self._tokenizer = tokenizer
        self._ends = np.array(sorted(rules.ends), np.int64)
        self._may_complete = functools.lru_cache(_REMEMBERED)(self._could_complete)

    def possible(self, table: Lanes, lanes: Ints, positions: Ints, tokens: Ints) -> np.ndarray:
        """Which of these drawn tokens `reason` must look at."""
        possible = (tokens[:, None] == self._ends).any(1) | (positions + 1 == table.limit[lanes])
        rows = np.flatnonzero(table.has_stop_strings[lanes])
        if len(rows):
            answers = table.answers
            stops = [answers[lane].request.stop for lane in lanes[rows].tolist()]
            possible[rows] |= list(map(self._may_complete, stops, tokens[rows].tolist()))
        return possible

    def reason(self, table: Lanes, lane: int, position: int) -> StopReason | None:
        tokens: Any = table.tokens[lane, : position + 1]  # a list of it all would be slow to make
        return self._rules.stop_reason(table.answers[lane].request, tokens)

    def _could_complete(self, stops: tuple[str, ...], token: int) -> bool:
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        alone = decode([token])
        if "\ufffd" in alone:  # part of a character, which cannot be told from its text
            return True
        # After another token it may read differently: with a space before it, say.
        texts = {alone, decode([token, token])[len(alone) :]}
        return any(
            stop in text or any(stop.endswith(text[:size]) for size in range(1, len(stop)))
            for stop in stops
            for text in texts
        )
