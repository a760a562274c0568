import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from ppo_fused_draw_checks import (
    compare_draw,
    counters,
    kept_lists,
    mixed_options,
    replayed,
    sorted_truncation,
)
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import FLOAT_TYPES, Case, assert_within, shard

from rl_ppo_fused import FixedOrder, draw, linear_draw, linear_log_probs

DRAWS = 40_000
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def chance_of_a_worse_fit(tokens, probabilities):
    """The p-value of Pearson's chi-squared test. Ids expected under 5 times share one bin."""
    counts = tokens.cpu().bincount(minlength=len(probabilities)).double()
    assert not counts[probabilities == 0].any()
    expected = probabilities * len(tokens)
    bins = torch.arange(len(counts)).where(expected >= 5, expected.argmax())
    if expected[expected < 5].sum() >= 5:
        bins[expected < 5] = expected.argmin()
    counts, expected = (bins.bincount(x)[bins.unique()] for x in (counts, expected))
    statistic = ((counts - expected).square() / expected).sum()
    return torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2).item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("varying", ["seeds", "high bits of seeds", "positions"])
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [(1.0, 1.0, 0), (1.4, 0.8, 0), (0.9, 1.0, 12), (2.0, 0.7, 40)],
)
def test_tokens_follow_the_distribution(temperature, top_p, top_k, varying, device):
    row, counting = 1.5 * Case(1, 200).randn(200), torch.arange(DRAWS)
    seeds, positions = {
        "seeds": (counting, 0 * counting),
        "high bits of seeds": (counting << 47, 0 * counting + 9),
        "positions": (0 * counting, counting),
    }[varying]
    options = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    drawn = draw(row.to(device).expand(DRAWS, -1), seeds, positions, vocab_size=190, **options)

    kept = sorted_truncation(row[:190].double(), **options)
    probabilities = torch.zeros(200, dtype=torch.float64)
    probabilities[kept] = (row[kept].double() / temperature).softmax(0)
    assert chance_of_a_worse_fit(drawn.tokens, probabilities) > 1e-3
    assert_within(drawn.log_probs.cpu(), probabilities.log()[drawn.tokens.cpu()], 4e-6)
    warmer = probabilities**0.7 / (probabilities**0.7).sum()
    assert chance_of_a_worse_fit(drawn.tokens, warmer) < 1e-6


