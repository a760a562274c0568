"""Prefix trees against sets of prefixes, which need no tree."""

import random
import tracemalloc
from itertools import chain

import numpy as np
import pytest
from dpsched_reference import splits, tokens
from dpsched_workloads import QWEN3_8B, episodes
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_dpsched import Layout, Plan, PrefixTrees, plan

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)


def random_samples(rng, most=14):
    """Samples that branch anywhere, repeat each other and contain each other."""
    samples = []
    for _ in range(rng.randint(1, most)):
        stem = rng.choice(samples)[: rng.randint(0, 12)] if samples else []
        samples.append(stem + rng.choices([0, 1, 256, 70000], k=rng.randint(not stem, 5)))
    return samples


def prefixes(samples):
    return {tuple(sample[:end]) for sample in samples for end in range(1, len(sample) + 1)}


def common_length(one, other):
    return int(np.cumprod(one[: len(other)] == other[: len(one)]).sum())


def real_cost(samples, cost):
    return sum(cost(len(prefix)) - cost(len(prefix) - 1) for prefix in prefixes(samples))


def check_forest(forest, samples):
    assert [forest.tokens[path].tolist() for path in forest.paths] == samples
    seen = np.zeros((len(forest.tokens),) * 2, bool)
    for path in forest.paths:
        assert forest.depths[path].tolist() == list(range(len(path)))
        seen[np.ix_(path, path)] |= np.tri(len(path), dtype=bool)
    rows = np.arange(len(seen))
    assert (seen == (rows <= rows[:, None]) & (rows[:, None] < forest.subtree_ends)).all()
    assert forest.cu_seqlens.tolist() == [*rows[forest.depths == 0], len(rows)]


@pytest.mark.parametrize(
    ("samples", "size"),
    [
        ([[1, 2, 3], [4, 2, 3]], 6),
        ([[1, 2, 3], [1, 5, 3]], 5),
        ([[1, 2, 3], [1, 2, 4]], 4),
        ([[1, 2, 3], [1, 2, 3]], 3),
        ([[1, 2, 3, 0], [1, 2], [1, 2, 3]], 4),
        ([list(range(2 * turn)) for turn in range(200, 0, -1)], 400),
        ([], 0),
    ],
)
def test_each_distinct_token_is_stored_once(samples, size):
    forest = PrefixTrees(samples, min_shared=1).forest()
    assert len(forest.tokens) == size
    check_forest(forest, samples)


def test_any_choice_of_random_samples_is_a_forest():
    rng = random.Random(0)
    for _ in range(300):
        samples = random_samples(rng)
        chosen = rng.sample(range(len(samples)), rng.randint(0, len(samples)))
        kept, trees = [samples[i] for i in chosen], PrefixTrees(samples, min_shared=1)
        check_forest(forest := trees.forest(chosen), kept)
        assert len(forest.tokens) == len(prefixes(kept))
        assert trees.costs([chosen, []], QWEN3_8B) == [real_cost(kept, QWEN3_8B), 0]
        # Neither the other samples nor the integers' type changes the layout.
        alone = PrefixTrees([np.array(each, np.int64) for each in kept], min_shared=1).forest()
        assert alone.tokens.tolist() == forest.tokens.tolist()


