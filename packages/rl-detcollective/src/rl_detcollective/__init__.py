"""Distributed sums whose bits do not depend on the ranks."""

from ._collectives.api import DeterministicCollective
from ._collectives.autograd import (
    all_gather,
    all_reduce,
    copy_to_region,
    reduce_from_region,
    reduce_scatter,
)
from ._collectives.work import Work
from ._exact_sum.api import ExactSum
from ._integrations import backend
from ._integrations.data_parallel import ddp_hook, use_in_fsdp
from ._matmul.api import matmul
from ._matmul.grouped import add_grouped_products, grouped_matmul
from ._tree.api import tree_sum

__all__ = [
    "DeterministicCollective",
    "ExactSum",
    "Work",
    "add_grouped_products",
    "all_gather",
    "all_reduce",
    "copy_to_region",
    "ddp_hook",
    "grouped_matmul",
    "matmul",
    "reduce_from_region",
    "reduce_scatter",
    "tree_sum",
    "use_in_fsdp",
]

backend.register()
