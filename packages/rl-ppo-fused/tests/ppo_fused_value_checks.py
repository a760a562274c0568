"""What every set of kernels must get right. Each check takes the device to run on."""

import itertools
import math

import torch
from ppo_fused_reference import (
    FLOAT_TYPES,
    Case,
    assert_within,
    every_option,
    oracle,
    row_product,
    shard,
    sparse,
)

from rl_ppo_fused import FixedOrder, KeptIds, linear_log_probs, linear_loss, log_probs
from rl_ppo_fused._head.products import multiplies_pairs

KEEPS = (None, "dense", "sparse")


def compare_logits(case, logits, group=None, **options):
    exact = logits.double().requires_grad_()
    expected = case.oracle(exact)
    case.loss(expected).backward()

    local = shard(logits, 1, group).clone().requires_grad_()
    scores = log_probs(local, case.targets, **case.options(group), **options)
    (grad,) = torch.autograd.grad(case.loss(scores), local)

    assert scores.log_probs.dtype == torch.float32
    assert_within(scores.log_probs, expected[0], 4e-6)
    if case.entropy:
        assert scores.entropy.dtype == torch.float32
        assert_within(scores.entropy, expected[1], 2e-5)
    else:
        assert scores.entropy is None
    assert_within(grad, shard(exact.grad, 1, group), 4e-6)
    if options.get("overwrite_logits"):
        assert grad.data_ptr() == local.data_ptr()
    else:
        assert torch.equal(local, shard(logits, 1, group))


def compare_head(
    case,
    dtype=torch.float32,
    group=None,
    sequence_parallel=False,
    rounds=False,
    bias=False,
    **options,
):
    """Both forms of the head, with an upstream gradient that is not 1."""
    hidden, weight = (
        case.randn(case.tokens, 16).to(dtype),
        (case.randn(case.columns, 16) / 4).to(dtype),
    )
    biases = [case.randn(case.columns).to(dtype)] if bias else []
    exact = [x.double().requires_grad_() for x in (hidden, weight, *biases)]
    expected = case.oracle(torch.nn.functional.linear(*exact))
    (0.5 * case.loss(expected)).backward()

    token_group = group if sequence_parallel else None
    groups = token_group, group, group
    inputs = [
        shard(x, 0, over).clone().requires_grad_()
        for x, over in zip((hidden, weight, *biases), groups, strict=False)
    ]
    options |= case.options(group) | {"sequence_parallel": sequence_parallel}
    options["bias"] = inputs[2] if bias else None
    scores = linear_log_probs(*inputs[:2], case.targets, **options)
    fused = linear_loss(*inputs[:2], case.targets, case.token_losses, **options)
    assert_within(fused.token_losses, case.token_losses(slice(None), *expected), 1e-5)
    assert_within(fused.loss, case.loss(expected), 1e-4)
    # A GPU rounds the logits' gradient to the inputs' dtype before it multiplies. So do some CPUs.
    rounds |= case.device != "cpu" and dtype != torch.float32
    rounds |= "order" not in options and multiplies_pairs(weight)
    bound = 4 * torch.finfo(dtype).eps if rounds else 1e-5
    for result, loss in ((scores, case.loss(scores)), (fused, fused.loss)):
        assert_within(result.log_probs, expected[0], 1e-5)
        if case.entropy:
            assert_within(result.entropy, expected[1], 1e-5)
        grads = torch.autograd.grad(0.5 * loss, inputs)
        for grad, wanted, over in zip(grads, exact, groups, strict=False):
            assert_within(grad, shard(wanted.grad, 0, over), bound)


def every_combination_of_options(device):
    for case, dtype in zip(
        every_option(4, 77, 70, device), itertools.cycle(FLOAT_TYPES), strict=False
    ):
        compare_logits(case, (2 * case.randn(4, 77)).to(dtype))


