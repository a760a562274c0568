"""The output layer, cut into tiles of tokens and blocks of ids."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from . import _softmax
from ._group import gather, rank_in, size_of, tree_sum
from ._head_grads import HeadGrads
from ._head_settings import HeadSettings
from ._kernels import kernels_for
from ._logits import real_columns
from ._memory import allocate
from ._products import add_quietly, multiply, operand_dtype
from ._rows import RowArguments, Rows
from ._threads import map_single_threaded
from ._verdict import Verdict

R = TypeVar("R")

# Changing these changes the bits that a FixedOrder gives.
_CPU_BLOCK_IDS = 2048
_ALIGNMENT = 256

_CPU_TILE_BYTES, _GPU_TILE_BYTES = 80 << 20, 1 << 30
_MIN_TILE_TOKENS = 256  # with fewer, the products mostly wait for the weight to arrive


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
        self.operand_dtype = operand_dtype(weight)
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
            multiply(hidden, self._operand(self.weight[block]).T, logits)
            return self.kernels.partials(logits, rows.columns(block), self.settings.entropy)

        return torch.stack(list(self._map_blocks(of_block)))

    def new_grads(self, main_grad: Tensor | None, for_hidden: bool, for_weight: bool) -> HeadGrads:
        return HeadGrads(self.hidden, self.weight, self.settings, main_grad, for_hidden, for_weight)

    def backpropagate(
        self,
        tile: slice,
        normalizers: Tensor,
        grad_log_probs: Tensor | None,
        grad_entropy: Tensor | None,
        grads: HeadGrads,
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
                multiply(hidden, weight.T, logits)
            grad = logits
            if self.operand_dtype != torch.float32:
                grad = torch.empty_like(logits, dtype=self.operand_dtype)
            self.kernels.gradient(logits, rows.columns(block), coefficients, entropy, grad)
            grads.add_to_weight(block, grad.T, hidden)
            return None if grads.hidden is None else multiply(grad, weight)

        leaves: dict[int, Tensor] = {}
        for index, term in enumerate(self._map_blocks(of_block)):
            leaf = index // self.blocks_per_leaf
            if term is not None:
                leaves[leaf] = add_quietly(leaves[leaf], term) if leaf in leaves else term
        if grads.hidden is not None:
            padding = grads.hidden.new_zeros(())
            count = len(self.blocks) // self.blocks_per_leaf
            grads.hidden[tile] = tree_sum([leaves.get(leaf, padding) for leaf in range(count)])

    def backpropagate_all(
        self,
        normalizers: Tensor,
        grad_log_probs: Tensor | None,
        grad_entropy: Tensor | None,
        grads: HeadGrads,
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


def _length(span: slice) -> int:
    return span.stop - span.start


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
