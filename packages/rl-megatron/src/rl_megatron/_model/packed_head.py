"""The output layer's products with a table that is held quantised, a slice of it at a time."""

import dataclasses
from typing import Any

from torch import Tensor

from rl_detcollective import matmul
from rl_megatron._model.arithmetic import FEW_ROWS
from rl_megatron._model.weights import Weight
from rl_ppo_fused import FixedOrder


def with_unpacking(order: FixedOrder | None, table: Weight, tp: int) -> FixedOrder | None:
    """The same order, with a product that reads `table.packed` in place of its stand-in."""
    packed, room = table.packed, table.room
    if packed is None or room is None:
        return order
    inner = order.product if order and order.product else matmul
    rows, width = table.param.shape

    def product(a: Tensor, b: Tensor, *, out: Tensor, **options: Any) -> Tensor:
        # Either way the slices are of the result's columns, so no sum is cut and no bit changes.
        is_for_logits = b.stride(1) == 0  # the stand-in repeats one row, and this is its transpose
        step = len(room) // width if is_for_logits else len(room) // rows
        step -= 0 if is_for_logits else step % packed.block
        for start in range(0, out.shape[1], step):
            part = slice(start, min(start + step, out.shape[1]))
            size = part.stop - start
            if is_for_logits:
                rows_room = room[: size * width].view(size, width)
                if a.is_cpu and len(a) <= FEW_ROWS:
                    inner(a, packed.rows(part).deferred(rows_room), out=out[:, part], **options)
                    continue
                values = packed.rows(part).unpack(rows_room).T
            else:
                values = packed.columns(part).unpack(room[: rows * size].view(rows, size))
            out[:, part] = inner(a, values, out=out.new_empty(len(a), size), **options)
        return out

    return dataclasses.replace(order or FixedOrder((), tp), product=product)