def test_neighbouring_counters_are_independent():
    logits, counting = torch.zeros(1, 8).expand(DRAWS, 8), torch.arange(DRAWS)
    first = draw(logits, counting, counting // 2).tokens
    for seeds, positions in (
        (counting + 1, counting // 2),
        (counting, counting // 2 + 1),
        (counting + 1, counting // 2 - 1),
        (counting + (1 << 32), counting // 2),
    ):
        pairs = 8 * first + draw(logits, seeds, positions).tokens
        assert chance_of_a_worse_fit(pairs, torch.full((64,), 1 / 64).double()) > 1e-3


def test_a_long_tail_gets_its_share():
    row = torch.zeros(49_152)
    row[77] = math.log(49_151)  # as likely as all the others together
    tokens = draw(row.expand(2000, -1), *counters(2000)).tokens
    groups = (tokens // 3072).where(tokens != 77, 16)
    assert chance_of_a_worse_fit(groups, torch.tensor([1 / 32] * 16 + [0.5]).double()) > 1e-3


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(10, 3000), st.sampled_from([1e-3, 1, 8]), st.sampled_from(FLOAT_TYPES))
def test_random_shapes(vocab, spread, dtype):
    logits = (spread * Case(12, vocab, seed=vocab).randn(12, vocab)).to(dtype)
    compare_draw(logits, *counters(12, vocab), mixed_options(12, vocab))


@pytest.mark.parametrize("spread", [0.3, 4])
def test_a_real_vocabulary_is_cut_where_sorting_cuts_it(spread):
    logits = spread * Case(2, 151_936).randn(2, 151_936)
    drawn = draw(logits, *counters(2), top_p=0.9, top_k=torch.tensor([0, 5000]))
    for row, kept, top_k in zip(logits.double(), kept_lists(drawn), (0, 5000), strict=True):
        fewest, most = (set(sorted_truncation(row, 1, 0.9 + x, top_k)) for x in (-1e-6, 1e-6))
        assert fewest <= set(kept) <= most
        assert kept == sorted(set(kept))


@pytest.mark.parametrize("dtype", FLOAT_TYPES[:2])
@pytest.mark.parametrize("order", [None, FixedOrder([0, 5, 12], 2)])
def test_without_a_product_the_same_batch_has_the_bits_of_training(order, dtype):
    case, options = Case(12, 4400), mixed_options(12, 4400) | {"vocab_size": 4300, "order": order}
    layer = case.randn(12, 16).to(dtype), case.randn(4400, 16).to(dtype)
    drawn = linear_draw(*layer, *counters(12), **options)
    scores = linear_log_probs(*layer, drawn.tokens, **replayed(drawn, options))
    assert torch.equal(drawn.log_probs, scores.log_probs)


def test_no_rows_and_no_truncation():
    assert linear_draw(torch.ones(0, 3), torch.ones(5, 3), *counters(0), top_k=2).tokens.shape == (
        0,
    )
    assert draw(torch.ones(2, 5), *counters(2), temperature=0, top_k=2).kept is None
    assert draw(torch.ones(2, 5), *counters(2), top_p=torch.ones(2)).kept is None


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be 0, or between"),
        ({"temperature": torch.tensor([1, math.nan])}, ValueError, "row 1 has nan"),
        ({"top_p": 0}, ValueError, "top_p must be above 0 and at most 1"),
        ({"top_p": None}, TypeError, "top_p must be a number"),
        ({"top_k": -1}, ValueError, "top_k must be at least 0"),
        ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
        ({"top_k": torch.ones(3).long()}, ValueError, r"top_k must have shape \[2\]"),
        ({"vocab_size": 6}, ValueError, "hold only 5"),
        ({"vocab_size": torch.tensor([5, 0])}, ValueError, "between 1 and 5, but row 1 has 0"),
        ({"seeds": torch.zeros(2)}, TypeError, "seeds must be torch.int64"),
        ({"positions": [0, 1]}, TypeError, "positions must be a tensor"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be positive"),
    ],
)
def test_bad_input(changes, error, message):
    arguments = dict(zip(("seeds", "positions"), counters(2), strict=True)) | changes
    with pytest.raises(error, match=message):
        draw(torch.ones(2, 5), **arguments)
    with pytest.raises(error, match=message):
        linear_draw(torch.ones(2, 3), torch.ones(5, 3), **arguments)


def _sharded():
    rank, group, logits = dist.get_rank(), dist.group.WORLD, Case(12, 99).randn(12, 99).round()
    logits[2, 40] = math.nan
    local, (seeds, positions) = shard(logits, 1, group), counters(12)
    for message, changes in (
        ("top_p must be" if rank else "rank 1 of the group", {"top_p": 0.5 + rank}),
        ("differ between ranks", {"top_k": rank}),
        ("differ between ranks", {"seeds": seeds + rank}),
    ):
        with pytest.raises(ValueError, match=message):
            draw(local, **{"seeds": seeds, "positions": positions, "group": group} | changes)
    # The last rank holds only padding.
    for options in (mixed_options(12, 60), {"vocab_size": 60}, {"temperature": 0}):
        whole = draw(logits, seeds, positions, **options)
        sharded = draw(local, seeds, positions, group=group, **options)
        assert torch.equal(sharded.tokens, whole.tokens)
        assert kept_lists(sharded) == kept_lists(whole)
        torch.testing.assert_close(sharded.log_probs, whole.log_probs, equal_nan=True)
        assert sharded.log_probs[2].isnan()


def test_sharding_changes_no_token_and_a_fault_reaches_every_rank():
    run_ranks(_sharded, 3, timeout=60)
