"""Which tokens each step of the engine computes. The ranks of a model group decide alike."""

import math
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from rl_megatron._errors import RunError
from rl_megatron._generate.answers import NO_LANE, Lanes, PendingAnswer
from rl_megatron._generate.drafts import Drafter
from rl_megatron._generate.endings import Endings
from rl_megatron._generate.interface import StopReason
from rl_megatron._generate.pages import PAGE, Place, Prefix, PrefixCache, pages_for
from rl_megatron._generate.step import NO_STATE, CacheSize, Draws, EngineStep, Ints, MediaPiece


@dataclass
class ScheduledStep:
    """A step, with what the scheduler needs when its result comes.

    Attributes:
        lanes: Of its sequences.
        certain: How many of each one's tokens are no draft.
        draws: How many draws each has: none in mid-prompt, else one more than it has drafted.
        spare_states: The slots that it writes beside its answers' own, each with its sequence and
            the number of tokens behind that state.
    """

    step: EngineStep
    lanes: Ints
    certain: Ints
    draws: Ints
    spare_states: list[tuple[int, int, int]]


class Scheduler:
    """Continuous batching: a step decodes all that it can, and fills up with pieces of prompts.

    What happens to every answer in every step is done on arrays. Python looks at a single answer
    when it starts, ends or needs a page.

    Args:
        overlap: How many steps may be under way at once, each with its share of the answers.
        counts: Gets the number of tokens that were "drafted", and that were "kept".
    """

    def __init__(
        self,
        size: CacheSize,
        max_answers: int,
        max_tokens: int,
        endings: Endings,
        drafter: Drafter | None,
        counts: Counter[str],
        overlap: int = 1,
    ) -> None:
        self._cache = PrefixCache(size)
        # A quarter of the states is left for snapshots and drafts.
        self._max_answers = min(max_answers, size.states * 3 // 4 if size.states else max_answers)
        self._max_tokens = max_tokens
        self._endings = endings
        self._drafter = drafter
        self._counts = counts
        self._overlap = overlap
        self._table = Lanes(self._max_answers)
        self._waiting: deque[PendingAnswer] = deque()
        self._given_up: list[PendingAnswer] = []  # while they were in a step

    def add(self, answer: PendingAnswer) -> None:
        self._waiting.append(answer)
        if self._drafter is not None:
            self._drafter.add(answer)

    def give_up(self, answer: PendingAnswer) -> None:
        answer.is_given_up = True  # one that waits is dropped when its turn comes
        if answer.lane != NO_LANE:
            self._given_up.append(answer)

    def next_step(self) -> ScheduledStep:
        table = self._table
        self._drop_given_up()
        in_progress = min(len(table.answers) + len(self._waiting), self._max_answers)
        share = -(-in_progress // self._overlap)
        ready = table.ready()
        lanes = self._with_room(ready)
        all_fit = len(lanes) == len(ready)
        lanes = lanes[:share]
        missing = table.length[lanes] - table.stored[lanes]
        copies: list[tuple[int, int]] = []
        if all_fit and self._waiting and len(table.answers) < self._max_answers:
            new = self._admit(share - len(lanes), self._max_tokens - int(missing.sum()), copies)
            lanes = np.concatenate([lanes, np.array(new, np.int64)])
            missing = table.length[lanes] - table.stored[lanes]
        # The oldest get the budget, and every answer gets one token.
        certain = np.minimum(np.maximum(self._max_tokens - missing.cumsum() + missing, 1), missing)
        table.is_busy[lanes] = True
        return self._describe(lanes, certain, certain == missing, copies)

    def finish(
        self, scheduled: ScheduledStep, draws: Draws
    ) -> list[tuple[PendingAnswer, StopReason]]:
        """Take in a step's result, in the order of `next_step`. Returns the answers that ended."""
        table = self._table
        step = scheduled.step
        lanes = scheduled.lanes
        table.is_busy[lanes] = False
        ended = self._extend(scheduled, draws) if len(step.draw_rows) else {}
        ends = step.starts + step.counts
        stored = np.minimum(ends, table.length[lanes] - 1)
        if self._cache.has_states:
            # A state cannot be rewound. Unless the whole draft was kept, the answer goes on from
            # the state before it, and the next step computes the kept tokens again.
            stored = np.where(stored == ends, ends, step.starts + scheduled.certain)
        table.stored[lanes] = stored
        for at in np.flatnonzero(table.is_prefilling[lanes]).tolist():
            self._publish(int(lanes[at]), is_complete=bool(scheduled.draws[at]))
        if self._cache.has_states:
            self._move_states(scheduled)
        return [(self._retire(lane), reason) for lane, reason in ended.items()]

    # Choosing a step's answers

    def _drop_given_up(self) -> None:
        answers, self._given_up = self._given_up, []
        for answer in answers:
            if answer.lane == NO_LANE:  # it has ended meanwhile
                continue
            if self._table.is_busy[answer.lane]:
                self._given_up.append(answer)
            else:
                self._retire(answer.lane)

    def _with_room(self, lanes: Ints) -> Ints:
        """Give each lane a page for its new token. If the cache is full, the youngest go back."""
        table = self._table
        kept = len(lanes)
        for at in np.flatnonzero(table.length[lanes] > table.page_count[lanes] * PAGE).tolist():
            lane = int(lanes[at])
            while at < kept and not self._grow(lane, int(table.length[lane])):
                kept -= 1
                self._waiting.appendleft(self._release(int(lanes[kept])))
        return lanes[:kept]

    def _grow(self, lane: int, tokens: int) -> bool:
        pool = self._cache.pages
        missing = pages_for(tokens) - int(self._table.page_count[lane])
        if missing > pool.available:
            return False
        if missing > 0:
            self._table.add_pages(lane, [pool.take() for _ in range(missing)])
        return True

    def _admit(self, most: int, budget: int, copies: list[tuple[int, int]]) -> list[int]:
        """Start waiting answers. Those to one prompt wait for the first to store it."""
        table = self._table
        prefilling = np.flatnonzero(table.is_prefilling).tolist()
        under_way = {place for lane in prefilling for place in table.answers[lane].awaited}
        begun: set[Place] = set()
        lanes: list[int] = []
        put_off: list[PendingAnswer] = []
        last = None
        while self._waiting and most > 0 and budget > 0:
            if len(table.answers) + len(put_off) >= self._max_answers:
                break
            answer = self._waiting[0]
            if answer.is_given_up:
                self._forget(self._waiting.popleft())
                continue
            # Neighbours that wait for the same prompt need only one search.
            if len(answer.tokens) or answer.prompt is not last:
                keys = answer.keys()
                prefix = self._cache.find(keys)
                places = _awaited(prefix, len(keys))
            last = None
            if not under_way.isdisjoint(places):
                put_off.append(self._waiting.popleft())
                most -= not begun.isdisjoint(places)  # it will be of this step's share
                last = None if len(answer.tokens) else answer.prompt
                continue
            if not self._start(answer, keys, prefix, copies):
                break
            answer.awaited = places
            under_way.update(places)
            begun.update(places)
            lanes.append(self._waiting.popleft().lane)
            budget -= len(keys) - prefix.length
            most -= 1
        self._waiting.extendleft(reversed(put_off))
        return lanes

    def _start(
        self, answer: PendingAnswer, keys: Ints, prefix: Prefix, copies: list[tuple[int, int]]
    ) -> bool:
        """Give it a lane, with what the cache has and room for the rest, if there is that much."""
        table = self._table
        cache = self._cache
        snapshot = [] if prefix.state == NO_STATE else [prefix.state]
        if not cache.pages.has_room(prefix.pages, pages_for(len(keys)) - len(prefix.pages)):
            return False
        if cache.has_states and not cache.states.has_room(snapshot, 1):
            return False
        lane = table.enter(answer, keys)
        cache.pages.hold(prefix.pages)
        table.add_pages(lane, prefix.pages)
        self._grow(lane, len(keys))
        if prefix.partial is not None:
            copies.append((prefix.partial, table.pages[lane, len(prefix.pages)]))
        cache.states.hold(snapshot)
        table.stored[lane] = prefix.length
        table.state[lane] = prefix.state
        table.own_state[lane] = cache.states.take() if cache.has_states else NO_STATE
        if cache.has_states:
            # The group's other answers start before the prompt's last token. And where this prompt
            # leaves a stored one, as after a system prompt, others are likely to leave it too.
            answer.snapshots = sorted({len(answer.prompt.keys) - 1, _fork(prefix)})
        return True

    # Describing the step

    def _describe(
        self, lanes: Ints, certain: Ints, is_drawing: np.ndarray, copies: list[tuple[int, int]]
    ) -> ScheduledStep:
        table = self._table
        starts = table.stored[lanes]
        spares = self._snapshot_slots(lanes, starts + certain)
        drafted = self._draft(lanes, is_drawing, int(certain.sum()), spares)
        counts = certain + drafted
        draws = drafted + is_drawing
        ends = counts.cumsum()
        firsts = ends - counts
        owners = lanes.repeat(counts)
        indices = _ranges(starts, counts)
        draw_rows = _ranges(ends - draws, draws)
        drawers = owners[draw_rows]
        state_to = np.full(len(indices), NO_STATE)
        state_to[firsts + certain - 1] = table.own_state[lanes]
        for slot, at, length in spares:
            state_to[firsts[at] + length - 1 - starts[at]] = slot
        positions = indices + table.shift[owners]
        media = []
        for at in np.flatnonzero(table.is_prefilling[lanes]).tolist():
            prompt = table.answers[lanes[at]].prompt
            first, row = int(starts[at]), int(firsts[at])
            count = min(int(counts[at]), len(prompt.keys) - first)
            if count > 0 and prompt.positions is not None:
                if positions.ndim == 1:
                    positions = np.tile(positions, (len(prompt.positions), 1))
                positions[:, row : row + count] = prompt.positions[:, first : first + count]
            if count > 0 and prompt.media is not None:
                media.append(MediaPiece(prompt.media, first, count, row))
        step = EngineStep(
            tokens=table.tokens[owners, indices].astype(np.int64),
            positions=positions,
            starts=starts,
            counts=counts,
            page_tables=table.pages[lanes, : table.page_count[lanes].max(initial=0)],
            page_copies=np.array(copies, np.int64).reshape(-1, 2),
            state_from=table.state[lanes],
            state_to=state_to,
            media=media,
            draw_rows=draw_rows,
            seeds=table.seed[drawers],
            draw_positions=indices[draw_rows] + 1,
            temperature=table.temperature[drawers],
            top_p=table.top_p[drawers],
            top_k=table.top_k[drawers],
        )
        return ScheduledStep(step, lanes, certain, draws, spares)

    def _snapshot_slots(self, lanes: Ints, ends: Ints) -> list[tuple[int, int, int]]:
        table = self._table
        pool = self._cache.states
        prefilling = np.flatnonzero(table.is_prefilling[lanes]).tolist()
        return [
            (pool.take(), at, length)
            for at in prefilling
            for length in table.answers[lanes[at]].snapshots
            if table.stored[lanes[at]] < length <= ends[at] and pool.available
        ]

    def _draft(
        self, lanes: Ints, is_drawing: np.ndarray, rows: int, spares: list[tuple[int, int, int]]
    ) -> Ints:
        """Put drafts after the lanes' tokens, where there is room. Returns their lengths."""
        table = self._table
        cache = self._cache
        drafted = np.zeros_like(lanes)
        if self._drafter is None:
            return drafted
        drafts = self._drafter.drafts(table, lanes[is_drawing].tolist(), rows, self._max_tokens)
        for lane, draft in drafts.items():
            start = int(table.length[lane])
            end = start + len(draft)
            if (cache.has_states and not cache.states.available) or not self._grow(lane, end):
                continue
            at = int(np.argmax(lanes == lane))
            table.tokens[lane, start:end] = draft
            drafted[at] = len(draft)
            if cache.has_states:
                spares.append((cache.states.take(), at, end))
        return drafted

    # Taking in its result

    def _extend(self, scheduled: ScheduledStep, draws: Draws) -> dict[int, StopReason]:
        """Add the drawn tokens to their answers. Returns the lanes that have ended."""
        table = self._table
        lanes = scheduled.lanes.repeat(scheduled.draws)
        positions = scheduled.step.draw_positions
        rows = np.arange(len(lanes))
        drafted = len(rows) - np.count_nonzero(scheduled.draws)
        if drafted:
            # A draw counts if all its answer's earlier draws in this step were as drafted.
            is_miss = draws.tokens != table.tokens[lanes, positions]
            misses = is_miss.cumsum() - is_miss
            first_rows = (scheduled.draws.cumsum() - scheduled.draws).repeat(scheduled.draws)
            rows = np.flatnonzero(misses == misses[first_rows])
            lanes = lanes[rows]
            positions = positions[rows]
        log_probs = draws.log_probs[rows]
        is_finite = np.isfinite(log_probs)
        tokens = np.where(is_finite, draws.tokens[rows], 0)
        table.tokens[lanes, positions] = tokens
        table.log_probs[lanes, positions] = log_probs
        np.maximum.at(table.length, lanes, positions + 1)

        ended: dict[int, StopReason] = {}
        possible = self._endings.possible(table, lanes, positions, tokens) | ~is_finite
        for lane, position in zip(
            lanes[possible].tolist(), positions[possible].tolist(), strict=True
        ):
            if lane in ended:  # at an earlier token of its draft
                continue
            if not math.isfinite(table.log_probs[lane, position]):
                raise RunError(f"the sampler's logits are not finite at position {position}")
            if reason := self._endings.reason(table, lane, position):
                ended[lane] = reason
                table.length[lane] = position + 1
        if drafted:
            is_inside = positions < table.length[lanes]
            rows = rows[is_inside]
            lanes = lanes[is_inside]
            self._counts["drafted"] += int(drafted)
            self._counts["kept"] += len(rows) - int(np.count_nonzero(scheduled.draws))
        self._hand_out_lists(lanes, rows, draws)
        return ended

    def _hand_out_lists(self, lanes: Ints, rows: Ints, draws: Draws) -> None:
        answers = self._table.answers
        if draws.guesses is not None:
            for lane, guesses in zip(lanes.tolist(), draws.guesses[rows].tolist(), strict=True):
                answers[lane].guesses = guesses
        is_listed = self._table.lists_kept_ids[lanes]
        if draws.kept_offsets is None or draws.kept_ids is None or not is_listed.any():
            return
        ids = draws.kept_ids.astype(np.int32).tobytes()
        rows = rows[is_listed]
        starts, ends = (4 * draws.kept_offsets[at].astype(np.int64) for at in (rows, rows + 1))
        lanes = lanes[is_listed]
        for lane, start, end in zip(lanes.tolist(), starts.tolist(), ends.tolist(), strict=True):
            answers[lane].kept_ids.append(ids[start:end])  # type: ignore[union-attr]

    def _publish(self, lane: int, is_complete: bool) -> None:
        """Let others find a piece of a prompt. Drawn tokens follow only when their answer ends."""
        table = self._table
        answer = table.answers[lane]
        table.is_prefilling[lane] = not is_complete
        if not answer.awaited:  # it found all but its last token
            return
        keys = answer.keys()
        stored = min(int(table.stored[lane]), len(keys))
        last_page = self._cache.record(keys[:stored], table.page_table(lane))
        # Its second place, if it has one, is a snapshot that it may not have reached.
        fork = answer.awaited[1:] if any(stored < at for at in answer.snapshots[:1]) else []
        answer.awaited = [(last_page, keys[stored - stored % PAGE :][:PAGE].tobytes()), *fork]

    def _move_states(self, scheduled: ScheduledStep) -> None:
        """Point each answer to the slot that now has its state, and let go of the others."""
        table = self._table
        pool = self._cache.states
        lanes = scheduled.lanes
        read = scheduled.step.state_from
        pool.release(read[(read != table.own_state[lanes]) & (read != NO_STATE)].tolist())
        table.state[lanes] = table.own_state[lanes]
        for slot, at, length in scheduled.spare_states:
            lane = int(lanes[at])
            answer = table.answers[lane]
            if length in answer.snapshots:
                self._cache.record_state(answer.keys()[:length], slot)
            if length == table.stored[lane]:
                table.state[lane] = slot
            else:
                pool.release([slot])

    def _release(self, lane: int) -> PendingAnswer:
        """Take its lane away. What it has computed can be found until the room is needed."""
        table = self._table
        cache = self._cache
        pages = table.page_table(lane)
        state = int(table.state[lane])
        answer = table.leave(lane)
        stored = answer.keys()[: table.stored[lane]]
        cache.record(stored, pages)
        if cache.has_states:
            cache.record_state(stored, state)
        cache.pages.release(reversed(pages))  # so a prefix is forgotten from its end
        cache.states.release({state, int(table.own_state[lane])} - {NO_STATE})
        return answer

    def _retire(self, lane: int) -> PendingAnswer:
        return self._forget(self._release(lane))

    def _forget(self, answer: PendingAnswer) -> PendingAnswer:
        if self._drafter is not None:
            self._drafter.remove(answer)
        return answer


def _fork(prefix: Prefix) -> int:
    """Where a state would have saved this sequence a page or more of work, or else 0."""
    return prefix.matched if prefix.matched >= prefix.length + PAGE else 0


def _awaited(prefix: Prefix, length: int) -> list[Place]:
    """What a sequence will store next. Another that would store the same had better wait."""
    if prefix.length == length - 1:
        return []
    return [prefix.next_page, prefix.end] if _fork(prefix) else [prefix.next_page]


def _ranges(starts: Ints, counts: Ints) -> Ints:
    """`range(start, start + count)` for each pair, joined."""
    return np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
