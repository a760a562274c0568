"""This rank's parameters, and how each is made of parts of the model's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.blocks.declarations import Sharding, WeightSpec
from rl_megatron._families.quantized import Format
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tensors import TensorSpec
from rl_megatron._model.packed import PackedMatrix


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
    def shape(self) -> tuple[int, ...]:
        return tuple(side.stop - side.start for side in self.box)

    def read(self, local: Tensor) -> Tensor:
        """The box, from the parameter or any tensor of its shape."""
        return self._view(local).reshape(self.shape)

    def write(self, local: Tensor, values: Tensor) -> None:
        view = self._view(local)
        view.copy_(values.reshape(view.shape))

    def _view(self, local: Tensor) -> Tensor:
        is_grouped = self.tensor.weight.sharding == "expert"  # each expert is a group
        grouped = local if is_grouped else local.unflatten(0, (self.groups, -1))
        return grouped.detach()[:, self.rows]


@dataclass
class Weight:
    """A parameter. It is trained if it `requires_grad`.

    With a `packed_format`, the values are in `packed`. A matrix's `param` is then only a view of
    the `room` to unpack them in, which all such weights of a network share. A table is too large
    for that, so its `param` has only its shape.
    """

    param: nn.Parameter
    pieces: list[Piece]
    sharding: Sharding
    is_matrix: bool  # or a table: its gradient comes from products
    replicas: dist.ProcessGroup  # the ranks that hold the same elements for other samples
    is_borrowed: bool = False  # from another network, which loads it
    is_tied_across_stages: bool = False
    is_tied_copy: bool = False
    packed_format: Format | None = None
    packed: PackedMatrix | None = None
    room: Tensor | None = None
    # The flat range of the summed gradient that this replica adds to the norm.
    owned: slice = field(default_factory=lambda: slice(0, 0))

    @property
    def has_partial_gradient(self) -> bool:
        """Whether each TP rank computes only a part of the gradient."""
        return self.sharding == "replicated"

    @property
    def decays(self) -> bool:
        return self.pieces[0].tensor.weight.kind != "vector"

    def values(self) -> Tensor:
        if self.packed is None:
            return self.param
        return self.packed.unpack(self.param.new_empty(self.param.shape))

    def for_lookup(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A plain table with these rows, and their numbers there. Other ranks' stay outside."""
        if self.packed is None:
            return self.param, rows
        nearest = rows.clamp(0, len(self.param) - 1)
        table = self.packed.rows(nearest).unpack(
            self.param.new_empty(len(rows), self.param.shape[1])
        )
        return table, torch.arange(len(rows), device=rows.device).masked_fill_(nearest != rows, -1)

    def is_counted_here(self, ranks: Ranks) -> bool:
        """True on exactly one of the TP and PP ranks that hold the same elements."""
        return not self.is_tied_copy and (self.sharding != "replicated" or ranks.tp.rank() == 0)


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
        self.spec = spec
        self._ranks = ranks
        self._dtype = dtype
        self._trains = trains
        self.weights: list[Weight] = []
        self._lent = {w.pieces[0].name: w for w in lender if not w.param.requires_grad}
        # A new adapter adds zero, so a frozen network needs none.
        self.adapter = spec.adapter if spec.adapter and (trains or spec.adapter.file) else None

    def of_blocks(self, weights: Sequence[WeightSpec], slabs: int = 1) -> Weight:
        """One parameter for declared weights, which are stacked in each of `slabs` runs of rows."""
        if weights[0] not in self.spec.tensors:  # a critic's head
            return self.added(TensorSpec(weights[0].name, weights[0]))
        tensors = [self.spec.tensors[weight] for weight in weights]
        trains = self._trains and self.adapter is None and weights[0].trained
        return self._make(tensors, slabs, trains and weights[0] not in self.spec.frozen)

    def added(self, tensor: TensorSpec, etp_dim: int = 1) -> Weight:
        """A tensor that the model's files lack, and that learns with or without LoRA.

        `etp_dim` is the dimension that is cut if it is an expert's: its outputs, or its inputs.
        """
        return self._make([tensor], 1, self._trains, etp_dim)

    def _make(
        self, tensors: Sequence[TensorSpec], slabs: int, trains: bool, etp_dim: int = 1
    ) -> Weight:
        ranks, first = self._ranks, tensors[0].weight
        is_expert = first.sharding == "expert"
        # Each dimension that is cut, with the number of its shares and this rank's among them.
        cuts = [(first.split_dim, ranks.tp.size(), ranks.tp.rank())] * (
            first.sharding != "replicated"
        )
        if is_expert:
            etp = ranks.etp
            cuts = [(0, ranks.ep.size() // etp.size(), ranks.ep.rank() // etp.size())]
            cuts.append((etp_dim, etp.size(), etp.rank()))
        # A vocabulary need not divide, so the last rank's share of a table may end in padding.
        table_rows = 0
        if first.kind == "table":
            table_rows = self.spec.padded_vocab(ranks.tp.size()) // ranks.tp.size()
        pieces = []
        row = 0
        for tensor in tensors:
            box = [slice(0, size) for size in tensor.shape]
            for dim, shares, own in cuts:
                size = tensor.shape[dim]
                share = table_rows or size // shares
                start = share * own
                box[dim] = slice(min(start, size), min(start + share, size))
            shape = [side.stop - side.start for side in box]
            held = slice(row, row + shape[first.row_dim] // slabs)
            pieces.append(Piece(tensor, tuple(box), slabs, held))
            row = held.stop
        shape[first.row_dim] = table_rows or row * slabs
        # Experts' biases are held as matrices of one column, so their gradient is a product too.
        is_matrix = first.kind != "vector" or is_expert
        shape += [1] * (is_expert and first.kind == "vector")
        lent = self._lent.get(tensors[0].name)
        packed_format = None if trains else self.spec.packed.get(first)
        if packed_format:
            nothing = torch.empty(shape[-1], dtype=self._dtype, device=ranks.device)
            param = nn.Parameter(nothing.expand(shape), False)  # until it is loaded
        elif lent is not None:
            param = lent.param
        else:
            dtype = torch.float32 if first.is_always_float32 else self._dtype
            param = nn.Parameter(torch.zeros(shape, dtype=dtype, device=ranks.device), trains)
            vars(param)["allreduce"] = not is_expert  # else Megatron takes the experts' groups
        weight = Weight(
            param,
            pieces,
            first.sharding,
            is_matrix=is_matrix,
            replicas=ranks.expert_replicas if is_expert else ranks.replicas,
            is_borrowed=lent is not None,
            packed_format=packed_format,
            packed=lent.packed if lent else None,
        )
        self.weights.append(weight)
        return weight
