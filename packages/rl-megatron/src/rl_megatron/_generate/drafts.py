"""Speculation: which tokens to draft, and how many are worth a row of the step.

A token is a function of its seed, its position and its logits. So the step draws after every
drafted token as it always would, and a draft is kept for as long as it equals what was drawn.
No draft can change a result, and nothing here reads a clock.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rl_megatron._generate.answers import Lanes, PendingAnswer
from rl_megatron._generate.step import Ints

_LONGEST_DRAFT = 15
_MOST_ANSWERS = 64  # in a step that drafts; a fuller one has little to gain
_HIGHEST_RATE = 0.88  # tokens for a row's cost; above it drafts would not repay the search
_LEAST_CHANCE = 0.15  # a margin, since a step's cost is only estimated
_CONTEXTS = (4, 2)  # how many last tokens are looked up
_LONGEST_MATCH = 32  # a longer one is no better evidence
_MEMORY = 512  # guesses, about as many as the odds follow
_MOST_JOINED = 1024  # answers; a server that always has one to some prompt must forget their texts
_CHARACTERS = 0xD800  # before the surrogates; keys that so get the same one only cost a draft
_TEXT_PRIORS = (0, 0, 0.1, 0.5, 0.8, 0.9, 0.95)  # for a match of 0, 1, 2, 4, 8, 16 and 32 tokens

# A text, and the place in it that is expected to come next.
_Source = tuple[Sequence[int], int]


class _Prompt:
    """A prompt is searched as a string, with a character for each key.

    An index would take a microsecond for each key, and each turn of an episode brings all the
    earlier ones again. A search takes a thousandth of that, far less than attention to those keys.
    """

    def __init__(self, keys: Ints) -> None:
        self._keys: Any = keys.data
        self._string = (keys % _CHARACTERS).astype("<u2").tobytes().decode("utf-16-le")

    def find(self, context: Sequence[int]) -> _Source | None:
        """Where these keys last occur with something after them."""
        wanted = "".join([chr(key % _CHARACTERS) for key in context])
        at = self._string.rfind(wanted, 0, -1)
        return None if at < 0 else (self._keys, at + len(context))


class _Index:
    """Where each short run of keys last occurred with something after it."""

    def __init__(self) -> None:
        # By the run's hash. A collision does no harm, as a source's text is always compared.
        self._sources: dict[int, _Source] = {}

    def find(self, context: Sequence[int]) -> _Source | None:
        return self._sources.get(hash(tuple(context)))

    def add(self, text: list[int], first: int) -> None:
        """Take in the places from `first` on."""
        sources = self._sources
        for at in range(first, len(text)):
            source = text, at
            for size in _CONTEXTS:
                if size <= at:
                    sources[hash(tuple(text[at - size : at]))] = source


@dataclass
class _Group:
    """The texts of the answers to one prompt, or of the episodes of one group."""

    members: int = 0
    joined: int = 0  # ever
    answers: _Index = field(default_factory=_Index)
    unread: list[PendingAnswer] = field(default_factory=list)  # have ended, maybe never drafting


class _Odds:
    """How often one origin's guesses were right, by the length of the match behind them."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._chances = list(priors)  # by the match's bit length
        self._tries = [4] * len(priors)  # the weight of a prior

    def chance(self, matched: int) -> float:
        return self._chances[self._kind(matched)]

    def count(self, matched: int, was_right: bool) -> None:
        kind = self._kind(matched)
        self._tries[kind] = min(self._tries[kind] + 1, _MEMORY)
        self._chances[kind] += (was_right - self._chances[kind]) / self._tries[kind]

    def _kind(self, matched: int) -> int:
        return min(matched.bit_length(), len(self._chances) - 1)


@dataclass
class _Writer:
    """What is known of one answer.

    Attributes:
        text: What it has drawn. The prompt is left out, as its group would all match on that.
        source: Where its next token is expected from. Its last `matched` are those before that.
        odds: Those of the source's origin.
        prompt: Made when it is first searched.
    """

    group: _Group
    odds: _Odds
    text: list[int] = field(default_factory=list)
    source: _Source | None = None
    matched: int = 0
    prompt: _Prompt | None = None


