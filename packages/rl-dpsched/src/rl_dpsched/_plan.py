"""A finished plan: its placement, its measures and its stored form."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np

from rl_dpsched._checks import sample_lengths, whole_number
from rl_dpsched._cost import checked_cost
from rl_dpsched._layout import Layout
from rl_dpsched._rules import check_rules

T = TypeVar("T")
Placement = Sequence[Sequence[Sequence[int]]]

FORMAT = "rl-dpsched-plan"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Step:
    """One optimizer step.

    Attributes:
        ranks: `ranks[r][m]` holds the sample indices of DP rank `r`'s micro-batch `m`, ascending
            or, for trees, depth first. Every rank has as many micro-batches. A rank with fewer
            samples or trees than that ends with empty ones.
        num_rollouts: Rollouts in the step.
        rank_costs: Each rank's total cost.
        bound: `max(mean rank cost, heaviest sample)`, which no placement can beat.
        tokens: Tokens in the step's samples; for trees, each micro-batch's distinct ones.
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
        rollouts: Each sample's rollout, counted from 0 in the order that they fill steps.
        costs: Each sample's cost, at its padded length. In a tree, what it adds to the cost of the
            samples before it.
        shared: For trees, each sample's tokens that the sample before it in its micro-batch has
            computed already. Otherwise empty.
    """

    layout: Layout
    steps: tuple[Step, ...]
    leftover: tuple[int, ...]
    lengths: tuple[int, ...] = field(repr=False)
    rollouts: tuple[int, ...] = field(repr=False)
    costs: tuple[float, ...] = field(repr=False)
    shared: tuple[int, ...] = field(default=(), repr=False)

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

    @property
    def saved(self) -> float:
        """The share of the steps' tokens that trees spare the model."""
        spared = sum(self.shared)
        return spared / (spared + sum(step.tokens for step in self.steps)) if spared else 0.0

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
            samples = self.partition(rank)
            values = list(rank_results)
            if len(values) != len(samples):
                raise ValueError(
                    f"results[{rank}] has {len(values)} entries for {len(samples)} samples"
                )
            for sample, value in zip(samples, values, strict=True):
                restored[sample] = value
        return restored

    def to_json(self) -> str:
        """The plan as versioned JSON. Equal plans give equal text."""
        # What is not in use is left out, so that a release without it reads the plan.
        layout = asdict(self.layout)
        if not self.layout.pad_to:
            del layout["pad_to"]
        document = {
            "format": FORMAT,
            "version": VERSION,
            "layout": layout,
            "lengths": self.lengths,
            "rollouts": self.rollouts,
            "costs": self.costs,
            "steps": [step.ranks for step in self.steps],
            "leftover": self.leftover,
            **({"shared": self.shared} if self.shared else {}),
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
            steps = document["steps"]
            leftover = document["leftover"]
            shared = [whole_number("shared", n, least=0) for n in document.get("shared", ())]
            if not len(lengths) == len(rollouts) == len(costs) == len(shared or lengths):
                raise ValueError("lengths, rollouts, costs and shared differ in size")
            check_rules(layout, lengths, rollouts, shared, steps, leftover)
        except KeyError as error:
            raise ValueError(f"the plan has no {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"the plan is damaged: {error}") from None
        return assemble(layout, steps, leftover, lengths, rollouts, costs, shared)


def assemble(
    layout: Layout,
    placements: Iterable[Placement],
    leftover: Iterable[int],
    lengths: Sequence[int],
    rollouts: Sequence[int],
    costs: Sequence[float],
    shared: Sequence[int] = (),
) -> Plan:
    """The plan whose steps have these placements."""
    columns = [np.array(each, np.int64) for each in (lengths, shared or [0] * len(costs), rollouts)]
    columns.append(np.array(costs, np.float64))
    return Plan(
        layout=layout,
        steps=tuple(_measure(ranks, layout, *columns) for ranks in placements),
        leftover=tuple(sorted(leftover)),
        lengths=tuple(lengths),
        rollouts=tuple(rollouts),
        costs=tuple(costs),
        shared=tuple(shared),
    )


def _measure(
    ranks: Placement,
    layout: Layout,
    lengths: np.ndarray,
    shared: np.ndarray,
    rollouts: np.ndarray,
    costs: np.ndarray,
) -> Step:
    batches = list(chain.from_iterable(ranks))
    samples = np.fromiter(chain.from_iterable(batches), np.int64)
    edges = np.cumsum([0, *map(len, batches)])
    added = lengths[samples] - shared[samples]
    # A tree is padded as one sequence. A sample that shares nothing starts one.
    roots = np.flatnonzero(shared[samples] == 0)
    trees = np.add.reduceat(added, roots).tolist()
    spans = pairwise(np.searchsorted(roots, edges).tolist())
    sizes = [layout.micro_batch_tokens(trees[start:end]) for start, end in spans]
    cap = layout.token_cap or max(sizes)
    step_costs = costs[samples].tolist()
    rank_edges = edges[:: len(ranks[0])].tolist()
    return Step(
        ranks=tuple(tuple(map(tuple, rank)) for rank in ranks),
        num_rollouts=len(set(rollouts[samples].tolist())),
        rank_costs=tuple(math.fsum(step_costs[start:end]) for start, end in pairwise(rank_edges)),
        bound=max(math.fsum(step_costs) / layout.dp, max(step_costs)),
        tokens=int(added.sum()),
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
