"""What every set of drawing kernels must get right. Each check takes the device to run on."""

import itertools
import math

import torch
from ppo_fused_reference import FLOAT_TYPES, Case, assert_within, oracle, row_product

from rl_ppo_fused import FixedOrder, KeptIds, draw, linear_draw, linear_log_probs, log_probs


def counters(rows, seed=0):
    """Seeds that use all 64 bits, and positions."""
    random = torch.Generator().manual_seed(seed)
    seeds = torch.randint(-(2**63), 2**63 - 1, (rows,), generator=random)
    return seeds, torch.randint(5000, (rows,), generator=random)


def mixed_options(rows, vocab):
    """Each row has its own settings, and every kind occurs within 12 rows."""

    def cycle(*values, dtype=None):
        return torch.tensor([values[row % len(values)] for row in range(rows)], dtype=dtype)

    return {
        "temperature": cycle(0.7, 1.0, 1.3, 0.9, 0.0, dtype=torch.float64),
        "top_p": cycle(0.9, 1.0, 0.5, dtype=torch.float64),
        "top_k": cycle(0, 0, 7, 20),
        "vocab_size": cycle(vocab, vocab - 3, vocab, vocab // 2, vocab, vocab, 5),
    }


def kept_lists(drawn):
    if drawn.kept is None:
        return [[KeptIds.ALL]] * len(drawn.tokens)
    ids, offsets = drawn.kept.ids.tolist(), drawn.kept.offsets.tolist()
    return [ids[a:b] for a, b in itertools.pairwise(offsets)]


def replayed(drawn, options):
    """The options with which training scores what was drawn."""
    device = drawn.tokens.device
    heat = torch.as_tensor(options.get("temperature", 1.0), dtype=torch.float64)
    shared = {k: v for k, v in options.items() if k not in ("top_p", "top_k")}
    shared = {k: v.to(device) if torch.is_tensor(v) else v for k, v in shared.items()}
    kept = drawn.kept and KeptIds(drawn.kept.ids[: drawn.kept.offsets[-1]], drawn.kept.offsets)
    return shared | {"temperature": heat.masked_fill(heat == 0, 1).to(device), "keep_mask": kept}


def sorted_truncation(row, temperature, top_p, top_k):
    """The kept ids of one float64 row, by sorting it."""
    falling = row.sort(descending=True).values
    floor = falling[min(top_k or len(row), len(row)) - 1]
    if top_p < 1:
        shares = (falling[falling >= floor] / temperature).softmax(0).cumsum(0)
        floor = falling[(shares < top_p).sum()]
    return ((row >= floor) & row.isfinite()).nonzero()[:, 0].tolist()


def gumbel_noise(seed, position, token):
    """The documented random number, in Python's own integers."""

    def mix(x, bits, steps):
        for shift, factor in steps:
            x %= 2**bits
            x = (x ^ x >> shift) * factor
        return x

    steps_64 = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)
    steps_32 = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)
    golden = 0x9E3779B97F4A7C15
    key = mix(mix(seed + golden, 64, steps_64) + position * golden, 64, steps_64)
    n = mix(mix(token + key, 32, steps_32) ^ key >> 32, 32, steps_32) >> 1
    return -math.log(-math.log1p(-(n + 0.5) / 2**31))


def compare_draw(logits, seeds, positions, options):
    drawn = draw(logits, seeds, positions, **options)
    assert torch.equal(
        drawn.log_probs, log_probs(logits, drawn.tokens, **replayed(drawn, options))[0]
    )
    for index, kept in enumerate(kept_lists(drawn)):
        heat, top_p, top_k, limit = (x[index].item() for x in options.values())
        row = logits[index, :limit].double().cpu()
        ids, token = list(range(limit)), int(row.argmax())
        if heat and (top_p < 1 or 0 < top_k < limit):
            ids = sorted_truncation(row, heat, top_p, top_k)
            assert kept == ids
        else:
            assert kept == [KeptIds.ALL]
        if heat:
            counter, scaled = (int(seeds[index]), int(positions[index])), (row / heat).tolist()
            token = max(ids, key=lambda i: scaled[i] + gumbel_noise(*counter, i))
        assert drawn.tokens[index] == token
        expected = (row[ids] / (heat or 1)).log_softmax(0)[ids.index(token)]
        assert_within(drawn.log_probs[index].cpu(), expected, 4e-6)


def draws_follow_the_documented_rule(device):
    for dtype, (rows, vocab) in zip(FLOAT_TYPES, ((12, 77), (4, 4200), (5, 33)), strict=True):
        logits = (2 * Case(rows, vocab, device=device).randn(rows, vocab + 2)).to(dtype)
        compare_draw(logits, *counters(rows, vocab), mixed_options(rows, vocab))


def masked_tied_and_shifted_logits(device):
    logits = Case(6, 70, device=device).randn(6, 70)
    logits[0, :60], logits[1, 3:], logits[2] = -math.inf, torch.finfo(torch.float32).min, 0
    logits[3], logits[4] = logits[3].round(), logits[4].round().clamp(max=1)
    logits[5] += 10_000
    compare_draw(logits, *counters(6), mixed_options(6, 70))
    more_than_are_finite = {"top_k": torch.full((1,), 20), "top_p": torch.ones(1)}
    compare_draw(logits[:1], *counters(1), mixed_options(1, 70) | more_than_are_finite)


def rows_that_are_not_finite_give_nan_and_a_valid_id(device):
    logits = torch.zeros(5, 40, device=device)
    logits[0, 7], logits[1, 7], logits[2], logits[3] = math.nan, math.inf, math.nan, -math.inf
    logits[4, 35:] = math.nan  # padding
    for options in ({}, {"temperature": 0}, {"top_p": 0.5, "top_k": 3}):
        drawn = draw(logits, *counters(5), vocab_size=35, **options)
        assert drawn.log_probs.isnan().tolist() == [True] * 4 + [False]
        assert set(drawn.tokens.tolist()) <= set(range(35))
        assert (drawn.kept is None) == ("top_p" not in options)


def the_layer_draws_with_the_bits_of_training(device):
    case, options = Case(5, 96, device=device), mixed_options(5, 90)
    hidden, weight, bias = case.randn(5, 8), case.randn(96, 8), case.randn(96)
    options |= {"bias": bias, "soft_cap": 3.0, "logit_scale": 0.8}
    options["order"] = FixedOrder((), 2, product=row_product)
    drawn = linear_draw(hidden, weight, *counters(5), **options)
    scores = linear_log_probs(
        hidden, weight, drawn.tokens, **replayed(drawn, options), entropy=True
    )
    assert torch.equal(drawn.log_probs, scores.log_probs)

    logits = 3 * (0.8 * (hidden.double() @ weight.double().T + bias) / 3).tanh()
    plain = draw(logits.float(), *counters(5), **mixed_options(5, 90))
    assert torch.equal(drawn.tokens, plain.tokens)
    assert kept_lists(drawn) == kept_lists(plain)
    assert_within(
        drawn.log_probs[1:2], oracle(logits[1:2], drawn.tokens[1:2], 1, None, 87)[0], 4e-6
    )


CHECKS = [
    draws_follow_the_documented_rule,
    masked_tied_and_shifted_logits,
    rows_that_are_not_finite_give_nan_and_a_valid_id,
    the_layer_draws_with_the_bits_of_training,
]
