"""Attention over packed samples, prefix trees and a paged KV cache, with the same bits in each."""

from ._attention import attention
from ._backend import Backend
from ._cache import CacheStep, KVCache, cached_attention
from ._layer import PackedAttention
from ._packing import Packing
from ._plan import Plan
from ._registry import select_backend
from ._transformers import use_in_transformers

__all__ = [
    "Backend",
    "CacheStep",
    "KVCache",
    "PackedAttention",
    "Packing",
    "Plan",
    "attention",
    "cached_attention",
    "select_backend",
    "use_in_transformers",
]
