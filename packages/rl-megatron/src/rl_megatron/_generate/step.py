"""What the scheduler asks of the model in one step, and what comes back. All is on the host."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.floating[Any]]

NO_STATE = -1


class CacheSize(NamedTuple):
    """How many pages of keys and values a cache has, and how many slots for recurrent states."""

    pages: int
    states: int = 0


class MediaPiece(NamedTuple):
    """A prompt's tokens from `first` on are the step's rows from `row` on, `count` of them."""

    media: Any
    first: int
    count: int  # type: ignore[assignment]  # hides tuple.count
    row: int


class EngineStep(NamedTuple):
    """One forward pass. Its tokens lie one sequence after another, and there may be none.

    Attributes:
        tokens: Their ids.
        positions: What the blocks see, `[tokens]`, or `[axes, tokens]` if a prompt has axes.
        starts, counts: Each sequence's first place in its pages, and its number of tokens.
        page_tables: `[sequences, pages]`. Entries past a sequence's end mean nothing.
        page_copies: `[copies, 2]`, from and to. They come before the pass.
        state_from: The slot whose recurrent state each sequence starts from, or `NO_STATE`.
        state_to: The slot that gets the state after each token, or `NO_STATE`.
        draw_rows: The tokens after which one is drawn. The fields below have an entry for each.
        draw_positions: The drawn token's index in its sequence. With the seed, it gives the noise.
        top_k: 0 keeps all.
        peer_tokens: Where EP spans model groups, the most `recorded_tokens` of any of their steps.
    """

    tokens: Ints
    positions: Ints
    starts: Ints
    counts: Ints
    page_tables: Ints
    page_copies: Ints
    state_from: Ints
    state_to: Ints
    media: list[MediaPiece]
    draw_rows: Ints
    seeds: Ints
    draw_positions: Ints
    temperature: Floats
    top_p: Floats
    top_k: Ints
    peer_tokens: int = 0


class Draws(NamedTuple):
    """What was drawn at each of a step's `draw_rows`.

    Attributes:
        kept_offsets, kept_ids: The ids that top-p and top-k kept, if any row used them.
        guesses: `[draws, ahead]`, from a model with a multi-token head: the ids that it expects
            after each drawn one. They become that answer's next draft.
    """

    tokens: Ints
    log_probs: Floats
    kept_offsets: Ints | None = None
    kept_ids: Ints | None = None
    guesses: Ints | None = None

    def packed(self) -> Ints:
        """As one array of int32, to send to the other pipeline stages."""
        bits = self.log_probs.astype(np.float32).view(np.int32)
        parts = [self.tokens, bits, self.kept_offsets, self.kept_ids, self.guesses]
        flat = [np.zeros(0, np.int32) if part is None else part.ravel() for part in parts]
        return np.concatenate([[len(part) for part in flat], *flat], dtype=np.int32)

    @classmethod
    def unpacked(cls, words: Ints) -> "Draws":
        sizes, rest = np.split(words, [len(cls._fields)])
        tokens, bits, offsets, kept_ids, guesses = np.split(rest, sizes.cumsum()[:-1])
        return cls(
            tokens,
            bits.view(np.float32),
            offsets if len(offsets) else None,
            kept_ids if len(offsets) else None,
            guesses.reshape(len(tokens), -1) if len(guesses) else None,
        )


NO_DRAWS = Draws(np.zeros(0, np.int64), np.zeros(0, np.float32))