def every_dtype_over_several_blocks(device):
    for dtype, keep, overwrite in itertools.product(FLOAT_TYPES, KEEPS, (False, True)):
        case = Case(3, 4200, 4131, keep, "each", device=device)
        compare_logits(case, (2 * case.randn(3, 4200)).to(dtype), overwrite_logits=overwrite)


def widths_at_the_edges_of_vectors_and_blocks(device):
    for columns, keep in zip((1, 31, 32, 33, 1023, 1024, 1025, 4096, 4097), KEEPS * 3, strict=True):
        case = Case(3, columns, keep=keep, device=device)
        compare_logits(case, case.randn(3, columns))


def a_real_vocabulary(device):
    for keep, heat in ((None, None), ("dense", "number")):
        case = Case(4, 151_936, keep=keep, heat=heat, device=device)
        logits = case.randn(4, 151_936) * torch.tensor([[0.01], [1], [3], [0.1]], device=device)
        logits[3, 5] = 17  # the rest are each too small to change a float32 sum that holds this one
        compare_logits(case, logits)


def a_few_kept_ids_among_many(device):
    for keep, entropy in itertools.product(KEEPS[1:], (False, True)):
        case = Case(3, 8200, keep=keep, entropy=entropy, device=device)
        case.mask.zero_()[1:, [1023, 3072, 5000]] = True
        compare_logits(case, case.randn(3, 8200))


def the_head(device):
    for dtype, keep in zip(FLOAT_TYPES, KEEPS, strict=True):
        compare_head(Case(5, 90, 83, keep, "each", device=device), dtype, tile_tokens=3)


def _one_row(device, logits, **options):
    logits = torch.tensor([logits], dtype=torch.float32, device=device, requires_grad=True)
    scores = log_probs(logits, torch.tensor([0], device=device), entropy=True, **options)
    (scores.log_probs + scores.entropy).sum().backward()
    return (
        round(scores.log_probs.item(), 4),
        round(scores.entropy.item(), 4),
        logits.grad[0].tolist(),
    )


def logits_of_minus_infinity(device):
    assert _one_row(device, [0, 0, -math.inf, -math.inf]) == (-0.6931, 0.6931, [0.5, -0.5, 0, 0])
    for floor in (-math.inf, torch.finfo(torch.float32).min):
        case = Case(2, 9000, heat="number", device=device)
        logits = case.randn(2, 9000)
        logits[0, :8500] = logits[1, 500:] = floor
        compare_logits(case, logits)


def padding_is_never_read(device):
    for padding in (0, math.nan):
        value, entropy, grad = _one_row(device, [0] * 5 + [padding] * 3, vocab_size=5)
        assert (value, entropy, grad[5:]) == (-1.6094, 1.6094, [0, 0, 0])


def temperature_applies_to_both_results(device):
    assert _one_row(device, [1, 0], temperature=0.5)[:2] == (-0.1269, 0.3653)


def the_mask_renormalises_the_log_probability_only(device):
    logits = [math.log(p) for p in (0.5, 0.3, 0.2)]
    masks = [
        torch.tensor([row], device=device) for row in ([True, True, False], [False, True, False])
    ]
    repeats = KeptIds(*(torch.tensor(x, device=device).int() for x in ([1, 0, 1, 1], [0, 4])))
    for keep_mask in (*masks, *map(sparse, masks), repeats):
        assert _one_row(device, logits, keep_mask=keep_mask)[:2] == (-0.47, 1.0297)


def kept_logits_far_below_the_rest(device):
    mask = torch.tensor([[True, True, False]], device=device)
    for keep_mask in (mask, sparse(mask)):
        assert _one_row(device, [0, 0, 500], keep_mask=keep_mask) == (-0.6931, 0, [0.5, -0.5, 0])


def logits_shifted_by_ten_thousand(device):
    case = Case(3, 5000, heat="number", device=device)
    logits = case.randn(3, 5000) + 10_000
    scores = log_probs(logits, case.targets, **case.options())
    assert_within(scores.entropy, case.oracle(logits)[1], 1e-5)
    compare_logits(case, logits)


