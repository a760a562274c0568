"""The output layer's products for one tile of tokens, in one of two ways.

Each has room for one tile of logits, which the next tile overwrites.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._common.arguments import Settings
from .._common.devices import kernels_for
from .._common.group import size_of, tree_sum
from .._common.memory import allocate, workspace
from .._common.rows import Rows
from .._log_probs.softmax import partials_of
from .grads import HeadGrads
from .products import add_quietly, map_single_threaded, multiplies_pairs, multiply, operand_dtype

R = TypeVar("R")

# Changing these changes the bits that a FixedOrder gives.
_CPU_BLOCK_IDS = 2048
_ALIGNMENT = 256

_MIN_BLOCK_TOKENS = 128


class Upstream(NamedTuple):
    """What a tile's backward pass starts from."""

    coefficients: Tensor
    entropy: bool
    bounds: list[int]  # of the tile's chunks, from 0
    recompute: bool  # false if the workspace still holds this tile's logits


class BlockProjection:
    """Ordinary matrix products, on one block of ids at a time."""

    def __init__(self, weight: Tensor, bias: Tensor | None, settings: Settings, rows: int) -> None:
        self.weight = weight
        self.bias = bias
        self.settings = settings
        self.device = weight.device
        self.operand_dtype = operand_dtype(weight)
        self.write_logits: Callable[[Tensor, Tensor, Tensor], object] = _write_logits
        # Kernels are imported here, as the blocks' threads cannot import numba together.
        self.kernels = kernels_for("_log_probs", self.device)
        if settings.order is None and multiplies_pairs(weight):
            from .cpu import project

            self.operand_dtype = weight.dtype
            self.write_logits = project
        self.blocks = cut_ids(settings, self.device, self._gains_from_blocks(rows))
        rooms = [round_up(rows * _length(block), _ALIGNMENT) for block in self.blocks]
        self.workspace = allocate((sum(rooms),), torch.float32, self.device).split(rooms)

    def logits(self, hidden: Tensor) -> Tensor:
        """A tile's logits, for this rank's ids that are not padding."""
        hidden = self._operand(hidden)
        blocks = list(self._map_blocks(lambda index: self._project(hidden, index)))
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def partials(self, hidden: Tensor, rows: Rows) -> Tensor:
        hidden = self._operand(hidden)

        def of_block(index: int) -> Tensor:
            columns = rows.columns(self.blocks[index])
            return partials_of(self._project(hidden, index), columns, self.settings.entropy)

        return torch.cat(list(self._map_blocks(of_block)))

    def backpropagate(
        self, hidden: Tensor, rows: Rows, upstream: Upstream, grads: HeadGrads, out: Tensor | None
    ) -> None:
        """Adds to the gradients of weight and bias, and writes that of `hidden` to `out`."""
        hidden = self._operand(hidden)

        def of_block(index: int) -> Tensor | None:
            block = self.blocks[index]
            if not _length(block):
                return None
            weight = self._operand(self.weight[block])
            logits = self._room(index, len(hidden))
            if upstream.recompute:
                self._project(hidden, index, weight)
            grad = _room_for_gradient(logits, self.operand_dtype)
            self.kernels.gradient(
                logits, rows.columns(block), upstream.coefficients, upstream.entropy, grad
            )
            grads.add_to_bias(block, grad)
            grads.add_to_weight(block, grad.T, hidden)
            return None if out is None else multiply(grad, weight)

        # Blocks are added in order within a leaf, and leaves by the tree. Ranks hold whole
        # subtrees, so the size of the group changes no bit.
        leaves: dict[int, Tensor] = {}
        count = local_leaves(self.settings)
        for index, term in enumerate(self._map_blocks(of_block)):
            leaf = index * count // len(self.blocks)
            if term is not None:
                leaves[leaf] = add_quietly(leaves[leaf], term) if leaf in leaves else term
        if out is not None:
            padding = out.new_zeros(())
            out.copy_(tree_sum([leaves.get(leaf, padding) for leaf in range(count)]))

    def _gains_from_blocks(self, rows: int) -> bool:
        """Whether to cut the ids into small blocks although no order asks for it.

        Half precision is widened a block at a time. And with a thread to each block, large
        products are quicker than where BLAS shares them out, and their results stay in the cache.
        """
        large = self.device.type == "cpu" and rows >= _MIN_BLOCK_TOKENS
        if self.device.type == "cpu" and size_of(self.settings.group) > 1:
            # Ranks gather a part for each block, so their threads and processors may have no say.
            return large or self.weight.dtype != torch.float32
        enough_to_share = self.settings.local_vocab >= 3 * torch.get_num_threads() * _CPU_BLOCK_IDS
        return (large and enough_to_share) or self.operand_dtype != self.weight.dtype

    def _project(self, hidden: Tensor, index: int, weight: Tensor | None = None) -> Tensor:
        block = self.blocks[index]
        logits = self._room(index, len(hidden))
        if _length(block):
            weight = self._operand(self.weight[block]) if weight is None else weight
            self.write_logits(hidden, weight, logits)
        return logits if self.bias is None else logits.add_(self.bias[block])

    def _map_blocks(self, function: Callable[[int], R]) -> Iterator[R]:
        indices = range(len(self.blocks))
        enough_to_share = len(indices) >= 3 * torch.get_num_threads()
        # With an order always, since a BLAS product's bits depend on how many threads share it.
        if self.device.type == "cpu" and (self.settings.order is not None or enough_to_share):
            return map_single_threaded(function, indices)
        return map(function, indices)

    def _room(self, index: int, tokens: int) -> Tensor:
        columns = _length(self.blocks[index])
        return self.workspace[index][: tokens * columns].view(tokens, columns)

    def _operand(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self.operand_dtype)
        # BLAS libraries pick their code, and so their bits, by alignment and strides too.
        if self.settings.order is not None and (
            matrix.data_ptr() % (64 if self.device.type == "cpu" else _ALIGNMENT)
            or matrix.stride() != (matrix.shape[1], 1)
        ):
            return matrix.new_empty(matrix.shape).copy_(matrix)
        return matrix


