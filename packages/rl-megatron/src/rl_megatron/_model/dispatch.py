"""Bringing tokens to their experts, on whichever EP rank those are, and their outputs back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.blocks.ops import Ops
from rl_megatron._families.blocks.routers import Router
from rl_megatron._families.spec import ModelSpec
from rl_megatron._model import kernels
from rl_megatron._model.collectives import all_gather, all_to_all
from rl_megatron._model.exchange import exchange
from rl_megatron._model.functions import AttachGradient, apply
from rl_megatron._model.matrices import Groups
from rl_megatron._model.row import Row

# A `FixedDispatch` sends all of its slots, used or not. Sending this much takes about as long as a
# layer's Python, within a node of eight GPUs, between nodes, and between CPU ranks.
_NODE_RANKS = 8
_MOST_BYTES_IN_NODE = 128 << 20
_MOST_BYTES_ACROSS_NODES = 32 << 20
_MOST_BYTES_ON_CPU = 2 << 20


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
    is_fixed = row.is_padded and row.ranks.ep.size() > 1
    dispatch = (FixedDispatch if is_fixed else Dispatch)(chosen, router.experts, row)
    weights = router.weigh(logits, chosen, ops)
    if row.uses is not None:
        uses = row.uses[row.share.rows, None]
        row.loads[number] = chosen.new_zeros(router.experts).index_add_(
            0, chosen.flatten(), uses.expand_as(chosen).flatten()
        )
        if row.auxiliary_gradient is not None:
            gradient = uses * row.auxiliary_gradient[number]
            weights = apply(AttachGradient, weights, router.probabilities(logits, ops), gradient)
    outputs = run_experts(dispatch.send(inputs), dispatch.groups)
    return row.share.give_back(dispatch.combine(outputs, weights))


def scale_rows(x: Tensor, factors: Tensor) -> Tensor:
    """A mixture in which each token has one expert, and its row stays where it is."""
    return apply(_Combine, x, factors, torch.arange(len(x), device=x.device)[:, None])


class Dispatch:
    """An expert gets its rows by sender and then by token, so each chunk's lie together.

    With EP the host must learn how many rows each rank gets. Those counts are exchanged first, and
    the host reads them while the device sorts and copies the rows. Where `etp` ranks share an
    expert, each of them gets its share of the columns of all those rows.
    """

    def __init__(self, chosen: Tensor, experts: int, row: Row) -> None:
        self._ep = row.ranks.ep
        self._etp = etp = row.ranks.etp.size()
        size = self._ep.size()
        held = experts * etp // size  # the experts of one rank
        # In exact mode rows are counted by expert and chunk, as each pair is a gradient's term.
        keys, chunks = chosen, 1
        if (numbers := row.share.chunk_numbers) is not None:
            keys, chunks = chosen * numbers[1] + numbers[0][:, None], numbers[1]
        counts = chosen.new_zeros(experts * chunks)  # `bincount` would wait for the device
        counts.index_add_(0, keys.flatten(), torch.ones_like(keys).flatten())
        counts = counts.view(-1, held, chunks)
        if etp > 1:
            counts = counts.repeat_interleave(etp, 0)
        if size > 1:
            sent, counts = counts, all_to_all(counts, self._ep)
            self._read_sizes = _start_reading(torch.stack([sent, counts]).sum((2, 3)))
            self._arrivals = counts.sum(2)
        order = chosen.flatten().argsort(stable=True)
        self._tokens = order // chosen.shape[1]
        self._places = _inverse(order).view_as(chosen)
        if etp > 1:
            first_ranks = chosen.flatten()[order] // held * etp
            ranks = first_ranks[:, None] + torch.arange(etp, device=chosen.device)
            self._by_rank = ranks.flatten().argsort(stable=True)
            self._by_row = _inverse(self._by_rank)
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
        self._sent, self._received = self._read_sizes()
        rows = exchange(rows, self._sent, self._received, self._ep)
        # Rows arrive sender by sender, and the grouped product wants them expert by expert.
        runs = torch.arange(self._arrivals.numel(), device=x.device) % self._arrivals.shape[1]
        owners = runs.repeat_interleave(self._arrivals.flatten(), output_size=len(rows))
        self._by_expert = owners.argsort(stable=True)
        self._by_sender = _inverse(self._by_expert)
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


class FixedDispatch:
    """`Dispatch` with EP for a recording: the same bits, fixed shapes, and no count on the host.

    Every rank gets all ranks' tokens, which must be equally many. It has a slot for each of its
    experts that a token could choose, so no routing can overflow. The products skip the unused
    slots, but the exchange does not, so this is for short steps. It has no gradient.
    """

    def __init__(self, chosen: Tensor, experts: int, row: Row) -> None:
        self._ep = row.ranks.ep
        self._etp = row.ranks.etp
        etp = self._etp.size()
        held = experts * etp // self._ep.size()
        tokens, top_k = chosen.shape
        self._slots = slots = min(top_k, held)
        local = chosen % held
        # A token has a slot on a rank for each expert there, or for each choice if those are fewer.
        slot = local if slots == held else torch.arange(top_k, device=chosen.device)
        token = torch.arange(tokens, device=chosen.device)[:, None]
        self._places = (chosen // held * tokens + token) * slots + slot
        # Each slot's expert. An unused one has `held`, which sorts after them all.
        wanted = chosen.new_full((experts // held * tokens * slots,), held)
        wanted.scatter_(0, self._places.flatten(), local.flatten())
        if etp > 1:
            wanted = wanted.view(-1, 1, tokens * slots).expand(-1, etp, -1).flatten()
        owners = all_to_all(wanted, self._ep)
        self._by_expert = owners.argsort(stable=True)
        counts = owners.new_zeros(held + 1).index_add_(0, owners, torch.ones_like(owners))
        bounds = counts.cumsum(0) - counts
        self.groups = Groups(bounds, bounds)

    def send(self, x: Tensor) -> Tensor:
        columns = all_gather(x, self._ep).chunk(self._etp.size(), 1)[self._etp.rank()]
        return columns.index_select(0, self._by_expert // self._slots)

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        # The unused slots hold anything, and no token's sum reads them.
        rows = all_to_all(rows.index_select(0, _inverse(self._by_expert)), self._ep)
        if (etp := self._etp.size()) > 1:
            shares = rows.view(-1, etp, len(weights) * self._slots, rows.shape[1])
            rows = shares.transpose(1, 2).reshape(-1, etp * rows.shape[1])
        return kernels.combine(rows, weights, self._places)


def fixed_dispatch_pays(tokens: int, spec: ModelSpec, ranks: Ranks, itemsize: int) -> bool:
    """Whether a step of this many tokens is short enough for a `FixedDispatch` in every mixture."""
    size = ranks.ep.size()
    groups = size // ranks.etp.size()
    routers = [mixture.router for mixture in spec.mixtures]
    numbers = max(min(x.top_k, x.experts // groups) * x.inputs for x in routers)
    most = _MOST_BYTES_IN_NODE if size <= _NODE_RANKS else _MOST_BYTES_ACROSS_NODES
    if ranks.device.type == "cpu":
        most = _MOST_BYTES_ON_CPU
    return tokens // ranks.tp.size() * groups * numbers * itemsize <= most


def _start_reading(x: Tensor) -> Callable[[], list[Any]]:
    """`x.tolist`, which waits for no work that is launched after this call."""
    if x.is_cpu:
        return x.tolist
    on_host = x.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def read() -> list[Any]:
        copied.synchronize()
        return on_host.tolist()

    return read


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
