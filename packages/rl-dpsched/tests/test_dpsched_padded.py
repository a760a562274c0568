"""Plans for trainers that pad, and the batch sampler. The rules' tests cover such layouts too."""

import json
import random
from itertools import chain

import pytest
from dpsched_reference import fits, splits

from rl_dpsched import BatchSampler, Layout, LeftoverWarning, PrefixTrees, plan


def square(n):
    return n * (n + 20)


def padded_cost(batch):
    return len(batch) * square(max(batch, default=0))


def test_a_micro_batch_costs_its_count_times_its_longest():
    lengths = [10, 2, 9, 3, 2, 2]
    (step,) = plan(lengths, Layout(dp=2, max_tokens_per_gpu=20, pad_to="longest")).steps
    assert sorted(zip(step.ranks, step.rank_costs, strict=True)) == [
        (((0, 2),), 20),
        (((1, 3, 4, 5),), 12),
    ]
    assert (step.tokens, step.padded_tokens) == (28, 32)


@pytest.mark.parametrize("limit", ["max_tokens_per_gpu", "micro_batch_size"])
def test_small_cases_against_exhaustive_search(limit):
    rng, ratios = random.Random(0), []
    for _ in range(60):
        lengths = [rng.randint(1, 30) for _ in range(rng.randint(3, 7))]
        size = rng.randint(30, 90) if limit == "max_tokens_per_gpu" else rng.randint(2, 4)
        layout = Layout(dp=2, pad_to="longest", **{limit: size})
        (step,) = plan(lengths, layout, cost=square).steps
        ranks = [[[lengths[i] for i in batch] for batch in rank] for rank in step.ranks]
        costs = [list(map(padded_cost, rank)) for rank in ranks]
        assert list(step.rank_costs) == list(map(sum, costs))
        assert all(rank == sorted(rank, reverse=True) for rank in costs)
        count, peak = min(
            (max(map(len, dealt)), max(sum(map(padded_cost, rank)) for rank in dealt))
            for batches in splits(tuple(lengths), len(lengths))
            if all(fits(batch, layout) for batch in batches)
            for dealt in splits(batches, 2)
        )
        assert step.num_micro_batches == count
        ratios.append(max(step.rank_costs) / peak)
        assert count > 1 or ratios[-1] == 1
    assert sum(ratios) / len(ratios) < 1.02


def test_a_plan_that_packs_is_stored_without_the_newer_fields():
    document = json.loads(plan([3, 4], Layout()).to_json())
    assert "shared" not in document
    assert "pad_to" not in document["layout"]


def test_a_seed_shuffles_whole_rollouts_but_not_those_carried():
    options = {"rollout_ids": [i // 2 for i in range(42)], "global_batch_size": 4}
    first = plan([5] * 42, Layout(), leftover="carry", seed=1, **options)
    assert first.steps[0].samples != tuple(range(8))
    assert all({i ^ 1 for i in step.samples} == set(step.samples) for step in first.steps)
    second = plan([5] * 42, Layout(), leftover="carry", carry_from=first, seed=2, **options)
    assert second.steps[0].samples[:2] == (0, 1)


def test_data_loaders_on_every_rank_cover_each_epoch_once():
    data = pytest.importorskip("torch.utils.data")
    rng = random.Random(0)
    lengths = [rng.randint(1, 100) for _ in range(90)]
    layout = Layout(dp=3, max_tokens_per_gpu=200, pad_to="longest")
    options = {"global_batch_size": 36, "leftover": "last_step"}
    samplers = [BatchSampler(lengths, layout, rank=rank, **options) for rank in range(3)]
    loaders = [data.DataLoader(range(90), batch_sampler=sampler) for sampler in samplers]
    epochs = []
    for epoch in (0, 1, 0):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        ranks = [[batch.tolist() for batch in loader] for loader in loaders]
        assert list(map(len, ranks)) == [len(loaders[0])] * 3
        assert sorted(chain(*chain(*ranks))) == list(range(90))
        assert all(0 < len(b) * max(lengths[i] for i in b) <= 200 for b in chain(*ranks))
        epochs.append(ranks)
    assert epochs[0] == epochs[2] != epochs[1]


def test_the_sampler_takes_trees_and_reports_what_it_leaves_out():
    trees = PrefixTrees([[1, 2, 3, 4], [5, 6, 7], [1, 2, 3], [5, 6, 7, 8], [9]])
    with pytest.warns(LeftoverWarning):
        samplers = [
            BatchSampler(trees, Layout(dp=2), rank=rank, global_batch_size=4, seed=None)
            for rank in range(2)
        ]
    assert sorted(map(list, samplers)) == [[[1, 3]], [[2, 0]]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BatchSampler([1, 2], Layout(dp=2), rank=2), "rank must be at most 1"),
        (lambda: BatchSampler([1], Layout(dp=2, pad_to="longest"), rank=0), "cannot fill"),
        (lambda: BatchSampler([1], Layout(), rank=0, leftover="carry"), "leftover must be"),
        (lambda: Layout(pad_to="no"), "pad_to must be"),
        (lambda: plan([1], Layout(), seed="a"), "seed must be an integer"),
        (lambda: plan(PrefixTrees([[1]]), Layout(pad_to="longest")), "pad_to"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