class BatchInvariantProjection:
    """The caller's batch-invariant product, on all of this rank's ids at once.

    Padding is multiplied too, so that every leaf is as long, however the vocabulary's end is given.
    """

    blocks = None

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
        rows: int,
        product: Callable[..., Tensor],
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.settings = settings
        self.product = product
        self.workspace = workspace((rows, len(weight)), torch.float32, weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.workspace[: len(hidden)]
        self.product(hidden.contiguous(), self.weight.T, out=logits)
        return logits if self.bias is None else logits.add_(self.bias)

    def partials(self, hidden: Tensor, rows: Rows) -> Tensor:
        leaves = local_leaves(self.settings)
        return partials_of(self.logits(hidden), rows, self.settings.entropy, leaves)

    def backpropagate(
        self, hidden: Tensor, rows: Rows, upstream: Upstream, grads: HeadGrads, out: Tensor | None
    ) -> None:
        logits = self.logits(hidden) if upstream.recompute else self.workspace[: len(hidden)]
        grad = _room_for_gradient(logits, self.weight.dtype)
        kernels = kernels_for("_log_probs", logits.device)
        kernels.gradient(logits, rows, upstream.coefficients, upstream.entropy, grad)
        if out is not None:
            self.product(grad, self.weight, leaves=local_leaves(self.settings), out=out)
        grads.add_to_bias(slice(None), grad)
        real = self.settings.real_columns
        if grads.take_operands is not None:
            grads.take_operands(grad, hidden.contiguous(), upstream.bounds)
        elif grads.for_weight and real:
            for start, stop in itertools.pairwise(upstream.bounds):
                term = self.product(grad[start:stop, :real].T, hidden[start:stop])
                grads.add_term(slice(0, real), term)


def projection_for(
    weight: Tensor, bias: Tensor | None, settings: Settings, rows: int
) -> BlockProjection | BatchInvariantProjection:
    """The projection that the settings call for, with room for a tile of `rows` tokens."""
    weight, bias = weight.detach(), None if bias is None else bias.detach()
    if settings.order is None or settings.order.product is None:
        return BlockProjection(weight, bias, settings, rows)
    return BatchInvariantProjection(weight, bias, settings, rows, settings.order.product)


def partials_as_projected(
    logits: Tensor, rows: Rows, settings: Settings, blocks: list[slice] | None
) -> Tensor:
    """The partials that a projection gives for these logits, with its `blocks` if it has any."""
    if settings.order is not None and settings.order.product is not None:
        return partials_of(logits, rows, settings.entropy, local_leaves(settings))
    blocks = blocks or cut_ids(settings, logits.device, small=False)
    return torch.cat([partials_of(logits[:, x], rows.columns(x), settings.entropy) for x in blocks])


def local_leaves(settings: Settings) -> int:
    return 1 if settings.order is None else settings.order.leaves // size_of(settings.group)


def cut_ids(settings: Settings, device: torch.device, small: bool) -> list[slice]:
    """Blocks of ids, as many in every leaf. Those that hold only padding are empty.

    Without an order, and unless `small` ones are asked for, all ids are one block.
    """
    real = settings.real_columns
    leaf = settings.local_vocab // local_leaves(settings)
    needs_blocks = settings.order is not None or small
    step = _CPU_BLOCK_IDS if needs_blocks and device.type != "cuda" else leaf
    return [
        slice(min(start, real), min(start + step, first + leaf, real))
        for first in range(0, settings.local_vocab, leaf)
        for start in range(first, first + leaf, step)
    ]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _write_logits(hidden: Tensor, weight: Tensor, out: Tensor) -> None:
    multiply(hidden, weight.T, out)


def _room_for_gradient(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits if dtype == logits.dtype else workspace(tuple(logits.shape), dtype, logits.device)


def _length(span: slice) -> int:
    return span.stop - span.start
