"""Distributed sums whose bits do not depend on the ranks."""

from . import _backend
from ._autograd import all_gather, all_reduce, copy_to_region, reduce_from_region, reduce_scatter
from ._collective import DeterministicCollective
from ._data_parallel import ddp_hook, use_in_fsdp
from ._exact import ExactSum
from ._product.api import matmul
from ._product.grouped import add_grouped_products, grouped_matmul
from ._tree import tree_sum
from ._work import Work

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

_backend.register()
