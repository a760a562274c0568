import hashlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import Case, assert_within, shard

from rl_ppo_fused import FixedOrder, linear_log_probs, linear_loss, sapo_loss
from rl_ppo_fused._head.grads import HeadGrads

CHUNK_SIZES = (1, 130, 7, 0, 3, 39)  # 180 tokens, which 2, 3 and 4 ranks can share
# (leaves, padded vocabulary, true vocabulary, width, dtype, mask). Odd sizes misalign the blocks.
MODELS = [
    (4, 1004, 1001, 33, torch.float32, "dense"),
    (8, 1024, 700, 64, torch.bfloat16, None),
    (4, 8600, 8599, 96, torch.float32, "sparse"),
    (3, 6303, 6301, 64, torch.float32, None),
    (6, 1002, 1001, 33, torch.bfloat16, "sparse"),
]


def _digest(*tensors):
    return hashlib.sha256(
        b"".join(x.detach().float().cpu().numpy().tobytes() for x in tensors)
    ).digest()


def _run(model, device, group=None, chunks=range(6), fused=False, sequence_parallel=False):
    """A digest of each chunk's results, and of each of its weight-gradient terms on this rank."""
    leaves, padded, vocab, width, dtype, keep = model
    edges = [0, *itertools.accumulate(CHUNK_SIZES)]
    picked = torch.cat([torch.arange(edges[c], edges[c + 1]) for c in chunks]).to(device)
    case = Case(edges[-1], padded, vocab, keep, "each", device=device)
    hidden, weight = case.randn(edges[-1], width)[picked], case.randn(padded, width) / 4
    case.targets, case.temperature = case.targets[picked], case.temperature[picked]
    case.upstream, case.mask = case.upstream[:, picked], case.mask[picked] if keep else None

    token_group = group if sequence_parallel else None
    hidden = shard(hidden, 0, token_group).to(dtype).requires_grad_()
    weight = shard(weight, 0, group).to(dtype).requires_grad_()
    first_id, terms = 0 if group is None else dist.get_rank(group) * len(weight), {}
    order = FixedOrder([0, *itertools.accumulate(CHUNK_SIZES[c] for c in chunks)], leaves)
    options = case.options(group) | {"order": order, "sequence_parallel": sequence_parallel}

    def token_losses(rows, log_probs, entropy):
        old, advantages = case.upstream[0, rows] - 8, case.upstream[1, rows]
        return sapo_loss(log_probs, old, advantages).loss - 0.01 * entropy

    def note_term(_, block, term):
        terms.setdefault(first_id + block.start, []).append(_digest(term))

    with mock.patch.object(HeadGrads, "add_term", note_term):
        if fused:
            scores = linear_loss(
                hidden, weight, case.targets, token_losses, grad_scale=0.3, **options
            )
            loss = scores.loss
        else:
            scores = linear_log_probs(hidden, weight, case.targets, **options)
            loss = token_losses(slice(None), *scores).sum()
        (0.3 * loss).backward()
    assert terms or first_id >= vocab  # a rank may hold nothing but padding
    assert not weight.grad.any()  # nothing reaches it but through those terms
    with torch.inference_mode():
        scoring = linear_log_probs(hidden, weight, case.targets, **options | {"entropy": False})
    assert torch.equal(scoring.log_probs, scores.log_probs)

    grad = hidden.grad
    if sequence_parallel:
        grad = grad.new_empty(len(picked), width)
        dist.all_gather_into_tensor(grad, hidden.grad, group)
    digests = {
        (chunk, "rows"): _digest(scores.log_probs[a:b], scores.entropy[a:b], grad[a:b])
        for chunk, (a, b) in zip(chunks, itertools.pairwise(order.chunks), strict=True)
    }
    with_tokens = [chunk for chunk in chunks if CHUNK_SIZES[chunk]]
    for row, of_row in terms.items():
        digests |= {(chunk, row): term for chunk, term in zip(with_tokens, of_row, strict=True)}
    return digests