def nan_spoils_its_own_row_only(device):
    for dtype, bad in itertools.product(FLOAT_TYPES, (math.nan, math.inf)):
        logits = torch.zeros(2, 100, dtype=dtype, device=device)
        logits[0, 50] = bad
        scores = log_probs(
            logits.requires_grad_(), torch.tensor([1, 1], device=device), entropy=True
        )
        scores.log_probs.sum().backward()
        for result in (*scores, logits.grad[:, 0]):
            assert result.isnan().tolist() == [True, False]


def offsets_beyond_32_bits(device):
    # Only the pages of these rows are touched. The last two start beyond element 2^31.
    rows, case = slice(0, None, 2047), Case(9, 151_936, 300, "dense", device=device)
    logits = torch.empty(16_384, 151_936, dtype=torch.bfloat16, device=device)[rows]
    mask = torch.empty(16_384, 151_936, dtype=torch.bool, device=device)[rows]
    exact = logits.copy_(case.randn(9, 151_936)).double().requires_grad_()
    expected = case.oracle(exact)
    case.loss(expected).backward()
    options = case.options() | {"keep_mask": mask.copy_(case.mask), "overwrite_logits": True}
    scores = log_probs(logits.requires_grad_(), case.targets, **options)
    assert_within(scores.log_probs, expected[0], 4e-6)
    assert_within(torch.autograd.grad(case.loss(scores), logits)[0], exact.grad, 4e-6)


def inputs_with_any_strides(device):
    case = Case(4, 50, keep="dense", heat="each", device=device)
    for logits in (case.randn(50, 4).T, case.randn(4, 100)[:, ::2], case.randn(50).expand(4, 50)):
        exact = logits.double().requires_grad_()
        expected = oracle(exact, case.targets, case.temperature, case.mask)
        expected[0].sum().backward()
        scores = log_probs(
            logits.requires_grad_(),
            case.targets.repeat_interleave(2)[::2],
            temperature=case.temperature.double().repeat_interleave(2)[::2],
            keep_mask=case.mask.T.contiguous().T,
            overwrite_logits=True,
        )
        assert_within(scores.log_probs, expected[0], 4e-6)
        assert_within(torch.autograd.grad(scores.log_probs.sum(), logits)[0], exact.grad, 4e-6)


def a_row_has_the_same_bits_in_any_call(device):
    case = Case(5, 4500, keep="dense", heat="each", device=device)
    whole = 3 * case.randn(5, 4500)

    def results(rows, keep, entropy=True):
        logits, mask = whole[rows].clone().requires_grad_(), case.mask[rows]
        keep_mask = {None: None, "dense": mask, "sparse": sparse(mask)}[keep]
        scores = log_probs(
            logits, case.targets[rows], None, case.temperature[rows], keep_mask, entropy=entropy
        )
        if entropy:
            case.token_losses(rows, *scores).sum().backward()
        return *scores, logits.grad

    for keep in KEEPS:
        together = results(slice(None), keep)
        assert torch.equal(together[0], results(slice(None), keep, entropy=False)[0])
        for rows in (slice(3, 4), [4, 1]):
            for full, part in zip(together, results(rows, keep), strict=True):
                assert torch.equal(full[rows], part)


def _with_gradient(case, logits, rows=slice(None), **options):
    logits = logits[rows].clone().requires_grad_()
    scores = log_probs(logits, case.targets[rows], entropy=case.entropy, **options)
    case.token_losses(rows, *scores).sum().backward()
    return *scores[: 1 + case.entropy], logits.grad


def a_limit_for_each_token(device):
    limits = torch.tensor([4200, 1, 1030, 4097], device=device)
    for keep, entropy, dtype in zip(KEEPS, (False, True, False), FLOAT_TYPES, strict=True):
        case = Case(4, 4200, limits, keep, entropy=entropy, device=device)
        logits = (2 * case.randn(4, 4200)).to(dtype)
        compare_logits(case, logits, overwrite_logits=True)
        logits[2, 1030:] = math.nan
        together = _with_gradient(case, logits, keep_mask=case.keep_mask(), vocab_size=limits)
        for row in (2, 3):
            mask = keep and (case.mask & case.real)[row : row + 1]
            mask = sparse(mask) if keep == "sparse" else mask
            alone = _with_gradient(case, logits, [row], keep_mask=mask, vocab_size=int(limits[row]))
            assert all(torch.equal(a[row], b[0]) for a, b in zip(together, alone, strict=True))


