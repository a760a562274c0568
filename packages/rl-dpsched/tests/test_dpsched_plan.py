"""Known values, leftovers, the stored form and bad arguments."""

import json

import numpy as np
import pytest

from rl_dpsched import Layout, LeftoverWarning, Plan, plan


def count(lengths, **layout):
    return plan(lengths, Layout(**layout)).steps[0].num_micro_batches


def test_three_sixes_under_a_cap_of_ten_take_three_micro_batches():
    assert count([6, 6, 6], max_tokens_per_gpu=10) == 3


def test_fewer_samples_than_slots_gives_empty_micro_batches_or_a_refusal():
    layout = Layout(dp=4, micro_batch_group=2, max_tokens_per_gpu=10)
    ranks = plan([5, 4, 3], layout).steps[0].ranks
    assert ranks == (((0,), ()), ((1,), ()), ((2,), ()), ((), ()))
    with pytest.raises(ValueError, match="3 samples cannot fill 2 micro-batches on each of 4"):
        plan([5, 4, 3], layout, allow_empty=False)


@pytest.mark.parametrize(
    ("lengths", "cap", "padding"),
    [
        ([5, 5], 7, {"cp": 2}),
        ([5, 4], 11, {"tp": 4}),
        ([5, 5], 15, {"chunk": 8}),
        ([1, 1], 15, {"cp": 2, "chunk": 4}),
        ([5, 4], 15, {"pad_multiple": 8}),
        ([8, 8], 11, {"cp": 2, "tp": 3}),
    ],
)
def test_padding_counts_against_the_cap(lengths, cap, padding):
    assert count(lengths, max_tokens_per_gpu=cap, **padding) == 2
    assert count(lengths, max_tokens_per_gpu=cap + 1, **padding) == 1


def test_measures():
    result = plan([30, 5, 3], Layout(dp=2, cp=2, max_tokens_per_gpu=8))
    (step,) = result.steps
    assert step.ranks == (((0,),), ((1, 2),))
    assert (step.samples, step.rank_costs, step.bound) == ((0, 1, 2), (32, 12), 32)
    assert (step.balance, step.padding, step.fill) == (1, 6 / 44, 44 / 48)
    assert (result.balance, result.padding, result.fill) == (1, 6 / 44, 44 / 48)
    assert plan([2, 2, 2, 9, 1, 1], Layout(dp=2), global_batch_size=3).balance == 13 / 12


def test_leftover_is_reported():
    with pytest.warns(LeftoverWarning, match=r"1 of 3 rollouts \(2 samples\)") as caught:
        result = plan([1] * 5, Layout(), rollout_ids=list("bacbc"), global_batch_size=2)
    assert (result.steps[0].samples, result.leftover) == ((0, 1, 3), (2, 4))
    assert caught[0].filename == __file__


def test_carrying_over_trains_every_rollout_once_and_in_order():
    earlier, waiting, trained = None, [], []
    for batch, rollouts in enumerate([2, 0, 3, 7]):
        ids = [rollout for rollout in range(rollouts) for _ in range(2)]
        new = [(batch, rollout) for rollout in ids]
        lengths = [10 * batch + rollout + 1 for rollout in ids]
        options = {"global_batch_size": 4, "leftover": "carry", "carry_from": earlier}
        earlier = plan(lengths, Layout(dp=2), rollout_ids=ids, **options)
        samples = waiting + new
        assert list(earlier.lengths) == [10 * b + rollout + 1 for b, rollout in samples]
        trained += [[samples[i] for i in step.samples] for step in earlier.steps]
        waiting = [samples[i] for i in earlier.leftover]
        earlier = Plan.from_json(earlier.to_json())
    everything = [(b, r) for b, n in enumerate([2, 0, 3, 7]) for r in range(n) for _ in range(2)]
    assert trained == [everything[:8], everything[8:16], everything[16:]]


def test_restore_checks_sizes_and_marks_leftovers():
    result = plan([1, 9, 5], Layout(dp=2), global_batch_size=2, leftover="carry")
    assert result.restore([["nine"], ["one"]], missing="-") == ["one", "nine", "-"]
    with pytest.raises(ValueError, match="results has 1 entries for 2 ranks"):
        result.restore([["nine"]])
    with pytest.raises(ValueError, match=r"results\[1\] has 0 entries for 1 samples"):
        result.restore([["nine"], []])
    with pytest.raises(ValueError, match="rank must be at most 1"):
        result.partition(2)


