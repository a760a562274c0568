"""A finished plan: its placement, its measures and its stored form."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np

from rl_dpsched._checks import round_up, sample_lengths, whole_number
from rl_dpsched._cost import checked_cost
from rl_dpsched._layout import Layout

T = TypeVar("T")
Placement = Sequence[Sequence[Sequence[int]]]

FORMAT = "rl-dpsched-plan"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer step.

    Attributes:
        ranks: `ranks[r][m]` holds the sample indices of DP rank `r`'s micro-batch `m`, ascending.
            Every rank has as many micro-batches. A rank with fewer samples than that ends with
            empty ones.
        num_rollouts: Rollouts in the step.
        rank_costs: Each rank's total cost.
        bound: `max(mean rank cost, heaviest sample)`, which no placement can beat.
        tokens: Tokens in the step's samples.
        padded_tokens: Tokens in its micro-batches, with all padding.
        capacity: Tokens that its micro-batches could hold: the cap for each, or its own size where
            that is more. Without a cap, the largest micro-batch stands for it.
    """

    ranks: tuple[tuple[tuple[int, ...], ...], ...] = field(repr=False)
    num_rollouts: int
    rank_costs: tuple[float, ...] = field(repr=False)
    bound: float
    tokens: int
    padded_tokens: int
    capacity: int

    @property
    def num_micro_batches(self) -> int:
        """Micro-batches that each rank runs."""
        return len(self.ranks[0])

    @property
    def samples(self) -> tuple[int, ...]:
        """The step's sample indices, ascending."""
        return tuple(sorted(chain.from_iterable(chain.from_iterable(self.ranks))))

    @property
    def balance(self) -> float:
        """The busiest rank's cost over the bound; 1 is perfect."""
        return _balance([self])

    @property
    def padding(self) -> float:
        """The share of processed tokens that are padding."""
        return _padding([self])

    @property
    def fill(self) -> float:
        """The share of the capacity in use, padding included."""
        return _fill([self])


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Where every sample trains. Made by `plan` or `Plan.from_json`.

    Attributes:
        layout: The layout that was planned for.
        steps: The steps, in order.
        leftover: Indices of the samples that are in no step, ascending.
        lengths: Each sample's tokens, without padding.
        rollouts: Each sample's rollout, counted from 0 in order of first appearance.
        costs: Each sample's cost, at its padded length.
    """

    layout: Layout
    steps: tuple[Step, ...]
    leftover: tuple[int, ...]
    lengths: tuple[int, ...] = field(repr=False)
    rollouts: tuple[int, ...] = field(repr=False)
    costs: tuple[float, ...] = field(repr=False)

    @property
    def balance(self) -> float:
        """The steps' busiest ranks over the steps' bounds; 1 is perfect."""
        return _balance(self.steps)

    @property
    def padding(self) -> float:
        """The share of processed tokens that are padding."""
        return _padding(self.steps)

    @property
    def fill(self) -> float:
        """The share of the micro-batches' capacity in use, padding included."""
        return _fill(self.steps)

    def partition(self, rank: int) -> list[int]:
        """A DP rank's sample indices over all steps, in the order it runs them."""
        rank = whole_number("rank", rank, least=0, most=self.layout.dp - 1)
        return [i for step in self.steps for batch in step.ranks[rank] for i in batch]

    def restore(self, results: Sequence[Iterable[T]], *, missing: Any = None) -> list[T]:
        """Put per-sample results back in input order.

        `results[r]` has one result for each sample of `partition(r)`, in that order. Leftover
        samples get `missing`.
        """
        if len(results) != self.layout.dp:
            raise ValueError(f"results has {len(results)} entries for {self.layout.dp} ranks")
        restored = [missing] * len(self.lengths)
        for rank, rank_results in enumerate(results):
            samples, values = self.partition(rank), list(rank_results)
            if len(values) != len(samples):
                raise ValueError(
                    f"results[{rank}] has {len(values)} entries for {len(samples)} samples"
                )
            for sample, value in zip(samples, values, strict=True):
                restored[sample] = value
        return restored

    def to_json(self) -> str:
        """The plan as versioned JSON. Equal plans give equal text."""
        document = {
            "format": FORMAT,
            "version": VERSION,
            "layout": asdict(self.layout),
            "lengths": self.lengths,
            "rollouts": self.rollouts,
            "costs": self.costs,
            "steps": [step.ranks for step in self.steps],
            "leftover": self.leftover,
        }
        return json.dumps(document, separators=(",", ":"))

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """Read what `to_json` wrote. A plan that breaks a rule raises `ValueError`."""
        try:
            document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the plan is not valid JSON: {error}") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'this JSON is not a plan: it lacks "format": "{FORMAT}"')
        if document.get("version") != VERSION:
            raise ValueError(
                f"the plan has version {document.get('version')!r}; this release reads {VERSION}"
            )
        try:
            layout = Layout(**document["layout"])
            lengths = sample_lengths("lengths", document["lengths"])
            rollouts = [
                whole_number("a rollout", n, least=0, most=len(lengths))
                for n in document["rollouts"]
            ]
            costs = [checked_cost("a cost", cost) for cost in document["costs"]]
            steps, leftover = document["steps"], document["leftover"]
            if not len(lengths) == len(rollouts) == len(costs):
                raise ValueError("lengths, rollouts and costs differ in size")
            _check_rules(layout, lengths, rollouts, steps, leftover)
        except KeyError as error:
            raise ValueError(f"the plan has no {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"the plan is damaged: {error}") from None
        return assemble(layout, steps, leftover, lengths, rollouts, costs)


def assemble(
    layout: Layout,
    placements: Iterable[Placement],
    leftover: Iterable[int],
    lengths: Sequence[int],
    rollouts: Sequence[int],
    costs: Sequence[float],
) -> Plan:
    """The plan whose steps have these placements."""
    columns = np.array(lengths, np.int64), np.array(rollouts, np.int64), np.array(costs, np.float64)
    return Plan(
        layout=layout,
        steps=tuple(_measure(ranks, layout, *columns) for ranks in placements),
        leftover=tuple(sorted(leftover)),
        lengths=tuple(lengths),
        rollouts=tuple(rollouts),
        costs=tuple(costs),
    )


def _measure(
    ranks: Placement, layout: Layout, lengths: np.ndarray, rollouts: np.ndarray, costs: np.ndarray
) -> Step:
    batches = list(chain.from_iterable(ranks))
    samples = np.fromiter(chain.from_iterable(batches), np.int64)
    edges = np.cumsum([0, *map(len, batches)])
    unit = layout.sample_multiple
    running = np.concatenate([[0], np.cumsum(-(-lengths[samples] // unit) * unit)])
    multiple = layout.micro_batch_multiple
    sizes = [round_up(size, multiple) for size in np.diff(running[edges]).tolist()]
    cap = layout.token_cap or max(sizes)
    step_costs = costs[samples].tolist()
    rank_edges = edges[:: len(ranks[0])].tolist()
    return Step(
        ranks=tuple(tuple(map(tuple, rank)) for rank in ranks),
        num_rollouts=len(set(rollouts[samples].tolist())),
        rank_costs=tuple(math.fsum(step_costs[start:end]) for start, end in pairwise(rank_edges)),
        bound=max(math.fsum(step_costs) / layout.dp, max(step_costs)),
        tokens=int(lengths[samples].sum()),
        padded_tokens=sum(sizes),
        capacity=sum(max(size, cap) for size in sizes),
    )


def _balance(steps: Sequence[Step]) -> float:
    bound = math.fsum(step.bound for step in steps)
    return max(1.0, math.fsum(max(step.rank_costs) for step in steps) / bound) if bound else 1.0


def _padding(steps: Sequence[Step]) -> float:
    padded = sum(step.padded_tokens for step in steps)
    return (padded - sum(step.tokens for step in steps)) / padded if padded else 0.0


def _fill(steps: Sequence[Step]) -> float:
    capacity = sum(step.capacity for step in steps)
    return sum(step.padded_tokens for step in steps) / capacity if capacity else 0.0


def _check_rules(
    layout: Layout, lengths: list[int], rollouts: list[int], steps: Any, leftover: Any
) -> None:
    parts = [[i for rank in ranks for batch in rank for i in batch] for ranks in steps]
    placed = [whole_number("a sample index", i, least=0) for i in chain(*parts, leftover)]
    if sorted(placed) != list(range(len(lengths))):
        raise ValueError("a sample is missing, unknown or placed twice")
    if sum(len({rollouts[i] for i in part}) for part in [*parts, leftover]) != len(set(rollouts)):
        raise ValueError("a rollout is split between steps")
    for number, (ranks, part) in enumerate(zip(steps, parts, strict=True)):
        if not part:
            raise ValueError(f"step {number} has no samples")
        if len(ranks) != layout.dp:
            raise ValueError(f"step {number} has {len(ranks)} ranks where dp is {layout.dp}")
        if len(set(map(len, ranks))) > 1 or len(ranks[0]) % layout.micro_batch_group:
            raise ValueError(
                f"step {number}'s ranks do not share a number of micro-batches "
                "that is a multiple of micro_batch_group"
            )
        for batch in chain.from_iterable(ranks):
            tokens = layout.micro_batch_tokens(lengths[i] for i in batch)
            over_cap = len(batch) > 1 and tokens > (layout.token_cap or tokens)
            if over_cap or len(batch) > (layout.micro_batch_size or len(batch)):
                raise ValueError(f"step {number} has a micro-batch over the layout's limit")