def _on_one_rank(device):
    references = []
    for model in MODELS:
        torch.set_num_threads(1)
        references.append(reference := _run(model, device))
        assert _run(model, device, fused=True) == reference
        for chunks in ([0], [5, 2]):
            assert _run(model, device, chunks=chunks).items() <= reference.items()
        for threads in (2, 3):
            torch.set_num_threads(threads)
            assert _run(model, device, fused=threads == 2) == reference
            assert torch.get_num_threads() == threads
    return references


def _on_several_ranks(indices, device):
    runs = []
    for index in indices:
        runs.append(_run(MODELS[index], device, dist.group.WORLD))
        other = _run(MODELS[index], device, dist.group.WORLD, fused=True, sequence_parallel=True)
        assert other == runs[-1]
    return runs


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda(2))])
def test_the_layout_does_not_change_the_bits(device):
    backend = "gloo" if device == "cpu" else "nccl"
    (references,) = run_ranks(_on_one_rank, 1, args=(device,), backend=backend)
    for ranks, indices in {2: (0, 1, 2), 3: (3, 4), 4: (0, 1, 2)}.items():
        if device == "cuda" and ranks > torch.cuda.device_count():
            continue
        results = run_ranks(_on_several_ranks, ranks, args=(indices, device), backend=backend)
        for index, of_ranks in zip(indices, zip(*results, strict=True), strict=True):
            found = {item for digests in of_ranks for item in digests.items()}
            assert found == set(references[index].items()), (ranks, MODELS[index])


def _hidden_gradient(order):
    case, group = Case(40, 1004), dist.group.WORLD
    hidden, weight = case.randn(40, 33).requires_grad_(), shard(case.randn(1004, 33), 0, group)
    case.loss(
        linear_log_probs(hidden, weight, case.targets, order=order, **case.options(group))
    ).backward()
    return hidden.grad


def test_without_an_order_the_layout_does_change_them():
    one, two = (run_ranks(_hidden_gradient, ranks, args=(None,))[0] for ranks in (1, 2))
    assert not torch.equal(one, two)


def test_the_terms_add_up_to_the_gradient():
    case = Case(20, 4200, 4190, "sparse", "number")
    hidden, weight = case.randn(20, 16), (case.randn(4200, 16) / 4).requires_grad_()
    exact = weight.detach().double().requires_grad_()
    case.loss(case.oracle(hidden.double() @ exact.T)).backward()
    order = FixedOrder([0, 3, 20], 2)
    case.loss(
        linear_log_probs(hidden, weight, case.targets, order=order, **case.options())
    ).backward()
    assert_within(weight.grad, exact.grad, 1e-5)


def test_a_third_positional_field_is_not_taken_for_the_product():
    with pytest.raises(TypeError, match="positional"):
        FixedOrder([0, 2], 1, print)


def test_leaves_are_summed_by_the_pairwise_tree():
    # Four equally likely ids, whose terms in the hidden gradient are 1e8, 1, -1e8 and 1.
    weight = torch.tensor([[4e8], [4.0], [-4e8], [-4 / 3]])
    hidden = torch.zeros(1, 1, requires_grad=True)
    scores = linear_log_probs(hidden, weight, torch.tensor([3]), order=FixedOrder([0, 1], 4))
    (-scores.log_probs).sum().backward()
    assert hidden.grad.item() == 0  # from left to right it would be 1


def test_a_broken_promise_is_an_error():
    hidden, weight = torch.ones(2, 3, requires_grad=True), torch.ones(4, 3)
    out = linear_loss(
        hidden, weight, torch.tensor([0, 1]), lambda rows, values, _: values,
        order=FixedOrder([0, 2], 1), grad_scale=1.0,
    )  # fmt: skip
    with pytest.raises(RuntimeError, match=r"promised a gradient of 1\.0, but 0\.5 arrived"):
        (out.loss / 2).backward()


def _leaves_that_do_not_fit():
    for leaves in (3, 6):
        with pytest.raises(ValueError, match=f"{leaves} leaves cannot be shared by 2 ranks"):
            _hidden_gradient(FixedOrder([0, 40], leaves))
    with pytest.raises(ValueError, match=r"1004, must be a multiple of order\.leaves, 8"):
        _hidden_gradient(FixedOrder([0, 40], 8))


def test_a_layout_that_cannot_keep_the_order_is_refused():
    run_ranks(_leaves_that_do_not_fit, 2, timeout=60)