def a_row_that_keeps_all_has_the_bits_of_no_mask(device):
    unmasked = torch.tensor([True, False, True, False], device=device)
    for entropy in (False, True):
        case = Case(4, 1100, keep="sparse", entropy=entropy, device=device)
        logits = 2 * case.randn(4, 1100)
        mixed = _with_gradient(case, logits, keep_mask=sparse(case.mask, unmasked))
        for rows, mask in ((unmasked, None), (~unmasked, sparse(case.mask[~unmasked]))):
            alone = _with_gradient(case, logits, rows, keep_mask=mask)
            assert all(torch.equal(a[rows], b) for a, b in zip(mixed, alone, strict=True))


def a_scale_a_soft_cap_and_a_bias(device):
    for keep, entropy, cap in zip(KEEPS * 2, [True] * 3 + [False] * 3, [30, 2] * 3, strict=True):
        case = Case(3, 1100, 1090, keep, "each", entropy, device, scale=0.6, cap=cap)
        logits = 3 * case.randn(3, 1100)
        logits[:, 5:8] = torch.tensor([-math.inf, 1e-4, -1e4])
        compare_logits(case, logits, overwrite_logits=entropy)
    for scale, cap in ((1.7, None), (1.0, 1.5)):
        case = Case(5, 90, 83, "sparse", "each", device=device, scale=scale, cap=cap)
        compare_head(case, bias=True, tile_tokens=3)


def the_head_with_a_callers_product(device):
    limits = torch.tensor([96, 1, 30, 50, 95], device=device)
    for keep, vocab in zip(KEEPS, (None, limits, 40), strict=True):
        order = FixedOrder([0, 2, 2, 3, 5], 4, product=row_product)
        compare_head(Case(5, 96, vocab, keep, device=device), order=order, tile_tokens=3, bias=True)


def without_validation_a_bad_token_is_nan(device):
    logits, targets = (
        torch.zeros(5, 8, device=device),
        torch.tensor([-1, 8, 6, 0, 0], device=device),
    )
    heat = torch.tensor([1, 1, 1, -1, 1], device=device)
    for keep_mask in (None, sparse(logits[:, :6] == 0)):
        scores = log_probs(logits, targets, None, heat, keep_mask, 6, validate=False)
        assert scores.log_probs[:4].isnan().all()
        assert_within(scores.log_probs[4].cpu(), -torch.tensor(6).log(), 1e-6)


def no_tokens(device):
    for keep in KEEPS:
        case = Case(0, 10, keep=keep, heat="each", device=device)
        compare_logits(case, case.randn(0, 10))
        compare_head(case)


CHECKS = [
    every_combination_of_options,
    every_dtype_over_several_blocks,
    widths_at_the_edges_of_vectors_and_blocks,
    a_real_vocabulary,
    a_few_kept_ids_among_many,
    the_head,
    logits_of_minus_infinity,
    padding_is_never_read,
    temperature_applies_to_both_results,
    the_mask_renormalises_the_log_probability_only,
    kept_logits_far_below_the_rest,
    logits_shifted_by_ten_thousand,
    nan_spoils_its_own_row_only,
    offsets_beyond_32_bits,
    inputs_with_any_strides,
    a_row_has_the_same_bits_in_any_call,
    a_limit_for_each_token,
    a_row_that_keeps_all_has_the_bits_of_no_mask,
    a_scale_a_soft_cap_and_a_bias,
    the_head_with_a_callers_product,
    without_validation_a_bad_token_is_nan,
    no_tokens,
]
