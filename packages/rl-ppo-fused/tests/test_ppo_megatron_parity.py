import importlib.util
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from ppo_fused_ranks import run_ranks
from ppo_fused_reference import Case, assert_within, shard

from rl_ppo_fused import linear_log_probs, linear_loss
from rl_ppo_fused.compat import calculate_log_probs_and_entropy

needs_megatron = pytest.mark.skipif(
    not importlib.util.find_spec("megatron"), reason="needs megatron-core"
)
ENTROPY_MODES = ((False, True), (True, False), (True, True))  # (with_entropy, with_entropy_grad)


def _parity_matrix(device):
    if device == "cpu":
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron would spend a minute compiling
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    group, equal_rows = dist.group.WORLD, []
    for chunk_size, masked, (with_entropy, with_grad) in itertools.product(
        (-1, 5), (False, True), ENTROPY_MODES
    ):
        case = Case(64, 6, keep="dense" if masked else None, device=device)
        logits = case.randn(64, 6)
        kept = torch.ones_like(logits, dtype=torch.bool)
        if masked:
            # The target is outside the mask; the second shard is wholly masked; the first is.
            case.targets[2:5] = torch.tensor([4, 1, 5])
            case.mask[2:5] = torch.tensor(
                [[1, 1, 0, 1, 0, 0], [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]]
            )
            kept = case.mask.scatter(1, case.targets[:, None], True)

        exact = logits.double().requires_grad_()
        exact_values, exact_entropy = case.oracle(exact)
        (entropy_grad,) = torch.autograd.grad(
            exact_entropy, exact, case.upstream[1], retain_graph=True
        )
        (exact_grad,) = torch.autograd.grad(exact_values, exact, case.upstream[0])

        theirs = shard(logits.masked_fill(~kept, -torch.inf), 1, group).clone().requires_grad_()
        their_values = -fused_vocab_parallel_cross_entropy(
            theirs[:, None].clone(), case.targets[:, None], group
        )
        their_values.backward(case.upstream[0, :, None])

        ours = shard(logits, 1, group).clone().requires_grad_()
        mask = shard(case.mask, 1, group) if masked else None  # a column slice
        values, entropy = calculate_log_probs_and_entropy(
            ours, case.targets, group, with_entropy, chunk_size, mask, with_grad
        )
        values.backward(case.upstream[0, :, None], retain_graph=True)

        assert values.shape == (64, 1)
        assert_within(values, their_values, 1e-6)
        assert_within(values[:, 0], exact_values, 1e-6)
        equal_rows.append(values == their_values)
        assert_within(ours.grad, shard(exact_grad, 1, group), 1e-6)
        # Two float32 values on either side of a tie round to neighbours in bfloat16.
        assert_within(ours.grad.bfloat16(), theirs.grad, 1e-6)
        assert (ours.grad.bfloat16() == theirs.grad).float().mean() > 0.98
        if not with_entropy:
            assert entropy is None
            continue
        assert_within(entropy, exact_entropy, 1e-5)
        assert entropy.requires_grad == with_grad
        if with_grad:
            loss = case.loss((values[:, 0], entropy))
            expected = shard(exact_grad + entropy_grad, 1, group)
            assert_within(torch.autograd.grad(loss, ours)[0], expected, 1e-6)
    return torch.cat(equal_rows).float().mean().item()


def _inside_megatron_ddp():
    """A tied embedding and head, with the reduction overlapped, over two micro-batches."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer import TransformerConfig

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = lambda: None
    parallel_state.initialize_model_parallel()
    cases = [Case(6, 20, seed=rank) for rank in range(dist.get_world_size())]
    case = cases[dist.get_rank()]
    for tied, fused in itertools.product((False, True), repeat=2):
        torch.manual_seed(0)
        model = torch.nn.Embedding(20, 8)
        exact = model.weight.detach().double().requires_grad_()
        for other in cases:
            hidden = (exact if tied else exact.detach())[other.targets.flip(0)] / 4
            (other.loss(other.oracle(hidden @ exact.T)) / len(cases)).backward()

        ddp = DistributedDataParallel(
            TransformerConfig(num_layers=1, num_attention_heads=1),
            DistributedDataParallelConfig(overlap_grad_reduce=True),
            model,
        )

        def micro_batch(model=model, tied=tied, fused=fused):
            hidden = model(case.targets.flip(0)) / 4
            inputs = hidden if tied else hidden.detach(), model.weight, case.targets
            if fused:
                loss = linear_loss(*inputs, case.token_losses, entropy=True, grad_scale=0.5).loss
            else:
                loss = case.loss(linear_log_probs(*inputs, entropy=True))
            (loss / 2).backward()

        with ddp.no_sync():
            micro_batch()
        micro_batch()
        ddp.finish_grad_sync()
        assert_within(model.weight.main_grad, exact.grad, 1e-5)


def _against_megatron(device):
    share_of_equal_rows = _parity_matrix(device)
    if device == "cpu":  # in the same launch, since importing Megatron is most of the time
        _inside_megatron_ddp()
    return share_of_equal_rows


@needs_megatron
@pytest.mark.parametrize(
    ("ranks", "device"),
    [
        (1, "cpu"),
        (2, "cpu"),
        pytest.param(1, "cuda", marks=pytest.mark.cuda),
        pytest.param(2, "cuda", marks=pytest.mark.cuda(2)),
    ],
)
def test_against_megatron(ranks, device):
    backend = "gloo" if device == "cpu" else "nccl"
    shares = run_ranks(_against_megatron, ranks, args=(device,), backend=backend, timeout=300)
    print(f"log-probabilities with Megatron's bits: {min(shares):.0%}")
    assert min(shares) > 0.5


def test_compat_with_no_tokens():
    logits, tokens = torch.zeros(0, 6, requires_grad=True), torch.zeros(0, dtype=torch.int64)
    for with_entropy, with_grad in ENTROPY_MODES:
        values, entropy = calculate_log_probs_and_entropy(
            logits, tokens, None, with_entropy, with_entropy_grad=with_grad
        )
        assert values.shape == (0,)
        assert values.requires_grad
        if with_entropy:
            assert (entropy.shape, entropy.requires_grad) == ((0,), with_grad)
        else:
            assert entropy is None


def test_chunk_size_never_changes_the_result():
    case = Case(9, 50)
    logits = case.randn(9, 50)
    whole = calculate_log_probs_and_entropy(logits, case.targets, None, True)
    for chunk_size in (0, 1, 4, 100):
        chunked = calculate_log_probs_and_entropy(logits, case.targets, None, True, chunk_size)
        assert all(map(torch.equal, whole, chunked))
