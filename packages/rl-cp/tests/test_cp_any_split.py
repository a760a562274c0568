"""Drawn batches and splits on real process groups, against unsplit float64."""

from types import SimpleNamespace

import cp_reference as ref
import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st

import rl_cp
from rl_testing import run_ranks

MICRO_BATCHES = 2
LENGTH = 50


@st.composite
def splits(draw, dp_size, cp_size):
    batch = draw(st.lists(ref.samples(longest=100), min_size=1, max_size=6))
    slots = st.tuples(st.integers(0, dp_size - 1), st.integers(0, MICRO_BATCHES - 1))
    return SimpleNamespace(
        batch=batch,
        slots=[draw(slots) for _ in batch],
        dp_size=dp_size,
        cp_size=cp_size,
        kind=draw(st.sampled_from(ref.KINDS)),
        alignment=draw(st.sampled_from([1, 4, 16])),
        pad=draw(st.booleans()),
        multiple_of=draw(st.sampled_from([1, 3])),
        average=draw(st.sampled_from(ref.AVERAGES)),
    )


def noise(size, seed, dtype=torch.float64):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def micro_batches(case, cp_group, device):
    """This rank's shards, each with the numbers of its samples."""
    layout = rl_cp.Layout.from_group(cp_group, case.kind, case.alignment)
    for micro in range(MICRO_BATCHES):
        slot = dist.get_rank() // case.cp_size, micro
        mine = [i for i, at in enumerate(case.slots) if at == slot]
        batch = rl_cp.Batch(*ref.columns([case.batch[i] for i in mine]))
        options = {"pad": case.pad, "multiple_of": case.multiple_of, "device": device}
        yield rl_cp.Shard(batch, layout, **options), mine


def unsplit_loss(case, outputs):
    """A loss that needs each sample's mean, its sum and its neighbouring tokens."""
    losses, extra = [], 0 * outputs.sum()
    for sample, row in zip(case.batch, outputs.split([s.total for s in case.batch]), strict=True):
        scores = row[sample.total - sample.response - 1 : -1]
        trained = scores * torch.tensor(sample.mask)
        losses.append(scores * (trained.sum() / max(sum(sample.mask), 1)).exp())
        extra += trained.sum().sin() + row.cumsum(0).cos().sum() + trained.cumsum(0).sin().sum()
    return ref.average(case.average, case.batch, losses, LENGTH) + extra


def check_loss_and_gradient(case, world, cp_group, device):
    totals, responses, masks = ref.columns(case.batch)
    outputs = noise(sum(totals), 0).requires_grad_()
    weights = rl_cp.token_weights(
        rl_cp.Batch(totals, responses, masks),
        case.average,
        rollout_ids=[s.rollout for s in case.batch],
        prompt_ids=[s.prompt for s in case.batch],
        length=LENGTH,
        dtype=torch.float64,
    ).split(responses)
    total = 0
    for shard, mine in micro_batches(case, cp_group, device):
        index = [torch.arange(sum(totals)).split(totals)[i] for i in mine]
        local = shard.take(outputs[torch.cat([torch.arange(0), *index])], fill=float("nan"))
        scores = local[shard.trained_index]
        ratios = shard.sample_means(scores, cp_group, per_token=True).exp()
        loss = rl_cp.weighted_sum(scores * ratios, shard.take_trained([weights[i] for i in mine]))
        whole, trained = shard.gather(local, cp_group), shard.gather_trained(scores, cp_group)
        shared = shard.sample_sums(scores, cp_group).sin().sum() + 0 * (whole.sum() + trained.sum())
        shared += sum(row.cumsum(0).cos().sum() for row in whole.split([totals[i] for i in mine]))
        shared += sum(r.cumsum(0).sin().sum() for r in trained.split([responses[i] for i in mine]))
        loss = loss + shared / case.cp_size
        loss.backward()
        total += loss.detach()
    found = torch.cat([total[None], outputs.grad.to(device)])
    dist.all_reduce(found, group=world)
    expected = unsplit_loss(case, outputs)
    expected = torch.cat([expected[None], *torch.autograd.grad(expected, outputs)])
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-11, atol=1e-11)


