"""The five rules over random inputs, and small cases against exhaustive search."""

import os
import random
import subprocess
import sys
from itertools import chain

import pytest
from dpsched_reference import best_possible, check_rules, fits, splits, tokens
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_dpsched import Layout, Plan, plan

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=250)

COSTS = [None, lambda n: n * (n + 20), lambda n: 0, lambda n: 1 / n, lambda n: n % 7 * 1e150]


@st.composite
def layouts(draw):
    small = st.sampled_from([1, 1, 2, 3, 4])
    limits = st.one_of(
        st.fixed_dictionaries({"max_tokens_per_gpu": st.integers(1, 150)}),
        st.fixed_dictionaries({}, optional={"micro_batch_size": st.integers(1, 5)}),
    )
    names = ["cp", "tp", "micro_batch_group", "chunk", "pad_multiple"]
    sizes = {"dp": draw(st.integers(1, 6)), **{name: draw(small) for name in names}}
    return Layout(**sizes, **draw(limits), pad_to=draw(st.sampled_from([None, None, "longest"])))


@seeded
@given(
    samples=st.lists(st.tuples(st.integers(1, 120), st.integers(0, 20)), min_size=1, max_size=60),
    layout=layouts(),
    per_step=st.integers(1, 21),
    cost=st.sampled_from(COSTS),
    leftover=st.sampled_from(["carry", "last_step"]),
)
def test_every_plan_keeps_the_rules(samples, layout, per_step, cost, leftover):
    lengths, ids = zip(*samples, strict=True)
    options = {"rollout_ids": ids, "global_batch_size": per_step, "leftover": leftover}
    result = plan(lengths, layout, cost=cost, **options)

    steps = [step.ranks for step in result.steps]
    check_rules(steps, result.leftover, lengths, ids, per_step, layout)
    full, rest = divmod(len(set(ids)), per_step)
    last = [rest] if rest and leftover == "last_step" else []
    assert [step.num_rollouts for step in result.steps] == [per_step] * full + last
    for step in result.steps:
        batches = [[lengths[i] for i in batch] for batch in chain(*step.ranks)]
        assert step.padded_tokens == sum(tokens(batch, layout) for batch in batches)
        for rank in step.ranks:
            filled = min(len(rank), sum(map(len, rank)))
            assert all(rank[:filled])
    assert result == plan(lengths, layout, cost=cost, **options)
    assert Plan.from_json(result.to_json()) == result
    restored = result.restore([result.partition(rank) for rank in range(layout.dp)])
    assert restored == [None if i in result.leftover else i for i in range(len(lengths))]


@seeded
@given(lengths=st.lists(st.integers(1, 60), min_size=1, max_size=7), layout=layouts())
def test_without_empty_micro_batches_it_refuses_only_the_impossible(lengths, layout):
    possible = any(
        len(parts) % (layout.dp * layout.micro_batch_group) == 0
        and all(fits(part, layout) for part in parts)
        for parts in splits(tuple(lengths), len(lengths))
    )
    if not possible:
        with pytest.raises(ValueError, match="cannot fill"):
            plan(lengths, layout, allow_empty=False)
        return
    ranks = plan(lengths, layout, allow_empty=False).steps[0].ranks
    check_rules([ranks], [], lengths, range(len(lengths)), len(lengths), layout)
    assert all(chain(*ranks))


@pytest.mark.parametrize("cost", [lambda n: n, lambda n: n * (n + 20)], ids=["linear", "square"])
@pytest.mark.parametrize("cases", [50, pytest.param(200, marks=pytest.mark.slow)])
def test_small_cases_match_exhaustive_search(cost, cases):
    rng = random.Random(0)
    for _ in range(cases):
        lengths = [rng.randint(1, 30) for _ in range(rng.randint(3, 8))]
        layout = Layout(
            dp=rng.randint(1, 4),
            max_tokens_per_gpu=rng.randint(10, 50),
            micro_batch_group=rng.choice([1, 1, 2]),
        )
        step = plan(lengths, layout, cost=cost, tolerance=0).steps[0]
        found = max(step.rank_costs), step.num_micro_batches
        assert found == best_possible(lengths, layout, cost), (lengths, layout)


def test_small_static_cases_match_exhaustive_search():
    rng = random.Random(1)
    for dp, size in [(2, 1), (2, 2), (2, 4), (4, 2)] * 8:
        lengths = tuple(rng.randint(1, 99) for _ in range(8))
        step = plan(lengths, Layout(dp=dp, micro_batch_size=size)).steps[0]
        equal = (p for p in splits(lengths, dp) if set(map(len, p)) == {8 // dp})
        assert max(step.rank_costs) == min(max(map(sum, parts)) for parts in equal)
        assert set(map(len, chain(*step.ranks))) == {size}


def test_other_processes_make_the_same_plan_without_torch():
    script = """
import random, sys
from rl_dpsched import Layout, compat, plan
rng = random.Random(0)
lengths = [rng.randint(1, 4000) for _ in range(300)]
ids = [f"rollout {rng.randrange(90)}" for _ in lengths]
random.seed()
result = plan(lengths, Layout(dp=16, cp=2, max_tokens_per_gpu=2048), rollout_ids=ids,
              global_batch_size=40, cost=lambda n: n ** 2, leftover="last_step")
print("torch" in sys.modules, result.to_json())
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, text=True
        )
        for seed in ("1", "2")
    )
    assert first == second
    assert first.startswith("False {")
