"""The recurrent layers against their float64 references, and against themselves to the bit."""

from random import Random

import pytest
import torch
import torch.distributed as dist
from attention_recurrent import FUNCTIONS, KINDS, TREES, make_case, plain_paths
from attention_reference import (
    Trees,
    assert_close,
    assert_same_bits,
    bounds,
    random_samples,
    run_ranks,
    shard,
)

from rl_attention import Packing, StateStep, gated_delta_rule, short_convolution

LENGTHS = [1, 0, 131, 64, 2]


def packed(trees):
    return Packing(bounds(trees.lengths), subtree_ends=trees.ends)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"groups": 1, "members": 1, "key_dim": 1, "value_dim": 1, "size": 1},
        {"groups": 3, "members": 3, "key_dim": 37, "value_dim": 64, "size": 7},
    ],
)
def test_packed_samples_match_float64(kind, sizes):
    case = make_case(kind, sum(LENGTHS), **sizes)
    if kind == "delta" and sizes.get("key_dim") == 1:  # its norm would cancel the whole gradient
        case = make_case(kind, sum(LENGTHS), **sizes | {"key_dim": 5})
    assert_close(case.run(bounds(LENGTHS)), case.oracle(plain_paths(LENGTHS)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_only_once(kind, dtype):
    case = make_case(kind, 70, value_dim=40).to(dtype)
    wide = case.to(torch.float32).run([0, 70])
    assert_same_bits(case.run([0, 70]), [x.to(dtype) for x in wide])


@pytest.mark.parametrize("kind", KINDS)
def test_trees_match_float64_and_their_samples_alone(kind):
    trees = Trees(TREES, random_samples(Random(0), 9, 5))
    case = make_case(kind, sum(trees.lengths))
    found = case.run(packed(trees))
    assert_close(found, case.oracle(trees.paths))
    alone = case.rows(trees.rows).run(bounds(trees.sample_lengths))
    assert_same_bits([found[0][trees.rows]], alone[:1])


@pytest.mark.parametrize("kind", ["delta", "mamba2"])
def test_a_decay_s_gradient_does_not_drift_in_a_long_sample(kind):
    case = make_case(kind, 3000, groups=1, key_dim=8, value_dim=8)
    case.by_token[3].fill_(-30)  # the true gradient is next to nothing
    assert case.run([0, 3000])[4].abs().max() < 2e-5


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_has_the_bits_of_training(kind, dtype):
    case = make_case(kind, sum(LENGTHS), value_dim=40).to(dtype)
    assert_same_bits([case.decode(LENGTHS, Random(1))], case.run(bounds(LENGTHS))[:1])


@pytest.mark.parametrize("kind", KINDS)
def test_two_answers_fork_from_a_snapshot_in_a_refilled_step(kind):
    case = make_case(kind, 12)
    states = torch.full((2, *case.slot), torch.nan)
    step = StateStep.refillable(7)
    step.refill([-1], [6], [-1, -1, -1, 1, -1, 0])
    case.rows(slice(7)).step(step, states)
    step.refill([1, 0, 1], [2, 0, 4], [-1] * 6)
    found = case.rows([*range(6, 12), 0]).step(step, states)[:6]
    expected = case.rows([0, 1, 2, 3, 6, 7, 0, 1, 2, 3, 8, 9, 10, 11]).run([0, 6, 14])[0]
    assert_same_bits([found], [expected[[4, 5, 10, 11, 12, 13]]])
    with pytest.raises(ValueError, match="uses slot 2, but the states have 2"):
        step.refill([2, 1], [2, 4], [-1] * 6)
    with pytest.raises(ValueError, match="room for 7 sequences and 7 tokens"):
        step.refill([1], [8], [-1] * 8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_s_gradients_ignore_its_batch_strides_and_threads(kind):
    case = make_case(kind, 300, value_dim=200)
    alone = case.rows(slice(30, 170)).run([0, 140])[: 1 + len(case.by_token)]
    case.by_token[0][:30] = torch.nan
    views = [torch.cat([x, x], -1)[..., : x.shape[-1]] for x in case.by_token]
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        found = case._replace(by_token=views).run([0, 30, 170, 300])
    finally:
        torch.set_num_threads(before)
    assert_same_bits([x[30:170] for x in found[: len(alone)]], alone)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(kind):
    out, *grads = make_case(kind, 0).run([0])
    assert len(out) == 0
    assert not any(grad.any() for grad in grads)


def test_a_convolution_without_silu_or_bias_is_torch_s():
    case = make_case("convolution", 70)
    (x,), (weight, _) = case.by_token, case.weights
    expected = torch.conv1d(x.T, weight[:, None], padding=3, groups=len(weight)).T[:70]
    torch.testing.assert_close(short_convolution(x, weight, None, [0, 70], silu=False), expected)


def check_ranks():
    rank, size = dist.get_rank(), dist.get_world_size()
    trees = Trees(TREES, [[1] * 5])
    splits = "zigzag", "backwards", "last rank only"
    for kind in KINDS:
        # With one group, or two on three ranks, a rank has no head.
        for split, groups in zip(splits, (4, 1, 2), strict=True):
            case = make_case(kind, sum(trees.lengths), groups=groups)
            rows, edges, positions = shard(trees.lengths, split, size, rank)
            group = dist.group.WORLD
            packing = Packing(edges, positions=positions, group=group, subtree_ends=trees.ends)
            found, whole = case.rows(rows).run(packing), case.run(packed(trees))
            count = 1 + len(case.by_token)
            assert_same_bits(found[:count], [x[rows] for x in whole[:count]], (kind, split))
            for grad, expected in zip(found[count:], whole[count:], strict=True):
                dist.all_reduce(grad := grad.contiguous())
                torch.testing.assert_close(grad, expected)

    def terms_of(case, packing):
        terms = []
        case.differentiate(
            lambda *x: short_convolution(*x, packing, add_terms=lambda *y: terms.extend(y))
        )
        return [x.contiguous() for x in terms]

    own = terms_of(case.rows(rows), packing)
    for terms in own:
        dist.all_reduce(terms)  # only zeros are added
    assert_same_bits(own, terms_of(case, packed(trees)))
    torch.testing.assert_close([terms.sum(0) for terms in own], whole[2:])


@pytest.mark.parametrize("ranks", [1, 3])
def test_context_parallelism_changes_no_bit(ranks):
    run_ranks(check_ranks, ranks, timeout=200)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [1, 1], [0, 1]), "as many sources and saves"),
        (([0], [2], [0]), "as many sources and saves"),
        (([-2], [1], [0]), "a slot is -1 or more"),
        (([0, 1], [1, 1], [2, 2]), "two tokens are saved in the same slot"),
        (([0, 0], [1, 1], [0, 1]), "sequence 1 reads slot 0, which sequence 0 writes"),
    ],
)
def test_a_step_that_would_race_or_overrun_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        StateStep(*arguments)


@pytest.mark.parametrize("kind", KINDS)
def test_bad_tensors_are_refused(kind):
    case = make_case(kind, 3)
    step = StateStep([-1], [3], [-1, -1, 1])
    with pytest.raises(ValueError, match="there are 4 tokens"):
        case.run([0, 4])
    with pytest.raises(TypeError, match=r"not torch\.float64"):
        case.to(torch.float64).run([0, 3])
    with pytest.raises(ValueError, match="go together"):
        case.step(step, None)
    with pytest.raises(ValueError, match="contiguous float32 slots of shape"):
        case.step(step, torch.empty(2, 1))
    with pytest.raises(ValueError, match="uses slot 1, but the states have 1"):
        case.step(step, torch.empty(1, *case.slot))
    first, *others = (*case.by_token, *case.weights)
    with pytest.raises(ValueError, match=r"must be \[tokens, "):
        FUNCTIONS[kind](first[..., :5], *others, [0, 3])


def test_heads_that_do_not_fall_into_groups_are_refused():
    q, k, v, *gates = make_case("delta", 3).by_token
    with pytest.raises(ValueError, match="equally many heads in each group"):
        gated_delta_rule(q, k, v[:, :3], *(x[:, :3] for x in gates), [0, 3])
