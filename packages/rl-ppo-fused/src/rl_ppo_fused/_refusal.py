"""Tells the group of a failed check on types, shapes or options, so that no rank waits."""

import math

from torch import Tensor

from ._group import Group, check_group, size_of
from ._operators import outside_graph
from ._verdict import UNKNOWN_WIDTH, refuse


class SharedRefusal:
    """If its block raises, this rank joins the call's first collective before the error goes on.

    That collective is on the device of the first tensor among `inputs`. It carries `per_token`
    numbers for each row of that tensor. Set `local_vocab` as soon as it can be trusted.
    """

    def __init__(
        self, group: Group, *inputs: object, per_token: int = 0, validate: bool = True
    ) -> None:
        check_group(group)
        # Without `validate` the other ranks exchange no verdict, so there is nothing to join.
        self.group, self.inputs, self.per_token = group if validate else None, inputs, per_token
        self.local_vocab = UNKNOWN_WIDTH

    def __enter__(self) -> "SharedRefusal":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is not None and isinstance(error, Exception):
            outside_graph(self._tell_the_group)()

    def _tell_the_group(self) -> None:
        first = next((x for x in self.inputs if isinstance(x, Tensor)), None)
        if first is not None and size_of(self.group) > 1:
            payload_size = self.per_token * math.prod(first.shape[:-1])
            refuse(self.group, first.device, payload_size, self.local_vocab)
