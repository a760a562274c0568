"""With `FixedOrder.product`, a token's bits belong to that token and the weight alone."""

import itertools

import pytest
import torch
import torch.distributed as dist
from ppo_fused_draw_checks import counters, kept_lists, mixed_options, replayed
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import Case, assert_within, row_product, shard, sparse

from rl_ppo_fused import FixedOrder, draw, linear_draw, linear_log_probs, linear_loss

TOKENS, LEAVES = 12, 4
# (padded vocabulary, dtype, soft cap, entropy). A leaf of the first has several blocks.
MODELS = [(4412, torch.float32, None, True), (100, torch.bfloat16, 4.0, False)]


def _bits(*tensors):
    return b"".join(x.detach().float().cpu().numpy().tobytes() for x in tensors)


def _layer(model, device):
    padded, dtype, _, entropy = model
    limits = torch.tensor([padded, padded - 5, padded // 3] * (TOKENS // 3), device=device)
    case = Case(TOKENS, padded, limits, "sparse", "each", entropy, device)
    return case, case.randn(TOKENS, 6).to(dtype), case.randn(padded, 6).to(dtype)


def _train(model, device, rows=range(TOKENS), group=None, fused=False, split=False, **options):
    """Each row's bits. Every fourth row has no mask, and a call with only such rows gets none."""
    (case, hidden, weight), rows = _layer(model, device), list(rows)
    case.upstream, limits = case.upstream[:, rows], case.vocab_size[rows]
    unmasked = torch.tensor(rows, device=device) % 4 == 1
    hidden = shard(hidden[rows], 0, group if split else None).requires_grad_()
    options |= {
        "keep_mask": None if unmasked.all() else sparse((case.mask & case.real)[rows], unmasked),
        "vocab_size": int(limits[0]) if len(limits.unique()) == 1 else limits,
        "temperature": case.temperature[rows],
        "order": FixedOrder((), LEAVES, product=row_product),
        **{"group": group, "sequence_parallel": split, "soft_cap": model[2], "entropy": model[3]},
    }
    inputs = hidden, shard(weight, 0, group), case.targets[rows]
    if fused:
        scores = linear_loss(*inputs, case.token_losses, grad_scale=1.0, **options)
        scores.loss.backward()
        scores = scores[2:]
    else:
        case.loss(scores := linear_log_probs(*inputs, **options)).backward()
    grad = hidden.grad
    if split:
        grad = grad.new_empty(len(rows), 6)
        dist.all_gather_into_tensor(grad, hidden.grad, group)
    results = [x for x in (*scores, grad) if x is not None]
    return {row: _bits(*(x[i] for x in results)) for i, row in enumerate(rows)}


def _sample(model, device, rows=range(TOKENS), group=None, truncated=True):
    """Each row's token, log-probability and kept ids, which training must score to the bit."""
    (_, hidden, weight), rows = _layer(model, device), list(rows)
    options = {name: x[rows] for name, x in mixed_options(TOKENS, model[0] - 1).items()}
    if not truncated:
        del options["top_p"], options["top_k"]
    options |= {"order": FixedOrder((), LEAVES, product=row_product)}
    options |= {"group": group, "soft_cap": model[2]}
    layer, counts = (hidden[rows], shard(weight, 0, group)), [x[rows] for x in counters(TOKENS)]
    drawn = linear_draw(*layer, *counts, **options)
    from_logits = draw(row_product(layer[0], layer[1].T), *counts, **options)
    trained = linear_loss(
        *layer, drawn.tokens, lambda _, x, __: x, tile_tokens=5, **replayed(drawn, options)
    )
    assert _bits(drawn.log_probs) == _bits(trained.log_probs) == _bits(from_logits.log_probs)
    results = zip(
        drawn.tokens.tolist(), map(_bits, drawn.log_probs), kept_lists(drawn), strict=True
    )
    return dict(zip(rows, results, strict=True))


def _on_one_rank(device):
    random, references = torch.Generator().manual_seed(0), []
    for model in MODELS:
        trained, sampled = _train(model, device), _sample(model, device)
        whole = _sample(model, device, truncated=False)
        references.append((trained, sampled, whole))
        subsets = [[1], [2], [3], [1, 5], [8, 2, 11]]
        subsets += [torch.randperm(TOKENS, generator=random)[:n].tolist() for n in (4, 7, 12)]
        for index, rows in enumerate(subsets):
            torch.set_num_threads(1 + index % 3)
            options = {"fused": index % 2 == 0, "tile_tokens": 1 + index, "validate": index < 4}
            assert _train(model, device, rows, **options).items() <= trained.items()
            assert _sample(model, device, rows).items() <= sampled.items()
            assert _sample(model, device, rows, truncated=False).items() <= whole.items()
    return references


def _on_several_ranks(device):
    group, results = dist.group.WORLD, []
    for model in MODELS:
        trained = _train(model, device, group=group)
        assert _train(model, device, group=group, fused=True, split=True, tile_tokens=5) == trained
        samples = [_sample(model, device, group=group, truncated=x) for x in (True, False)]
        results.append((trained, *samples))
    return results


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(2))])
def test_a_token_has_the_same_bits_in_any_batch_and_layout(device):
    backend = "gloo" if device == "cpu" else "nccl"
    (references,) = run_ranks(_on_one_rank, 1, args=(device,), backend=backend)
    for ranks in (2, 4) if device == "cpu" else (2,):
        results = run_ranks(_on_several_ranks, ranks, args=(device,), backend=backend)
        assert results == [references] * ranks


@pytest.mark.parametrize("fused", [False, True])
def test_the_hook_gets_whole_chunks_whose_products_are_the_terms(fused):
    case, chunks = Case(20, 40, 37, "sparse"), [0, 3, 3, 5, 14, 15, 20]
    hidden, weight = case.randn(20, 6), case.randn(40, 6).requires_grad_()
    exact = weight.detach().double().requires_grad_()
    case.loss(case.oracle(hidden.double() @ exact.T)).backward()
    grads, from_operands, seen, calls = [], [], [], []

    def take_operands(grad_logits, hidden, bounds):
        seen.append(bounds)
        for a, b in itertools.pairwise(bounds):
            from_operands.append(row_product(grad_logits[a:b].T, hidden[a:b]))

    def product(a, b, **options):
        calls.append(len(a))
        return row_product(a, b, **options)

    for order, tile_tokens in (
        (FixedOrder(chunks, 4, product=row_product), 20),
        (FixedOrder(chunks, 4, product=product, add_weight_product=take_operands), 6),
    ):
        options = case.options() | {"order": order, "tile_tokens": tile_tokens}
        if fused:
            out = linear_loss(
                hidden, weight, case.targets, case.token_losses, grad_scale=1, **options
            )
            out.loss.backward()
        else:
            case.loss(linear_log_probs(hidden, weight, case.targets, **options)).backward()
        grads.append(weight.grad)
        weight.grad = None

    assert grads[1] is None
    assert seen == [[0, 3, 5], [0, 9], [0, 1, 6]]
    assert calls == ([5, 9, 6] if fused else [6, 6, 6, 2, 5, 9, 6])
    assert _bits(grads[0]) == _bits(sum(from_operands))
    assert_within(sum(from_operands), exact.grad, 1e-5)
