"""Finds the few drawn tokens at which an answer may end, so that the rules see only those."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_megatron._generate.answers import Lanes
from rl_megatron._generate.interface import StopReason
from rl_megatron._generate.rules import RequestRules
from rl_megatron._generate.step import Ints

_REMEMBERED = 64  # sets of stop strings
_UNKNOWN, _NO, _YES = range(3)


class Endings:
    """Decoding each answer's tail after every token would cost more than the rest of a step."""

    def __init__(self, rules: RequestRules, tokenizer: Any) -> None:
        self._rules = rules
        self._tokenizer = tokenizer
        self._ends = np.array(sorted(rules.ends), np.int64)
        # For some stop strings, whether each id can complete one. It is filled as ids are drawn.
        self._verdicts = functools.lru_cache(_REMEMBERED)(
            lambda stops: np.full(rules.vocab_size, _UNKNOWN, np.int8)
        )

    def possible(self, table: Lanes, lanes: Ints, positions: Ints, tokens: Ints) -> np.ndarray:
        """Which of these drawn tokens `reason` must look at."""
        possible = (tokens == self._ends[:, None]).any(0) | (positions + 1 == table.limit[lanes])
        hashes = table.stop_hash[lanes]
        for stop_hash in np.unique(hashes[hashes != 0]) if hashes.any() else ():
            rows = np.flatnonzero(hashes == stop_hash)
            stops = table.answers[lanes[rows[0]]].request.stop
            possible[rows] |= self.may_complete(stops, tokens[rows])
        return possible

    def may_complete(self, stops: Sequence[str], tokens: Ints) -> np.ndarray:
        verdicts = self._verdicts(tuple(stops))
        for token in set(tokens[verdicts[tokens] == _UNKNOWN].tolist()):
            verdicts[token] = _YES if self._can_complete(stops, token) else _NO
        return verdicts[tokens] == _YES

    def reason(self, table: Lanes, lane: int, position: int) -> StopReason | None:
        tokens: Any = table.tokens[lane, : position + 1]  # a list of it all would be slow to make
        return self._rules.stop_reason(table.answers[lane].request, tokens)

    def _can_complete(self, stops: Sequence[str], token: int) -> bool:
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        twice = decode([token, token])
        # Most tokens have no stop string's last character, and decoding is what takes the time.
        if twice and "\ufffd" not in twice and not any(stop[-1] in twice for stop in stops):
            return False
        alone = decode([token])
        if "\ufffd" in alone and not all(stop.isascii() for stop in stops):
            return True  # it has part of a character, which its text does not tell
        # After another token it may read differently: with a space before it, say.
        texts = {alone, twice[len(alone) :]}
        return any(
            stop in text or any(stop.endswith(text[:size]) for size in range(1, len(stop)))
            for stop in stops
            for text in texts
        )
