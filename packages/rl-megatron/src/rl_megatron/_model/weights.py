"""How each Megatron parameter on a rank is made of parts of Hugging Face tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from rl_megatron._dist.ranks import Ranks
from rl_megatron._families.spec import ModelSpec

VALUE_HEAD = "value_head."


@dataclass(frozen=True)
class Piece:
    """The box of the tensor `name` that this rank holds, and where it lies in the parameter.

    The parameter's rows fall into `groups` equal groups, and the piece is `rows` of each.
    """

    name: str
    whole_shape: tuple[int, ...]
    box: tuple[slice, ...]
    groups: int
    rows: slice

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
        return local.detach().unflatten(0, (self.groups, -1))[:, self.rows]


@dataclass
class Weight:
    """A parameter. `split_dim` is None where every TP rank holds all of it."""

    param: nn.Parameter
    pieces: list[Piece]
    split_dim: int | None
    is_tied_across_stages: bool = False
    is_tied_copy: bool = False
    # The flat range of the summed gradient that this replica adds to the norm.
    owned: slice = field(default_factory=lambda: slice(0, 0))

    @property
    def has_partial_gradient(self) -> bool:
        """Whether each TP rank computes only a part of the gradient."""
        return self.split_dim is None

    def is_counted_here(self, ranks: Ranks) -> bool:
        """True on exactly one of the TP and PP ranks that hold the same elements."""
        return not self.is_tied_copy and (self.split_dim is not None or ranks.tp.rank() == 0)


def map_weights(stages: Sequence[Any], spec: ModelSpec, ranks: Ranks) -> list[Weight]:
    """Every parameter of this rank's stages, in the same order on all its TP and DP peers."""
    shapes = spec.shapes() | {
        VALUE_HEAD + "weight": (spec.width,),
        VALUE_HEAD + "bias": (1,),
    }
    groups = spec.kv_heads // ranks.tp.size()
    embedding, output = spec.name("embedding"), spec.name("output")

    def weight(param: nn.Parameter, dim: int | None, *names: str) -> Weight:
        # Attention keeps the query, key and value rows of each key-value group together.
        interleaved, pieces, row = groups if len(names) == 3 else 1, [], 0
        for name in names:
            box = [slice(0, size) for size in shapes[name]]
            if dim is not None:
                size = shapes[name][dim]
                share = (
                    spec.padded_vocab if name in (embedding, output) else size
                ) // ranks.tp.size()
                first = share * ranks.tp.rank()
                box[dim] = slice(min(first, size), min(first + share, size))
            rows = slice(row, row + (box[0].stop - box[0].start) // interleaved)
            pieces.append(Piece(name, shapes[name], tuple(box), interleaved, rows))
            row = rows.stop
        return Weight(param, pieces, dim)

    def stage_weights(stage: Any) -> Iterator[Weight]:
        tied = stage.share_embeddings_and_output_weights
        if stage.pre_process:
            table = weight(stage.embedding.word_embeddings.weight, 0, embedding)
            table.is_tied_across_stages = tied and not stage.post_process
            yield table
        for layer in stage.decoder.layers:
            for param, dim, parts in _layer_parameters(layer):
                yield weight(param, dim, *(spec.name(x, layer.layer_number - 1) for x in parts))
        if not stage.post_process:
            return
        yield weight(stage.decoder.final_layernorm.weight, None, spec.name("final_norm"))
        head = dict(stage.output_layer.named_parameters())
        if "bias" in head:
            yield from (weight(param, None, VALUE_HEAD + name) for name, param in head.items())
        elif head:
            table = weight(head["weight"], 0, embedding if tied else output)
            table.is_tied_across_stages = table.is_tied_copy = tied
            yield table

    return [found for stage in stages for found in stage_weights(stage)]


def _layer_parameters(layer: Any) -> Iterator[tuple[nn.Parameter, int | None, list[str]]]:
    attention = layer.self_attention
    yield layer.input_layernorm.weight, None, ["attention_norm"]
    yield attention.linear_qkv.weight, 0, ["query", "key", "value"]
    if attention.linear_qkv.bias is not None:
        yield attention.linear_qkv.bias, 0, ["query_bias", "key_bias", "value_bias"]
    if attention.q_layernorm is not None:
        yield attention.q_layernorm.weight, None, ["query_norm"]
        yield attention.k_layernorm.weight, None, ["key_norm"]
    yield attention.linear_proj.weight, 1, ["attention_output"]
    yield layer.pre_mlp_layernorm.weight, None, ["mlp_norm"]
    yield layer.mlp.gate_up, 0, ["gate", "up"]
    yield layer.mlp.down, 1, ["down"]
