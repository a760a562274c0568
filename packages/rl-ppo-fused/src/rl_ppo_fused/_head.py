"""The output layer, cut into tiles of tokens and blocks of ids."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from . import _softmax
from ._checks import check_count
from ._group import Group, gather, rank_in, size_of, sum_over, tree_sum, tree_sum_over
from ._kernels import kernels_for
from ._logits import real_columns
from ._memory import allocate
from ._rows import RowArguments, Rows
from ._threads import map_single_threaded
from ._verdict import Verdict

R = TypeVar("R")

# Changing these changes the bits that a FixedOrder gives.
_CPU_BLOCK_IDS = 2048
_ALIGNMENT = 256

_CPU_TILE_BYTES, _GPU_TILE_BYTES = 80 << 20, 1 << 30
_MIN_TILE_TOKENS = 256  # with fewer, the products mostly wait for the weight to arrive


@dataclass(frozen=True)
class FixedOrder:
    """Gives every sum in the head an order that the layout cannot change.

    A chunk's log-probabilities, entropy, hidden gradient and weight-gradient terms then have the
    same bits at any group size and thread count, whichever other chunks are in the call.

    Attributes:
        chunks: Row boundaries, from 0 to the number of tokens. Each chunk is one tile.
        leaves: How many equal parts the padded vocabulary has. Each rank holds a power of two of
            them, or all of them.
        add_weight_grad: Called as `add_weight_grad(first_local_row, term)` with each chunk's
            float32 gradient for each block of this rank's weight rows, padding excepted, in place
            of any other weight gradient. It may keep or change `term`. Calls for disjoint rows may
            come from several threads at once. With `None`, terms are added up in chunk order.
    """

    chunks: Sequence[int]
    leaves: int
    add_weight_grad: Callable[[int, Tensor], object] | None = None


def check_order(order: FixedOrder, tokens: int, local_vocab: int, group: Group) -> None:
    if not isinstance(order, FixedOrder):
        raise TypeError(f"order must be a FixedOrder, not {type(order).__name__}")
    edges = [operator.index(edge) for edge in order.chunks]
    if not edges or edges[0] != 0 or edges[-1] != tokens or edges != sorted(edges):
        raise ValueError(
            f"order.chunks must run from 0 to the number of tokens, {tokens}, and never fall"
        )
    check_count("order.leaves", order.leaves)
    ranks = size_of(group)
    held, left_over = divmod(order.leaves, ranks)
    if left_over or (ranks > 1 and held & (held - 1)):
        raise ValueError(
            f"{order.leaves} leaves cannot be shared by {ranks} ranks in a fixed order: "
            "each must hold the same power of two of them"
        )
    if local_vocab % held:
        raise ValueError(
            f"the padded vocabulary, {local_vocab * ranks}, must be a multiple of "
            f"order.leaves, {order.leaves}"
        )


@dataclass(frozen=True)
class HeadSettings:
    group: Group
    vocab_size: int
    entropy: bool
    sequence_parallel: bool
    tile_tokens: int | None
    order: FixedOrder | None


class Head:
    """One pass over a batch. It has room for one tile of logits, which each step overwrites."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        arguments: RowArguments,
        settings: HeadSettings,
        *,
        checked: bool = False,
    ) -> None:
        if not checked:
            Verdict(arguments, len(weight), settings.vocab_size).share(settings.group)
        self.settings, self.weight, self.device = settings, weight, weight.device
        self.hidden = gather(hidden, settings.group if settings.sequence_parallel else None)
        self.rows = Rows.of(arguments, rank_in(settings.group) * len(weight), settings.vocab_size)
        self.kernels = kernels_for(self.device)
        self.operand_dtype = _operand_dtype(weight)
        self.tiles = self._cut_tokens()
        self.blocks, self.blocks_per_leaf = self._cut_ids()

        tallest = max((_length(tile) for tile in self.tiles), default=0)
        rooms = [_round_up(tallest * _length(block), _ALIGNMENT) for block in self.blocks]
        self.workspace = allocate((sum(rooms),), torch.float32, self.device).split(rooms)

    def score(self, tile: slice) -> tuple[Tensor, Tensor, Tensor]:
        """`_softmax.finish` for a tile, whose logits stay in the workspace."""
        parts = gather(self.partials(tile), self.settings.group)
        return _softmax.finish(parts, self.rows.tokens(tile))

    def score_all(self) -> tuple[Tensor, Tensor, Tensor]:
        """`_softmax.finish` for every token, with one collective."""
        shape = (len(self.blocks), _softmax.PARTIALS, len(self.hidden))
        parts = torch.empty(shape, dtype=torch.float32, device=self.device)
        for tile in self.tiles:
            parts[:, :, tile] = self.partials(tile)
        return _softmax.finish(gather(parts, self.settings.group), self.rows)

    def partials(self, tile: slice) -> Tensor:
        hidden, rows = self._operand(self.hidden[tile]), self.rows.tokens(tile)

        def of_block(index: int) -> Tensor:
            block = self.blocks[index]
            if not _length(block):
                return _softmax.empty_partials(len(hidden), self.device)
            logits = self._logits(index, len(hidden))
            _multiply(hidden, self._operand(self.weight[block]).T, logits)
            return self.kernels.partials(logits, rows.columns(block), self.settings.entropy)

        return torch.stack(list(self._map_blocks(of_block)))

    def backpropagate(
        self,
        tile: slice,
        normalizers: Tensor,
        grad_log_probs: Tensor | None,
        grad_entropy: Tensor | None,
        grads: "HeadGrads",
        *,
        recompute: bool,
    ) -> None:
        """Adds a tile to `grads`. Without `recompute` it must be the tile last scored."""
        hidden, rows = self._operand(self.hidden[tile]), self.rows.tokens(tile)
        coefficients = _softmax.coefficients(normalizers, rows, grad_log_probs, grad_entropy)
        entropy = grad_entropy is not None

        def of_block(index: int) -> Tensor | None:
            block = self.blocks[index]
            if not _length(block):
                return None
            weight, logits = self._operand(self.weight[block]), self._logits(index, len(hidden))
            if recompute:
                _multiply(hidden, weight.T, logits)
            grad = logits
            if self.operand_dtype != torch.float32:
                grad = torch.empty_like(logits, dtype=self.operand_dtype)
            self.kernels.gradient(logits, rows.columns(block), coefficients, entropy, grad)
            grads.add_to_weight(block, grad.T, hidden)
            return None if grads.hidden is None else _multiply(grad, weight)

        leaves: dict[int, Tensor] = {}
        for index, term in enumerate(self._map_blocks(of_block)):
            leaf = index // self.blocks_per_leaf
            if term is not None:
                leaves[leaf] = _add_quietly(leaves[leaf], term) if leaf in leaves else term
        if grads.hidden is not None:
            padding = grads.hidden.new_zeros(())
            count = len(self.blocks) // self.blocks_per_leaf
            grads.hidden[tile] = tree_sum([leaves.get(leaf, padding) for leaf in range(count)])

    def backpropagate_all(
        self,
        normalizers: Tensor,
        grad_log_probs: Tensor | None,
        grad_entropy: Tensor | None,
        grads: "HeadGrads",
    ) -> None:
        for tile in self.tiles:
            self.backpropagate(
                tile,
                normalizers[:, tile],
                None if grad_log_probs is None else grad_log_probs[tile],
                None if grad_entropy is None else grad_entropy[tile],
                grads,
                recompute=True,
            )

    def _cut_tokens(self) -> list[slice]:
        tokens, order = len(self.hidden), self.settings.order
        if order is not None:
            edges = [operator.index(edge) for edge in order.chunks]
        else:
            edges = [*range(0, tokens, self.settings.tile_tokens or self._default_tile()), tokens]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]

    def _default_tile(self) -> int:
        """As few tiles as the budget allows, of about equal size."""
        on_cpu, tokens = self.device.type == "cpu", max(1, len(self.hidden))
        budget, multiple = (_CPU_TILE_BYTES, 32) if on_cpu else (_GPU_TILE_BYTES, 128)
        most = max(_MIN_TILE_TOKENS, budget // (4 * len(self.weight) * multiple) * multiple)
        return _round_up(math.ceil(tokens / math.ceil(tokens / most)), multiple)

    def _cut_ids(self) -> tuple[list[slice], int]:
        """Every rank gets as many blocks. Those that hold only padding are empty."""
        settings, local_vocab = self.settings, len(self.weight)
        real = real_columns(local_vocab, settings.vocab_size, settings.group).stop
        leaf = local_vocab
        if settings.order is not None:
            leaf = local_vocab * size_of(settings.group) // settings.order.leaves
        needs_blocks = settings.order is not None or self.operand_dtype != self.weight.dtype
        step = _CPU_BLOCK_IDS if needs_blocks and self.device.type != "cuda" else leaf
        blocks = [
            slice(min(start, real), min(start + step, first + leaf, real))
            for first in range(0, local_vocab, leaf)
            for start in range(first, first + leaf, step)
        ]
        return blocks, len(blocks) * leaf // local_vocab

    def _map_blocks(self, function: Callable[[int], R]) -> Iterator[R]:
        indices = range(len(self.blocks))
        enough_to_share = len(indices) >= 3 * torch.get_num_threads()
        if self.device.type == "cpu" and (self.settings.order is not None or enough_to_share):
            return map_single_threaded(function, indices)
        return map(function, indices)

    def _logits(self, index: int, tokens: int) -> Tensor:
        return self.workspace[index][: tokens * _length(self.blocks[index])].view(tokens, -1)

    def _operand(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self.operand_dtype)
        # BLAS libraries pick their code, and so their bits, by alignment and strides too.
        if self.settings.order is not None and (
            matrix.data_ptr() % (64 if self.device.type == "cpu" else _ALIGNMENT)
            or matrix.stride() != (matrix.shape[1], 1)
        ):
            return matrix.new_empty(matrix.shape).copy_(matrix)
        return matrix


class HeadGrads:
    """Where one pass puts its gradients."""

    def __init__(
        self, head: Head, main_grad: Tensor | None, for_hidden: bool, for_weight: bool
    ) -> None:
        self.settings, self.dtype = head.settings, head.weight.dtype
        self.hidden: Tensor | None = None  # this rank's part of the sum
        self.weight: Tensor | None = None  # for autograd
        self.main_grad: Tensor | None = None
        self.take_term: Callable[[int, Tensor], object] | None = None
        if for_hidden:
            self.hidden = allocate(tuple(head.hidden.shape), torch.float32, head.device)
        if not for_weight:
            return
        if self.settings.order is not None and self.settings.order.add_weight_grad is not None:
            self.take_term = self.settings.order.add_weight_grad
        elif main_grad is not None:
            self.main_grad = main_grad
        else:
            self.weight = allocate(tuple(head.weight.shape), torch.float32, head.device).zero_()

    def add_to_weight(self, block: slice, grad_logits_t: Tensor, hidden: Tensor) -> None:
        total = self.weight if self.main_grad is None else self.main_grad.detach()
        if self.take_term is not None:
            self.take_term(block.start, _multiply(grad_logits_t, hidden))
        elif total is None:
            return
        elif self.settings.order is None and total.dtype == torch.float32:
            _multiply(grad_logits_t, hidden, total[block], add=True)
        elif self.settings.order is None and total.dtype == hidden.dtype:
            total[block].addmm_(grad_logits_t, hidden)
        else:
            total[block].add_(_multiply(grad_logits_t, hidden))

    def for_autograd(self) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `hidden` and `weight`. The first is summed over the group here."""
        hidden, weight, settings = self.hidden, self.weight, self.settings
        if hidden is not None:
            add = sum_over if settings.order is None else tree_sum_over
            hidden = add(hidden, settings.group, scatter=settings.sequence_parallel).to(self.dtype)
        if self.main_grad is not None:
            # Megatron's hook wants a gradient when it overlaps its reduction, and adds that to
            # main_grad. Sparse zeros cost nothing, and leave a tied embedding's gradient intact.
            like = self.main_grad
            weight = torch.zeros(
                like.shape, dtype=self.dtype, device=like.device, layout=torch.sparse_coo
            )
        return hidden, None if weight is None else weight.to(self.dtype)


def _operand_dtype(weight: Tensor) -> torch.dtype:
    """Only CUDA multiplies half precision into float32, and most CPUs are slow at it anyway."""
    return weight.dtype if weight.is_cuda else torch.float32


def _multiply(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """`left @ right` in float32. Passing `out` also keeps autocast away."""
    if out is None:
        out = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
    if left.dtype == torch.float32:
        return torch.addmm(out, left, right, out=out) if add else torch.mm(left, right, out=out)
    if add:
        return torch.addmm(out, left, right, out_dtype=torch.float32, out=out)
    return torch.mm(left, right, out_dtype=torch.float32, out=out)


def _add_quietly(total: Tensor, term: Tensor) -> Tensor:
    """`total.add_(term)`, without waking torch's CPU threads while the blocks have the cores."""
    if not total.is_cpu:
        return total.add_(term)
    with np.errstate(all="ignore"):
        np.add(total.numpy(), term.numpy(), out=total.numpy())
    return total


def _length(span: slice) -> int:
    return span.stop - span.start


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