def test_arrays_read_like_lists():
    lengths, ids = np.array([5, 3, 4], np.int32), np.array([7, 7, 8])
    expected = plan([5, 3, 4], Layout(dp=2), rollout_ids=[0, 0, 1]).to_json()
    assert plan(lengths, Layout(dp=np.int64(2)), rollout_ids=ids).to_json() == expected
    assert plan(list(lengths), Layout(dp=2), rollout_ids=list(ids)).to_json() == expected


def test_the_largest_sizes_do_not_overflow():
    most = 2**31 - 1
    layout = Layout(dp=2, cp=2**20, max_tokens_per_gpu=most)
    result = plan([most] * 5, layout, cost=lambda n: n**5)
    assert (result.steps[0].padded_tokens, result.balance) == (5 * 2**31, 1.2)


VERSION_1 = {
    "format": "rl-dpsched-plan",
    "version": 1,
    "layout": {"dp": 2, "max_tokens_per_gpu": 10},
    "lengths": [8, 4, 4, 3],
    "rollouts": [0, 1, 1, 2],
    "costs": [8.0, 4.0, 4.0, 3.0],
    "steps": [[[[0]], [[1, 2]]]],
    "leftover": [3],
}


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_version_1_loads(encoding):
    text = json.dumps(VERSION_1, indent=1)
    layout = Layout(dp=2, max_tokens_per_gpu=10)
    expected = plan(
        [8, 4, 4, 3], layout, rollout_ids=list("abbc"), global_batch_size=2, leftover="carry"
    )
    assert Plan.from_json(text.encode(encoding) if encoding else "\ufeff" + text) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a plan"),
        ({"version": 2}, "version 2"),
        ({"leftover": []}, "missing, unknown or placed twice"),
        ({"steps": [[[[0]], [[1]]]], "leftover": [2, 3]}, "split between steps"),
        ({"steps": [[[[0, 1]], [[2]]]]}, "over the layout's limit"),
        ({"steps": [[[[0]], [[1], [2]]]]}, "number of micro-batches"),
        ({"steps": [[[[0], [1, 2]]]]}, "1 ranks where dp is 2"),
        ({"steps": 3}, "damaged"),
        ({"costs": [1.0]}, "differ in size"),
        ({"layout": {"dp": 0}}, "dp must be at least 1"),
    ],
)
def test_a_damaged_plan_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Plan.from_json(json.dumps(VERSION_1 | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": []}, "lengths is empty"),
        ({"lengths": [3, 0]}, r"lengths\[1\] must be at least 1"),
        ({"lengths": [3, 2**31]}, r"lengths\[1\] must be at most"),
        ({"lengths": [3, 2.5]}, r"lengths\[1\] must be an integer"),
        ({"lengths": [True, 2]}, r"lengths\[0\] must be an integer"),
        ({"lengths": "32"}, "lengths must be a sequence"),
        ({"layout": {"dp": 2}}, "layout must be a Layout"),
        ({"rollout_ids": [0]}, "rollout_ids has 1 entries for 2 samples"),
        ({"rollout_ids": [0, None]}, r"rollout_ids\[1\] is None"),
        ({"rollout_ids": [0, float("nan")]}, r"rollout_ids\[1\] is nan"),
        ({"rollout_ids": [0, [1]]}, r"rollout_ids\[1\] must be hashable"),
        ({"global_batch_size": 0}, "global_batch_size must be at least 1"),
        ({"global_batch_size": 3}, r"num_rollouts \(2\) is under global_batch_size \(3\)"),
        ({"cost": {"hidden_size": 8}}, "cost must be a CostModel or a function"),
        ({"cost": lambda n: -n}, r"cost\(3\) must be from 0"),
        ({"cost": lambda n: float("nan")}, r"cost\(3\) must be from 0"),
        ({"cost": lambda n: None}, r"cost\(3\) must be a number"),
        ({"leftover": "drop"}, "leftover must be one of"),
        ({"carry_from": [1]}, "carry_from must be a Plan"),
        ({"tolerance": -1}, "tolerance must be"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan(**{"lengths": [3, 2], "layout": Layout()} | change)


@pytest.mark.parametrize("name", Layout.__dataclass_fields__)
@pytest.mark.parametrize("value", [0, -1, 2.0, "2", True, 2**40])
def test_a_bad_layout_size_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
        Layout(**{name: value})


def test_layouts_that_contradict_or_exceed_the_limits_are_refused():
    with pytest.raises(ValueError, match="max_tokens_per_gpu or micro_batch_size, not both"):
        Layout(max_tokens_per_gpu=8, micro_batch_size=1)
    with pytest.raises(ValueError, match=r"dp \* micro_batch_group must be at most"):
        Layout(dp=10**9)
