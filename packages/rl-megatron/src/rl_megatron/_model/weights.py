"""This rank's parameters, and how each is made of parts of the model's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import TensorSpec

VALUE_HEAD = "value_head."
# What ranks share out: TP a matrix's outputs or inputs, EP the experts. With None, each has all.
Cut = Literal["outputs", "inputs", "experts"] | None


@dataclass(frozen=True)
class Piece:
    """The box of a tensor that this rank holds, and where it lies in the parameter.

    The parameter's rows fall into `groups` equal groups, and the piece is `rows` of each.
    """

    tensor: TensorSpec
    box: tuple[slice, ...]
    groups: int
    rows: slice

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(side.stop - side.start for side in self.box)

    def read(self, local: Tensor) -> Tensor:
        """The box, from the parameter or any tensor of its shape."""
        return self._view(local).reshape(self.shape)

    def write(self, local: Tensor, values: Tensor) -> None:
        view = self._view(local)
        view.copy_(values.reshape(view.shape))

    def _view(self, local: Tensor) -> Tensor:
        grouped = local if local.dim() == 3 else local.unflatten(0, (self.groups, -1))
        return grouped.detach()[:, self.rows]


@dataclass
class Weight:
    """A parameter. It is trained if it `requires_grad`."""

    param: nn.Parameter
    pieces: list[Piece]
    cut: Cut
    replicas: dist.ProcessGroup  # the ranks that hold the same elements for other samples
    is_borrowed: bool = False  # from another network, which loads it
    is_tied_across_stages: bool = False
    is_tied_copy: bool = False
    # The flat range of the summed gradient that this replica adds to the norm.
    owned: slice = field(default_factory=lambda: slice(0, 0))

    @property
    def has_partial_gradient(self) -> bool:
        """Whether each TP rank computes only a part of the gradient."""
        return self.cut is None

    def is_counted_here(self, ranks: Ranks) -> bool:
        """True on exactly one of the TP and PP ranks that hold the same elements."""
        return not self.is_tied_copy and (self.cut is not None or ranks.tp.rank() == 0)


class WeightMaker:
    """Makes a network's parameters, in the same order on all ranks of a stage.

    Args:
        trains: Whether the network learns: its adapter if it has one, else all of it.
        lender: Weights of the same model, of which the frozen ones are used rather than copied.
    """

    def __init__(
        self,
        spec: ModelSpec,
        ranks: Ranks,
        dtype: torch.dtype,
        trains: bool,
        lender: Sequence[Weight],
    ) -> None:
        self.spec, self._ranks, self._dtype, self._trains = spec, ranks, dtype, trains
        self.weights: list[Weight] = []
        self._lent = {w.pieces[0].name: w.param for w in lender if not w.param.requires_grad}
        # A new adapter adds zero, so a frozen network needs none.
        self.adapter = spec.adapter if spec.adapter and (trains or spec.adapter.file) else None

    def of_model(self, tensors: Sequence[TensorSpec], cut: Cut, slabs: int = 1) -> Weight:
        """Tensors of the model's files, stacked in each of `slabs` runs of rows."""
        return self._make(tensors, cut, slabs, self._trains and self.adapter is None)

    def table(self, part: str) -> Weight:
        """The embedding or the output layer, whose last share may end in padding."""
        tensor, tp = self.spec.tensors[part, None], self._ranks.tp.size()
        trains = self._trains and self.adapter is None
        return self._make([tensor], "outputs", 1, trains, self.spec.padded_vocab(tp) // tp)

    def added(self, tensor: TensorSpec, cut: Cut) -> Weight:
        """A part of an adapter, or of a critic's head."""
        return self._make([tensor], cut, 1, self._trains)

    def _make(
        self, tensors: Sequence[TensorSpec], cut: Cut, slabs: int, trains: bool, rows: int = 0
    ) -> Weight:
        ranks, dim = self._ranks, int(cut == "inputs")
        group, pieces, row = ranks.ep if cut == "experts" else ranks.tp, [], 0
        for tensor in tensors:
            box, size = [slice(0, size) for size in tensor.shape], tensor.shape[dim]
            if cut is not None:
                share = rows or size // group.size()
                box[dim] = slice(*(min(share * (group.rank() + at), size) for at in (0, 1)))
            shape = [side.stop - side.start for side in box]
            held = slice(row, row + shape[tensor.row_dim] // slabs)
            pieces.append(Piece(tensor, tuple(box), slabs, held))
            row = held.stop
        shape[tensors[0].row_dim] = rows or row * slabs
        param = borrowed = self._lent.get(tensors[0].name)
        if param is None:
            param = nn.Parameter(torch.zeros(shape, dtype=self._dtype, device=ranks.device), trains)
            vars(param)["allreduce"] = cut != "experts"  # else Megatron takes the experts' groups
        replicas = ranks.expert_replicas if cut == "experts" else ranks.replicas
        self.weights.append(Weight(param, pieces, cut, replicas, borrowed is not None))
        return self.weights[-1]
