"""One episode whose answers are drawn a round at a time."""

import asyncio
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_megatron._data.sample import plain
from rl_megatron._episodes.worker import PlayEpisode, as_generate
from rl_megatron._errors import InputError
from rl_megatron._generate.driver import GeneratorDriver
from rl_megatron._generate.interface import Answer, Request
from rl_megatron._generate.rules import ends_with_stop
from rl_megatron._store.unfinished import EpisodeRecord, Turn


class _Diverged(Exception):
    """An episode that is played again has not asked for what it asked the first time."""


class PausingEpisode:
    """Stands between an episode and the generator, and holds it up once its round's tokens are out.

    The environment or agent sees whole answers, and only waits longer for them.

    Args:
        like: What its requests have in common.
        record: Its turns so far, if it is resumed. They are answered from there, at no cost.

    Attributes:
        settled: Set while it needs nothing more of this round: it waits for the next, or is over.
        has_restarted: Whether it strayed from its record, and so began again.
    """

    def __init__(
        self,
        generator: GeneratorDriver,
        tokenizer: Any,
        like: Request,
        place: str,
        record: EpisodeRecord,
    ) -> None:
        self._generator = generator
        self._tokenizer = tokenizer
        self._like = like
        self._place = place
        self._turns = list(record.turns)
        self._was_over = record.is_over
        self._answered = 0  # of `_turns`
        self._tokens_left = 0.0
        self._round_began = asyncio.Event()
        # An agent's one call may ask for several answers. They are drawn in turn, in their order.
        self._in_turn = asyncio.Lock()
        self._asking: Sequence[int] = ()
        self.settled = asyncio.Event()
        self.is_over = False
        self.has_restarted = False

    def record(self) -> EpisodeRecord:
        return EpisodeRecord(tuple(self._turns), self.is_over)

    def begin_round(self, tokens: float) -> None:
        if not self.is_over:
            self._tokens_left = tokens
            self.settled.clear()
            self._round_began.set()

    async def drive(self, play: PlayEpisode) -> None:
        try:
            await play(as_generate(self, self._like))
            if self._answered < len(self._turns):
                raise _Diverged
        except _Diverged:
            self.has_restarted = True
            self._turns.clear()
            self._was_over = False
            self._answered = 0
            await play(as_generate(self, self._like))
        self.is_over = True
        self.settled.set()

    async def generate(self, request: Request) -> Sequence[Answer]:
        if self._in_turn.locked() and request.prompt != self._asking:
            raise InputError(
                f"{self._place}: the agent called the model while another of its calls was under "
                "way, but data.sequential_agent says that it makes one at a time"
            )
        async with self._in_turn:
            self._asking = request.prompt
            at = self._turn_for(request)
            try:
                while self._turns[at].stop_reason is None:
                    await self._wait_for_tokens()
                    self._turns[at] = await self._continued(self._turns[at], request)
            except asyncio.CancelledError:
                # An agent has ended without its answer, and the round must wait for that end.
                del self._turns[at:]
                self.settled.clear()
                raise
            self._answered += 1
            return [_as_answer(self._turns[at])]

    def _turn_for(self, request: Request) -> int:
        digest = _digest(request)
        if self._answered == len(self._turns) and not self._was_over:
            self._turns.append(Turn(digest))
        if self._answered == len(self._turns) or self._turns[self._answered].request != digest:
            raise _Diverged
        return self._answered

    async def _wait_for_tokens(self) -> None:
        while not self._tokens_left:
            self._round_began.clear()
            self.settled.set()
            await self._round_began.wait()

    async def _continued(self, turn: Turn, request: Request) -> Turn:
        """The turn, with as many more tokens as this round allows."""
        drawn = len(turn.tokens)
        missing = request.max_new_tokens - drawn
        wanted = int(min(missing, self._tokens_left))
        (seed,) = request.seeds
        if drawn and not self._generator.seeds_by_position:
            # A server would give this piece the random numbers of the first, and so favour its ids.
            seed = int.from_bytes(hashlib.sha256(f"{seed}/{drawn}".encode()).digest()[:7])
        (piece,) = await self._generator.generate(
            dataclasses.replace(
                request, prompt=[*request.prompt, *turn.tokens], seeds=[seed], max_new_tokens=wanted
            )
        )
        longer = _joined(turn, piece)
        # The generator took the earlier pieces for prompt, so it saw no stop string across the cut.
        for end in range(drawn + 1, len(longer.tokens) + 1) if request.stop else ():
            is_end = end == len(longer.tokens) and piece.stop_reason == "end"
            if not is_end and ends_with_stop(self._tokenizer, request.stop, longer.tokens, 0, end):
                longer = _stopped_at(longer, end)
                break
        self._tokens_left = max(0, self._tokens_left - (len(longer.tokens) - drawn))
        is_cut = longer.stop_reason == "length" and wanted == len(piece.tokens) < missing
        return dataclasses.replace(longer, stop_reason=None) if is_cut else longer


def _digest(request: Request) -> str:
    images = [image.digest for image in request.images]
    text = repr((dataclasses.replace(request, images=()), images))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _joined(turn: Turn, piece: Answer) -> Turn:
    def both(earlier: tuple[Any, ...] | None, later: Any) -> Any:
        if later is None or (earlier is None and turn.tokens):
            return None
        return (*(earlier or ()), *map(plain, plain(later)))

    # A token keeps the routing of the weights that first read it, as it does over turns.
    routing = piece.routed_experts
    if routing is not None:
        routing = routing[len(turn.routed_experts or ()) :]
    return Turn(
        turn.request,
        tokens=both(turn.tokens, piece.tokens),
        versions=both(turn.versions, [piece.version] * len(piece.tokens)),
        log_probs=both(turn.log_probs, piece.log_probs),
        kept_ids=both(turn.kept_ids, piece.kept_ids),
        routed_experts=both(turn.routed_experts, routing),
        vocab_size=piece.vocab_size,
        stop_reason=piece.stop_reason,
    )


def _stopped_at(turn: Turn, end: int) -> Turn:
    extra = len(turn.tokens) - end
    names = ("tokens", "versions", "log_probs", "kept_ids", "routed_experts")
    fields = {name: getattr(turn, name) for name in names}
    kept = {name: values[: len(values) - extra] for name, values in fields.items() if values}
    return dataclasses.replace(turn, stop_reason="stop", **kept)


def _as_answer(turn: Turn) -> Answer:
    routing = turn.routed_experts
    return Answer(
        list(turn.tokens),
        turn.log_probs,
        turn.kept_ids,
        turn.stop_reason,
        version=min(turn.versions, default=None),
        vocab_size=turn.vocab_size,
        routed_experts=None if routing is None else np.array(routing, np.int32),
        versions=turn.versions,
    )
