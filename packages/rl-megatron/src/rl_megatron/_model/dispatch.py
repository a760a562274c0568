"""Bringing tokens to their experts, on whichever EP rank those are, and their outputs back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from rl_megatron._families.blocks.ops import Ops
from rl_megatron._families.blocks.routers import Router
from rl_megatron._model import kernels
from rl_megatron._model.exchange import exchange
from rl_megatron._model.functions import AttachGradient, apply
from rl_megatron._model.matrices import Groups
from rl_megatron._model.row import Row


def mix(
    router: Router,
    number: int,
    run_experts: Callable[[Tensor, Groups], Tensor],
    x: Tensor,
    inputs: Tensor | None,
    ops: Ops,
    row: Row,
) -> Tensor:
    """`Ops.mix` for the model's mixture of that `number`."""
    x = row.share.take(x)
    if x.requires_grad:
        # `take` is a node of the graph at some layouts only. With one at all of them, the
        # router's and the experts' gradients are always added first, before a shared expert's.
        x = x.view_as(x)
    inputs = x if inputs is None else row.share.take(inputs)
    logits = router.forward(x, ops)
    chosen = router.choose(logits.detach(), ops)
    if row.routed is not None:
        replayed = row.routed[row.share.rows, number].long()
        chosen = torch.where(replayed < 0, chosen, replayed)
    chosen = chosen.sort(1).values  # the order in which a token adds its experts' outputs
    weights = router.weigh(logits, chosen, ops)
    if row.uses is not None:
        uses = row.uses[row.share.rows, None]
        row.loads[number] = chosen.new_zeros(router.experts).index_add_(
            0, chosen.flatten(), uses.expand_as(chosen).flatten()
        )
        if row.auxiliary_gradient is not None:
            gradient = uses * row.auxiliary_gradient[number]
            weights = apply(AttachGradient, weights, router.probabilities(logits, ops), gradient)
    dispatch = Dispatch(chosen, router.experts, row)
    outputs = run_experts(dispatch.send(inputs), dispatch.groups)
    return row.share.give_back(dispatch.combine(outputs, weights))


def scale_rows(x: Tensor, factors: Tensor) -> Tensor:
    """A mixture in which each token has one expert, and its row stays where it is."""
    return apply(_Combine, x, factors, torch.arange(len(x), device=x.device)[:, None])


class Dispatch:
    """An expert gets its rows by sender and then by token, so each chunk's lie together.

    Only with EP does the host wait for the device, to learn how many rows each rank gets. Where
    `etp` ranks share an expert, each of them gets its share of the columns of all those rows.
    """

    def __init__(self, chosen: Tensor, experts: int, row: Row) -> None:
        self._ep = row.ranks.ep
        self._etp = etp = row.ranks.etp.size()
        size = self._ep.size()
        held = experts * etp // size  # the experts of one rank
        order = chosen.flatten().argsort(stable=True)
        self._tokens = order // chosen.shape[1]
        self._places = _inverse(order).view_as(chosen)
        # In exact mode rows are counted by expert and chunk, as each pair is a gradient's term.
        keys, chunks = chosen, 1
        if (numbers := row.share.chunk_numbers) is not None:
            keys, chunks = chosen * numbers[1] + numbers[0][:, None], numbers[1]
        counts = chosen.new_zeros(experts * chunks)  # `bincount` would wait for the device
        counts.index_add_(0, keys.flatten(), torch.ones_like(order))
        counts = counts.view(-1, held, chunks)
        if etp > 1:
            counts = counts.repeat_interleave(etp, 0)
            first_ranks = chosen.flatten()[order] // held * etp
            ranks = first_ranks[:, None] + torch.arange(etp, device=chosen.device)
            self._by_rank = ranks.flatten().argsort(stable=True)
            self._by_row = _inverse(self._by_rank)
        if size > 1:
            sent, counts = counts, torch.empty_like(counts)
            dist.all_to_all_single(counts, sent, group=self._ep)
            self._sent, self._received = torch.stack([sent, counts]).sum((2, 3)).tolist()
            # Rows arrive sender by sender, and the grouped product wants them expert by expert.
            runs = torch.arange(size * held, device=chosen.device) % held
            owners = runs.repeat_interleave(
                counts.sum(2).flatten(), output_size=sum(self._received)
            )
            self._by_expert = owners.argsort(stable=True)
            self._by_sender = _inverse(self._by_expert)
        terms = F.pad(counts.transpose(0, 1).flatten().cumsum(0), (1, 0))
        bounds = terms[:: size * chunks]
        self.groups = Groups(bounds, bounds if numbers is None else terms)

    def send(self, x: Tensor) -> Tensor:
        """From this rank's tokens to its experts' rows."""
        rows = apply(_Spread, x, self._tokens, self._places)
        if self._ep.size() == 1:
            return rows
        if self._etp > 1:
            shares = rows.view(len(self._by_rank), x.shape[1] // self._etp)
            rows = apply(_Reorder, shares, self._by_rank, self._by_row)
        rows = exchange(rows, self._sent, self._received, self._ep)
        return apply(_Reorder, rows, self._by_expert, self._by_sender)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum of its experts' outputs, added in the experts' order."""
        if self._ep.size() > 1:
            rows = apply(_Reorder, rows, self._by_sender, self._by_expert)
            rows = exchange(rows, self._received, self._sent, self._ep)
        if self._etp > 1:
            shares = apply(_Reorder, rows, self._by_row, self._by_rank)
            rows = shares.view(len(self._tokens), shares.shape[1] * self._etp)
        return apply(_Combine, rows, weights, self._places)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class _Spread(Function):
    """`x[tokens]`, whose backward adds in a fixed order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ones = torch.ones_like(ctx.places, dtype=torch.float32)
        return kernels.combine(grad, ones, ctx.places), None, None


class _Reorder(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.inverse), None, None


class _Combine(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, places)
        return kernels.combine(rows, weights, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *kernels.combine_backward(grad, *ctx.saved_tensors), None