def exact_results(shard, numbers, cp_group, dtype):
    """Each token's mean, its gradient and the sample's sum, whole, for these samples."""
    lengths = shard.batch.response_lengths.tolist()

    def wide_noise(seed):
        rows = [noise(n, seed + i) for i, n in zip(numbers, lengths, strict=True)]
        return shard.take_trained([row * 2 ** (8 * row.flip(0)) for row in rows]).to(dtype)

    values = wide_noise(0).requires_grad_()
    means = shard.sample_means(values, cp_group, per_token=True, exact=True)
    means.backward(wide_noise(100))
    whole = shard.gather_trained(torch.stack([means.detach(), values.grad], 1), cp_group)
    sums = shard.sample_sums(values.detach(), cp_group, exact=True)
    pairs = zip(whole.split(lengths), sums, strict=True)
    return [(rows.cpu().numpy().tobytes(), total.item().hex()) for rows, total in pairs]


def check_exact_bits(case, world, cp_group, device):
    for dtype, (shard, mine) in zip(
        (torch.float32, torch.float64), micro_batches(case, cp_group, device), strict=True
    ):
        for i, found in zip(mine, exact_results(shard, mine, cp_group, dtype), strict=True):
            alone = rl_cp.Shard(rl_cp.Batch(*ref.columns([case.batch[i]])), rl_cp.Layout())
            assert [found] == exact_results(alone, [i], None, dtype)


def check_whitening_and_metrics(case, world, cp_group, device):
    _, responses, masks = ref.columns(case.batch)
    everything = noise(sum(responses), 1).to(device).requires_grad_()
    numbers = torch.arange(sum(responses)).split(responses)
    shards = micro_batches(case, cp_group, device)
    here = torch.cat([s.take_trained([numbers[i] for i in mine]).long() for s, mine in shards])
    mask = torch.tensor([on for row in masks for on in row], dtype=torch.bool, device=device)

    found = rl_cp.whiten(everything[here], world, exact=True)
    assert torch.equal(found, rl_cp.whiten(everything, None, mask=mask, exact=True)[here])
    if mask.sum() > 1:
        kept = everything[mask]
        expected = (everything - kept.mean()) / (kept.var() + 1e-8).sqrt()
        found = rl_cp.whiten(everything[here], world)
        torch.testing.assert_close(found, expected[here])
        (gradient,) = torch.autograd.grad(found.exp().sum(), everything)
        dist.all_reduce(gradient, group=world)
        (right,) = torch.autograd.grad(expected[mask].exp().sum(), everything)
        torch.testing.assert_close(gradient, right)

    split, unsplit = rl_cp.Metrics(), rl_cp.Metrics()
    for kind in ("sum", "mean", "std", "min", "max"):
        getattr(split, kind)(kind, everything[here])
        getattr(unsplit, kind)(kind, everything, mask=mask)
    assert split.reduce(world) == unsplit.reduce(None)


def run_cases(cases, device):
    groups, checked = ref.Groups(), 0
    for case in cases:
        if grid := groups.grid(case.dp_size, case.cp_size):
            for check in (check_loss_and_gradient, check_exact_bits, check_whitening_and_metrics):
                try:
                    check(case, *grid, device)
                except AssertionError as error:
                    error.add_note(f"{check.__name__}: {case}")
                    raise
            checked += 1
    return checked


def cases_for(grids):
    # The first example is always the same smallest one.
    return [case for grid in grids for case in ref.draw_examples(splits(*grid), 7)[1:]]


def test_no_split_changes_the_result():
    cases = cases_for([*((1, cp) for cp in range(1, 9)), (3, 1), (2, 2), (2, 3), (2, 4)])
    assert {case.average for case in cases} == set(ref.AVERAGES)
    assert run_ranks(run_cases, 8, args=(cases, "cpu"), preload=ref.PRELOAD)[0] == len(cases)


@pytest.mark.cuda(2)
def test_no_split_changes_the_result_on_gpus():
    cases = cases_for([(1, 1), (1, 2), (2, 1)])
    assert run_ranks(run_cases, 2, args=(cases, "cuda"), backend="nccl")[0] == len(cases)
