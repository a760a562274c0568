"""Which prompts a step takes: each source's share, its epochs, and the prompts that rest."""

import functools
import hashlib
import json
import math
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from rl_envs import Prompt
from rl_megatron._config import RunConfig
from rl_megatron._config.sources import source_configs
from rl_megatron._data.images import has_images
from rl_megatron._store.progress import Progress, PromptRecord, Taken

_FEWEST_ANSWERS = 4  # with one reward, before a prompt rests: fewer agree too often by chance
_MOST_DOUBLINGS = 3
_HALF = Fraction(1, 2)


@dataclass(frozen=True)
class Pick:
    """A prompt to draw answers for. Its `count` decides their seeds."""

    source: str
    prompt: Prompt
    count: int
    position: int = 0  # in its source, over all epochs
    key: str = ""  # of its record


def deal(weights: Mapping[str, float], total: int) -> dict[str, int]:
    """Share out `total` by Sainte-Laguë's method, under which no share falls as `total` rises."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    # Skip the deals that are certain. At most one for each source is left.
    level = max(Fraction(0), total - len(exact) * _HALF) / sum(exact.values())
    counts = {name: math.ceil(level * weight - _HALF) for name, weight in exact.items()}
    for _ in range(total - sum(counts.values())):
        counts[min(exact, key=lambda name: (counts[name] + _HALF) / exact[name])] += 1
    return counts


class Mix:
    """A run's sources. It keeps nothing of the run, whose `Progress` it is given."""

    def __init__(self, config: RunConfig, prompts: Mapping[str, Sequence[Prompt]]) -> None:
        sources = config.data.sources
        self._per_step = config.sampling.prompts_per_step
        self._weights = {name: sources[name].weight if sources else 1 for name in prompts}
        configs = source_configs(config)
        self._orders = {
            name: PromptOrder(configs[name], name, prompts[name], is_alone=len(prompts) == 1)
            for name in prompts
        }

    def shares(self, step: int, prompts: int | None = None) -> dict[str, int]:
        """How many prompts each source gives this step. Remainders even out over the steps.

        With `prompts`, it is how many each gives of the next so many, from this step on.
        """
        start = self._per_step * (step - 1)
        before = deal(self._weights, start)
        after = deal(self._weights, start + (self._per_step if prompts is None else prompts))
        return {name: after[name] - before[name] for name in after if after[name] > before[name]}

    def coming(self, source: str, progress: Progress) -> Iterator[Pick]:
        """The source's prompts from where it stands, without end."""
        start = progress.positions.get(source, 0)
        return self._orders[source].picks(start, progress.records.get(source, {}))

    def pick_at(self, source: str, position: int) -> Pick:
        """A prompt that was drawn before, whether or not it rests now."""
        return next(self._orders[source].picks(position, {}))

    def take(self, step: int, progress: Progress) -> tuple[list[Pick], dict[str, Taken]]:
        """A step's prompts, for a feed that scores none."""
        picks: list[Pick] = []
        for source, share in (shares := self.shares(step)).items():
            coming = self.coming(source, progress)
            picks += [next(coming) for _ in range(share)]
        return picks, {name: Taken(positions=share, results=[]) for name, share in shares.items()}


class PromptOrder:
    """One source's prompts. Its epochs follow each other without a gap."""

    def __init__(
        self, config: RunConfig, name: str, prompts: Sequence[Prompt], *, is_alone: bool
    ) -> None:
        self._config = config
        self._name = name
        self._prompts = prompts
        # In a mix, the name keeps a source's seeds apart from the others'.
        self._first_count = 0 if is_alone else (1 + zlib.crc32(name.encode())) << 30
        self._shuffled = functools.lru_cache(maxsize=2)(self._shuffled_epoch)
        self._keys: dict[int, str] = {}

    def picks(self, position: int, records: Mapping[str, PromptRecord]) -> Iterator[Pick]:
        data = self._config.data
        while True:
            epoch, index = divmod(position, len(self._prompts))
            if data.shuffle:
                index = self._shuffled(epoch)[index]
            key = self._keys.get(index) or self._keys.setdefault(index, _key(self._prompts[index]))
            if not (data.skip_solved and key in records and self._rests(records[key], epoch)):
                count = self._first_count + position
                yield Pick(self._name, self._prompts[index], count, position, key)
            position += 1

    def _rests(self, record: PromptRecord, epoch: int) -> bool:
        """The rest doubles each time that the prompt comes back and its rewards are the same."""
        times = record.streak // max(_FEWEST_ANSWERS, self._config.sampling.group_size)
        if not times:
            return False
        rest = self._config.data.rest_epochs << min(times - 1, _MOST_DOUBLINGS)
        return epoch <= record.position // len(self._prompts) + rest

    def _shuffled_epoch(self, epoch: int) -> list[int]:
        size = len(self._prompts)
        return random.Random(f"{self._config.seed}/epoch {epoch}").sample(range(size), size)


def record_of(pick: Pick, rewards: Sequence[float], pass_reward: float) -> PromptRecord:
    """One group's results. Rewards that differ can teach, even if all of them pass or fail."""
    return PromptRecord(
        place=pick.prompt.source,
        passed=sum(reward >= pass_reward for reward in rewards),
        answers=len(rewards),
        streak=len(rewards) if len(set(rewards)) == 1 else 0,
        reward=rewards[-1],
        position=pick.position,
    )


def _key(prompt: Prompt) -> str:
    """A prompt is known by its row's content, so its record outlasts an edit of the file."""
    content: object = prompt.content
    if has_images(prompt.content):
        # An `Image` has its whole path, which changes when the data is moved. The row's does not.
        content = dict(prompt.row)
    row = json.dumps([content, prompt.label, dict(prompt.extra)], default=str)
    return hashlib.blake2b(row.encode(), digest_size=8).hexdigest()