class Drafter:
    """Drafts from the prompt, earlier turns and the group's answers, or from the model's own head.

    Every guess is compared with what is drawn later, whether or not it got a row. So the odds stay
    current while nothing is drafted, and backing off costs no trial steps.

    Args:
        cost: The time of a step with so many rows, in that of one more row in a large step.
    """

    def __init__(self, cost: Callable[[int], float]) -> None:
        self._cost = cost
        self._groups: dict[Hashable, _Group] = {}
        self._writers: dict[PendingAnswer, _Writer] = {}
        self._prompt_odds = _Odds(_TEXT_PRIORS)
        self._answer_odds = _Odds(_TEXT_PRIORS)
        self._head_odds = _Odds([0.6, 0.6, 0.6])

    def add(self, answer: PendingAnswer) -> None:
        name = _group_name(answer)
        if (group := self._groups.get(name)) is None or group.joined == _MOST_JOINED:
            group = self._groups[name] = _Group()
        group.members += 1
        group.joined += 1
        self._writers[answer] = _Writer(group, self._prompt_odds)

    def remove(self, answer: PendingAnswer) -> None:
        group = self._writers.pop(answer).group
        group.members -= 1
        group.unread.append(answer)
        if not group.members and self._groups.get(name := _group_name(answer)) is group:
            del self._groups[name]

    def drafts(
        self, table: Lanes, lanes: Sequence[int], rows: int, most_rows: int
    ) -> dict[int, list[int]]:
        """The drafts for some of the lanes that draw in a step, which has `rows` without them."""
        if not 0 < len(lanes) <= _MOST_ANSWERS or rows >= most_rows:
            return {}
        # A drafted token gives a token if it and all before it are right. The aim is the most
        # tokens for the step's cost. A prompt's tokens count too, as they would have cost as much.
        tokens = float(rows)
        best = tokens / self._cost(rows)
        if best > _HIGHEST_RATE:
            return {}
        # In a short step more rows are nearly free, so a long shot may be worth one.
        row_cost = min((self._cost(rows + more) - self._cost(rows)) / more for more in range(1, 9))
        least = max(best * row_cost, _LEAST_CHANCE)
        writers = [self._caught_up(table, lane) for lane in lanes]
        offers = []
        for lane, writer in zip(lanes, writers, strict=True):
            if (guesses := table.answers[lane].guesses) is None:
                self._find_source(writer, table.answers[lane].prompt.keys)
            else:
                writer.source = guesses, 0
                writer.matched = 0
                writer.odds = self._head_odds
            most = min(_LONGEST_DRAFT, int(table.limit[lane] - table.length[lane]) - 1)
            offers += [(*offer, lane) for offer in self._offers(writer, most, least)]
        # The sort is stable and an answer's chances never rise, so its tokens stay in order.
        offers.sort(key=lambda offer: -offer[0])
        taken = 0
        for count, (chance, _, _) in enumerate(offers[: most_rows - rows], 1):
            tokens += chance
            if (rate := tokens / self._cost(rows + count)) > best:
                best = rate
                taken = count
        drafts: dict[int, list[int]] = {}
        for _, token, lane in offers[:taken]:
            drafts.setdefault(lane, []).append(token)
        return drafts

    def _caught_up(self, table: Lanes, lane: int) -> _Writer:
        """Read what the answer has drawn since it was last seen, and score the guess for that."""
        answer = table.answers[lane]
        writer = self._writers[answer]
        group = writer.group
        while group.unread:
            ended = group.unread.pop()
            group.answers.add(ended.tokens.tolist(), 0)
        text = writer.text
        seen = len(text)
        text += table.tokens[lane, len(answer.prompt.keys) + seen : table.length[lane]].tolist()
        group.answers.add(text, seen)
        for token in text[seen:]:
            if writer.source is None:
                break
            source, at = writer.source
            writer.source = None
            if at < len(source):
                writer.odds.count(writer.matched, source[at] == token)
                if source[at] == token:
                    writer.source = source, at + 1
                    writer.matched += 1
        return writer

    def _find_source(self, writer: _Writer, prompt: Ints) -> None:
        """Stay with a passage for as long as it matches. Otherwise take the longest match."""
        if writer.source is None or writer.source[1] == len(writer.source[0]):
            writer.source = None
            writer.matched = 0
        text = writer.text
        if writer.matched >= _LONGEST_MATCH or len(text) < min(_CONTEXTS):
            return
        writer.prompt = writer.prompt or _Prompt(prompt)
        # The prompt comes first, since more of a passage follows there than in a copy of it.
        origins = (writer.prompt, self._prompt_odds), (writer.group.answers, self._answer_odds)
        for size in _CONTEXTS:
            for origin, odds in origins:
                source = origin.find(text[-size:])
                if source and (matched := _match_length(text, source)) > writer.matched:
                    writer.source = source
                    writer.matched = matched
                    writer.odds = odds

    def _offers(self, writer: _Writer, most: int, least: float) -> list[tuple[float, int]]:
        """The next tokens of its source, each with the chance that the draft is kept that far."""
        if writer.source is None:
            return []
        source, at = writer.source
        offers = []
        chance = 1.0
        for ahead, key in enumerate(source[at : at + most]):
            chance *= writer.odds.chance(writer.matched + ahead)
            if chance <= least or key < 0:  # a negative key is no id
                break
            offers.append((chance, key))
        return offers


def _match_length(text: list[int], source: _Source) -> int:
    other, at = source
    most = min(_LONGEST_MATCH, at, len(text))
    return next((size for size in range(most) if text[~size] != other[at + ~size]), most)


def _group_name(answer: PendingAnswer) -> Hashable:
    affinity = answer.request.affinity
    # A group's episodes have one affinity in all their turns. Each rank numbers its own groups.
    return answer.prompt.keys.tobytes() if affinity is None else (answer.name[0], affinity)