def test_a_token_is_shared_only_while_the_keys_agree():
    rng = random.Random(1)
    for _ in range(100):
        marked = random_samples(rng)
        samples = [[token % 2 for token in sample] for sample in marked]
        keys = [np.array([[[7, token // 2]] for token in sample]) for sample in marked]
        check_forest(forest := PrefixTrees(samples, keys=keys, min_shared=1).forest(), samples)
        assert len(forest.tokens) == len(prefixes(marked))


@pytest.mark.parametrize("has_keys", [False, True])
def test_long_samples_share_up_to_where_they_part(has_keys):
    rng, places = random.Random(2), [1, 1023, 1024, 1025, 4095, 4096, 4097, 5000]
    for _ in range(100):
        samples = [np.ones(rng.choice(places), np.int32) for _ in range(rng.randint(1, 6))]
        for sample in samples:
            sample[rng.choice(places) :] = rng.choice([0, 256])
            sample.flags.writeable = rng.random() < 0.5
        keys = [np.zeros_like(sample) for sample in samples] if has_keys else None
        forest = PrefixTrees(samples, keys=keys, min_shared=1).forest()
        assert all(map(np.array_equal, (forest.tokens[path] for path in forest.paths), samples))
        shared = [
            max((common_length(sample, other) for other in samples[:at]), default=0)
            for at, sample in enumerate(samples)
        ]
        assert len(forest.tokens) == sum(map(len, samples)) - sum(shared)


def test_a_writable_array_is_copied_and_a_read_only_one_is_not():
    samples = np.random.default_rng(0).integers(0, 1000, (8, 50_000), np.int32)
    trees, expected = PrefixTrees(samples), samples[0].tolist()
    samples[0] += 1
    assert trees.forest([0]).tokens.tolist() == expected
    samples.flags.writeable = False
    tracemalloc.start()
    PrefixTrees(samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples.nbytes / 10


def test_an_opening_token_or_two_makes_no_tree():
    samples = [[1, 2, 3, 4], [1, 2, 5], [1, 2], [1, 2], [1, 2, 3, 6]]
    assert sorted(PrefixTrees(samples).cut(None)) == [[0, 4], [1], [2], [3]]


@pytest.mark.parametrize("opening", [[], [1, 2]])
def test_samples_that_share_nothing_get_the_plain_plan(opening):
    samples = [opening + each for each in episodes(40, task=range(9, 300), answers=1, turns=1)]
    layout = Layout(dp=4, cp=2, max_tokens_per_gpu=256)
    plain = plan(list(map(len, samples)), layout, cost=QWEN3_8B)
    assert plan(PrefixTrees(samples), layout, cost=QWEN3_8B) == plain


def test_a_cut_fits_and_no_cut_of_the_depth_first_order_repeats_less():
    rng = random.Random(2)
    for _ in range(200):
        samples, limit = sorted(random_samples(rng, 7)), rng.randint(1, 16)

        def size(part, samples=samples):
            return len(prefixes(samples[i] for i in part))

        def fits(part, samples=samples, limit=limit):
            return size(part) <= max(limit, *(len(samples[i]) for i in part))

        cut = PrefixTrees(samples, min_shared=1).cut(limit)
        assert sorted(chain(*cut)) == list(range(len(samples)))
        assert all(map(fits, cut))
        assert sum(map(size, cut)) <= min(
            sum(map(size, parts))
            for parts in splits(tuple(range(len(samples))), len(samples))
            if all(part[-1] - part[0] < len(part) and fits(part) for part in parts)
        )


def test_branches_that_are_not_neighbours_may_stay_together():
    samples = [[9] * 5 + [branch] * size for branch, size in enumerate([6, 6, 4, 4])]
    assert [sorted(len(samples[i]) for i in part) for part in PrefixTrees(samples).cut(15)] == [
        [9, 11]
    ] * 2


def test_a_chain_over_the_limit_stays_whole():
    trees = PrefixTrees([list(range(5 * turn)) for turn in range(1, 201)])
    assert trees.cut(64) == [list(range(200))]
    result = plan(trees, Layout(max_tokens_per_gpu=64))
    assert result.steps[0].tokens == 1000
    assert Plan.from_json(result.to_json()) == result


@seeded
@given(
    seed=st.integers(0, 10**6),
    layout=st.builds(
        Layout,
        dp=st.integers(1, 4),
        cp=st.integers(1, 2),
        tp=st.integers(1, 3),
        micro_batch_group=st.integers(1, 2),
        max_tokens_per_gpu=st.none() | st.integers(1, 40),
    ),
    per_step=st.integers(8, 40),
    allow_empty=st.booleans(),
)
def test_a_plan_of_trees_keeps_the_rules_and_knows_its_cost(seed, layout, per_step, allow_empty):
    samples = random_samples(random.Random(seed), 40)
    trees, lengths = PrefixTrees(samples, min_shared=1), list(map(len, samples))
    options = {"global_batch_size": per_step, "leftover": "carry", "allow_empty": allow_empty}

    def cost(n):
        return n * (n + 20)

    try:
        plain = plan(lengths, layout, cost=cost, **options)
    except ValueError:
        return
    result = plan(trees, layout, cost=cost, **options)
    assert Plan.from_json(result.to_json()) == result
    assert [step.samples for step in result.steps] == [step.samples for step in plain.steps]
    for step, unshared in zip(result.steps, plain.steps, strict=True):
        assert {len(rank) % layout.micro_batch_group for rank in step.ranks} == {0}
        assert [len(rank) for rank in step.ranks] == [step.num_micro_batches] * layout.dp
        assert allow_empty or all(chain(*step.ranks))
        padded = 0
        for batch in chain(*step.ranks):
            sizes = np.diff(trees.forest(batch).cu_seqlens).tolist()
            padded += (held := tokens(sizes, layout))
            is_chain = sum(sizes) == max((lengths[i] for i in batch), default=0)
            assert is_chain or held <= (layout.token_cap or held)
        assert step.padded_tokens == padded
        if result.shared:
            assert list(step.rank_costs) == [
                sum(real_cost([samples[i] for i in batch], cost) for batch in rank)
                for rank in step.ranks
            ]
        assert max(step.rank_costs) <= 1.005 * max(unshared.rank_costs)


@pytest.mark.parametrize(
    ("samples", "dp", "cap", "most"),
    [
        (episodes(16), 4, 2048, 1.001),
        (episodes(64, system=30, sampled=range(8, 200)), 8, 4096, 1.03),
        (episodes(8, task=30, answers=8, turns=1, sampled=range(100, 2000)), 8, 8192, 1.04),
        (episodes(7, system=500, sampled=range(8, 200)), 3, None, 1.15),
    ],
    ids=["whole trees", "one system prompt", "short prompts", "one tree"],
)
def test_the_busiest_rank_is_near_its_share_of_the_distinct_tokens(samples, dp, cap, most):
    trees = PrefixTrees(samples)
    result = plan(trees, Layout(dp=dp, max_tokens_per_gpu=cap))
    assert max(result.steps[0].rank_costs) <= most * len(trees.forest().tokens) / dp
    computed = sum(len(trees.forest(batch).tokens) for batch in chain(*result.steps[0].ranks))
    assert result.saved == pytest.approx(1 - computed / sum(map(len, samples)))


def test_each_sample_may_bring_its_own_cost():
    result = plan([5, 5, 5, 5], Layout(dp=2), cost=np.array([3, 1, 1, 1]))
    assert sorted(result.steps[0].ranks) == [((0,),), ((1, 2, 3),)]


TWINS = PrefixTrees([[1, 2, 3], [1, 2, 3]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PrefixTrees([[1], []]), r"samples\[1\] must be a list or array of one or more"),
        (lambda: PrefixTrees([1, 2]), r"samples\[0\] must be a list"),
        (lambda: PrefixTrees(["text"]), r"samples\[0\] must be a list"),
        (lambda: PrefixTrees([[1.5]]), r"samples\[0\] must be a list"),
        (lambda: PrefixTrees([[-100]]), r"samples\[0\] must be a list"),
        (lambda: PrefixTrees([np.array([5, -100], np.int32)]), "each from 0 to"),
        (lambda: PrefixTrees([np.array([2**32 + 5])]), "each from 0 to"),
        (lambda: PrefixTrees([np.ones(2)]), "got float64"),
        (lambda: PrefixTrees([[1, 2]], keys=[[1]]), r"keys\[0\] has shape \[1\], not \[2\]"),
        (lambda: PrefixTrees([[1, 2]], keys=[]), "keys has 0 entries for 1 samples"),
        (lambda: TWINS.forest([2]), "a sample index must be at most 1"),
        (lambda: TWINS.forest([1, 1]), "the same index twice"),
        (lambda: TWINS.cut(0), "max_tokens must be at least 1"),
        (lambda: plan(TWINS, Layout(micro_batch_size=2)), "not by micro_batch_size"),
        (lambda: plan(TWINS, Layout(), cost=[1, 2]), "for trees, cost must be"),
        (lambda: plan(TWINS, Layout(), carry_from=plan([1], Layout())), "carry_from"),
        (lambda: plan(TWINS, Layout(dp=3), allow_empty=False), "cannot fill"),
        (lambda: plan([1, 2], Layout(), cost=[1]), "cost has 1 entries for 2 samples"),
        (
            lambda: Plan.from_json(plan(TWINS, Layout()).to_json().replace("[0,3]", "[3,0]")),
            "shares more tokens",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
