import random
import subprocess
import sys
from itertools import chain, islice, product
from types import SimpleNamespace

import pytest
from dpsched_baselines import first_fit_decreasing, karmarkar_karp, score
from dpsched_reference import check_rules
from dpsched_workloads import STANDARD, flops

from rl_dpsched import Layout, LeftoverWarning
from rl_dpsched.compat import build_dp_schedule

TINY = {
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_query_groups": 2,
    "kv_channels": 8,
    "ffn_hidden_size": 64,
    "num_layers": 2,
    "vocab_size": 32,
}
QWEN = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_query_groups": 8,
    "kv_channels": 128,
    "ffn_hidden_size": 12288,
    "num_layers": 36,
    "vocab_size": 151936,
}


def schedule(lengths, dp, *, cp=1, vpp=1, group=1, per_step=None, ids=None, cap=None, **options):
    args = {
        **TINY,
        "num_experts": None,
        "micro_batch_size": 1,
        "use_dynamic_batch_size": cap is not None,
        "max_tokens_per_gpu": cap,
        "balance_data": False,
        "balance_by_flops": False,
    }
    config = {"dp_size": dp, "cp_size": cp, "vpp_size": vpp}
    return build_dp_schedule(
        SimpleNamespace(**args | options),
        config | {"microbatch_group_size_per_vp_stage": group},
        lengths,
        global_batch_size=per_step or len(lengths),
        rollout_indices=ids or list(range(len(lengths))),
    )


def steps_of(result):
    partitions, positions, counts, _ = result
    runs = []
    for partition, batches in zip(partitions, positions, strict=True):
        assert list(chain(*batches)) == list(range(len(partition)))
        assert len(batches) == sum(counts)
        assert all(batches)
        runs.append(iter([[partition[i] for i in batch] for batch in batches]))
    return [[list(islice(run, count)) for run in runs] for count in counts]


def test_static_runs_go_to_ranks_in_turn():
    assert schedule([5] * 8, 2, micro_batch_size=2) == (
        [[0, 1, 4, 5], [2, 3, 6, 7]],
        [[[0, 1], [2, 3]], [[0, 1], [2, 3]]],
        [2],
        [8],
    )


def test_static_balance_is_karmarkar_karp():
    assert schedule([1, 2, 3, 4, 5, 7, 9, 10], 2, balance_data=True)[0] == [
        [1, 2, 5, 6],
        [0, 3, 4, 7],
    ]
    lengths = random.Random(0).sample(range(1, 9000), 96)
    runs = [flops(a) + flops(b) for a, b in zip(lengths[::2], lengths[1::2], strict=True)]
    expected = [[2 * run + i for run in part for i in (0, 1)] for part in karmarkar_karp(runs, 4)]
    assert schedule(lengths, 4, micro_batch_size=2, balance_data=True, **QWEN)[0] == expected


@pytest.mark.parametrize("pattern", [2, [1, 0, 1, 0]])
def test_experts_weigh_like_a_dense_model_of_the_same_active_width(pattern):
    lengths = STANDARD["math"].lengths(0)
    options = {"cap": 16384, "balance_by_flops": True, "num_layers": 4}
    experts = {
        "num_experts": 8,
        "moe_ffn_hidden_size": 500,
        "moe_router_topk": 2,
        "moe_shared_expert_intermediate_size": 136,
        "moe_layer_freq": pattern,
    }
    sparse = schedule(lengths, 8, **options, **experts)
    assert sparse == schedule(lengths, 8, **options, ffn_hidden_size=(1136 + 64) // 2)
    assert sparse != schedule(lengths, 8, **options)


@pytest.mark.parametrize("flag", ["balance_data", "balance_by_flops"])
@pytest.mark.parametrize("name", ["math", "wide", "long", "short"])
def test_either_flag_reaches_the_target(name, flag):
    load = STANDARD[name]
    for seed in range(5):
        lengths = load.lengths(seed)
        options = {"cp": load.cp, "cap": load.tokens_per_gpu, flag: True}
        (ranks,) = steps_of(schedule(lengths, load.dp, **options, **QWEN))
        check_rules([ranks], [], lengths, range(load.samples), load.samples, load.layout)
        assert score(ranks, list(map(flops, lengths))) <= 1.002
        bins = first_fit_decreasing(
            list(map(load.layout.padded_length, lengths)), load.layout.token_cap
        )
        assert len(ranks[0]) <= -(-len(bins) // load.dp)


def test_random_dynamic_schedules_keep_the_rules():
    rng = random.Random(0)
    for dp, cp, vpp, balance, _ in product([1, 2, 3], [1, 2], [1, 2], [False, True], range(4)):
        ids = [key for key in range(36) for _ in range(rng.randint(1, 3))]
        rng.shuffle(ids)
        lengths = [rng.choice([rng.randint(1, 20)] * 7 + [150]) for _ in ids]
        options = {"cp": cp, "vpp": vpp, "group": 2, "cap": 50, "balance_data": balance}
        result = schedule(lengths, dp, per_step=12, ids=ids, **options)
        layout = Layout(dp=dp, cp=cp, micro_batch_group=vpp, max_tokens_per_gpu=50)
        check_rules(steps_of(result), [], lengths, ids, 12, layout)
        assert result[3] == [12] * 3


@pytest.mark.parametrize("balance", [False, True])
def test_known_dynamic_counts(balance):
    assert schedule([6, 6, 6], 1, cap=10, balance_data=balance)[2] == [3]
    assert schedule([5, 5], 1, cp=2, cap=5, balance_data=balance)[2] == [2]
    assert schedule([1] * 8, 2, cap=99, vpp=2, group=4, balance_data=balance)[2] == [4]
    assert schedule([1] * 8, 2, cap=99, vpp=None, group=None, balance_data=balance)[2] == [1]


def test_leftover_rollouts_are_reported():
    with pytest.warns(LeftoverWarning, match="1 of 5 rollouts") as caught:
        assert schedule([3] * 5, 2, per_step=2)[0] == [[0, 2], [1, 3]]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp": 1, "per_step": 4}, "num_rollouts"),
        ({"dp": 2}, "3 static micro-batches"),
        ({"dp": 1, "vpp": 2, "group": 2}, "not a multiple of 2"),
        ({"dp": 2, "cap": 10}, "3 samples cannot fill 2 micro-batches"),
        ({"dp": 4, "cap": 99, "balance_data": True}, "3 samples cannot fill 1"),
        ({"dp": 1, "use_dynamic_batch_size": True}, "max_tokens_per_gpu must be set"),
    ],
)
def test_refusals_are_assertion_errors(options, message):
    with pytest.raises(AssertionError, match=message):
        schedule([6, 6, 6], **options)


def test_the_refusal_survives_optimized_python():
    script = """
from types import SimpleNamespace
from rl_dpsched.compat import build_dp_schedule
args = SimpleNamespace(use_dynamic_batch_size=False, micro_batch_size=1)
try:
    build_dp_schedule(args, dict(dp_size=1, cp_size=1), [3], global_batch_size=2,
                      rollout_indices=[0])
except AssertionError as error:
    print(error)
"""
    assert "num_rollouts" in subprocess.check_output([sys.executable, "-Oc", script], text=True)


def test_bad_arguments_carry_slimes_names():
    with pytest.raises(ValueError, match="dp_size must be at least 1"):
        schedule([3], 0)
    with pytest.raises(ValueError, match=r"total_lengths\[0\]"):
        schedule([0], 1)
    with pytest.raises(TypeError, match=r"args\.moe_ffn_hidden_size"):
        schedule([3], 1, balance_data=True, num_experts=8)
