"""The answers on their way, and the arrays that hold those that are running."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_megatron._generate.interface import Request
from rl_megatron._generate.pages import Place, pages_for
from rl_megatron._generate.prompts import PromptInput
from rl_megatron._generate.step import Floats, Ints

NO_LANE = -1


@dataclass(eq=False)
class PendingAnswer:
    """An answer on its way. While it has a lane, its tokens are in the `Lanes`.

    Attributes:
        name: The rank that asked for it, and its number there.
        tokens, log_probs: What had been drawn when it last left its lane.
        kept_ids: What top-p and top-k kept at each token, as int32, if this rank needs that.
        awaited: The places in the prefix cache that it is about to fill.
        snapshots: The lengths at which its recurrent state is worth keeping for others.
        guesses: What the model's multi-token head expects next.
    """

    name: tuple[int, int]
    request: Request
    prompt: PromptInput
    seed: int
    kept_ids: list[bytes] | None = None
    tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    log_probs: Floats = field(default_factory=lambda: np.zeros(0, np.float32))
    lane: int = NO_LANE
    is_given_up: bool = False
    awaited: list[Place] = field(default_factory=list)
    snapshots: list[int] = field(default_factory=list)
    guesses: list[int] | None = None

    def keys(self) -> Ints:
        return np.concatenate([self.prompt.keys, self.tokens])


@dataclass(frozen=True)
class PackedIds(Sequence[Sequence[int]]):
    """An answer's `kept_ids`. Making and holding a list for each token would slow every step."""

    rows: list[bytes]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[list[int]]:
        return (memoryview(row).cast("i").tolist() for row in self.rows)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(PackedIds(self.rows[at]))
        return memoryview(self.rows[at]).cast("i").tolist()


class Lanes:
    """The running answers as arrays with a row, or lane, for each, so a step handles all at once.

    Attributes:
        tokens, log_probs: By index in the sequence, which starts with the prompt.
        length: How many tokens are certain. A draft may follow them.
        stored: How many the cache holds.
        limit: The length at which the answer ends.
        pages, page_count: The page table.
        shift: From a drawn token's index to its position.
        own_state: The slot to which a step writes the recurrent state.
        state: The slot that has the state after `stored` tokens: that one, or one more it holds.
        is_busy: It is in a step whose result has not come yet.
        is_prefilling: It has not drawn since it got its lane.
        stop_hash: Equal for equal stop strings, and 0 for none.
    """

    def __init__(self, size: int) -> None:
        def column(dtype: type = np.int64) -> np.ndarray:
            return np.zeros(size, dtype)

        self.answers: dict[int, PendingAnswer] = {}
        self.tokens = np.zeros((0, 0), np.int32)
        self.log_probs = np.zeros((0, 0), np.float32)
        self.pages = np.zeros((0, 0), np.int32)
        self.length = column()
        self.stored = column()
        self.limit = column()
        self.page_count = column()
        self.shift = column()
        self.own_state = column()
        self.state = column()
        self.seed = column()
        self.top_k = column()
        self.top_p = column(np.float64)
        self.temperature = column(np.float64)
        self.is_busy = column(bool)
        self.is_prefilling = column(bool)
        self.stop_hash = column()
        self.lists_kept_ids = column(bool)
        self._is_used = column(bool)
        self._arrival = column()
        self._arrivals = 0
        self._free = list(reversed(range(size)))

    def ready(self) -> Ints:
        """The lanes that can take a step, oldest first."""
        lanes = np.flatnonzero(self._is_used & ~self.is_busy)
        return lanes[self._arrival[lanes].argsort()]

    def enter(self, answer: PendingAnswer, keys: Ints) -> int:
        """Give it a lane, as yet without pages."""
        lane = answer.lane = self._free.pop()
        self.answers[lane] = answer
        request = answer.request
        prompt = len(request.prompt)
        limit = prompt + request.max_new_tokens
        self._widen(lane + 1, limit)
        # Keys are ids unless some are negative, and copying an array is far faster than a list.
        self.tokens[lane, : len(keys)] = keys
        if keys.min() < 0:
            self.tokens[lane, :prompt] = request.prompt
        self.log_probs[lane, prompt : len(keys)] = answer.log_probs
        self.length[lane] = len(keys)
        self.limit[lane] = limit
        self.page_count[lane] = 0
        positions = answer.prompt.positions
        self.shift[lane] = 0 if positions is None else positions.max() + 1 - prompt
        self.seed[lane] = answer.seed
        self.top_k[lane] = request.top_k or 0
        self.top_p[lane] = request.top_p
        self.temperature[lane] = request.temperature
        self.stop_hash[lane] = hash(request.stop) | 1 if request.stop else 0
        self.lists_kept_ids[lane] = answer.kept_ids is not None
        self.is_prefilling[lane] = self._is_used[lane] = True
        self._arrival[lane] = self._arrivals
        self._arrivals += 1
        return lane

    def leave(self, lane: int) -> PendingAnswer:
        answer = self.answers.pop(lane)
        drawn = slice(len(answer.request.prompt), self.length[lane])
        answer.tokens = self.tokens[lane, drawn].copy()
        answer.log_probs = self.log_probs[lane, drawn].copy()
        answer.lane = NO_LANE
        self._is_used[lane] = self.is_prefilling[lane] = False
        self._free.append(lane)
        return answer

    def add_pages(self, lane: int, pages: list[int]) -> None:
        count = self.page_count[lane]
        self.pages[lane, count : count + len(pages)] = pages
        self.page_count[lane] = count + len(pages)

    def page_table(self, lane: int) -> list[int]:
        return self.pages[lane, : self.page_count[lane]].tolist()

    def _widen(self, lanes: int, tokens: int) -> None:
        """The tables grow as needed, since `batch_size` times the context may be vast."""
        old = self.tokens.shape
        if lanes <= old[0] and tokens <= old[1]:
            return
        lanes = old[0] if lanes <= old[0] else min(2 * lanes, len(self.length))
        tokens = old[1] if tokens <= old[1] else tokens * 5 // 4
        self.tokens = _enlarged(self.tokens, lanes, tokens)
        self.log_probs = _enlarged(self.log_probs, lanes, tokens)
        self.pages = _enlarged(self.pages, lanes, pages_for(tokens))


def _enlarged(table: np.ndarray, rows: int, columns: int) -> np.ndarray:
    larger = np.zeros((rows, columns), table.dtype)
    larger[: table.shape[0], : table.shape[1]] = table
    return larger
