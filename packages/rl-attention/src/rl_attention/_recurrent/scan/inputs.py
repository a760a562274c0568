"""What a scan's kernels are given."""

from typing import NamedTuple

from torch import Tensor

from ..order import CHAINS, LANES, round_up


class ScanInputs(NamedTuple):
    """The tensors of a scan, or their gradients."""

    q: Tensor  # [tokens, groups, key_dim]
    k: Tensor
    v: Tensor  # [tokens, groups, heads in a group, value_dim]
    gates: Tensor  # [tokens, groups, heads in a group, GATES], contiguous float32


GATES = LOG_DECAY, STRENGTH, SKIP = range(3)


def state_shape(heads: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    """The shape of one slot of the `states` of `gated_delta_rule` or `mamba2`.

    Each head's matrix lies in blocks of columns, as the kernels read it.
    """
    return heads, round_up(value_dim, LANES) // LANES, round_up(key_dim, CHAINS), LANES
