"""Attention and recurrent layers over packed samples, trees and caches, with the same bits."""

from ._attention import attention
from ._backend import Backend
from ._cache import CacheStep, KVCache, cached_attention
from ._layer import PackedAttention
from ._packing import Packing
from ._plan import Plan
from ._recurrent.convolution.api import short_convolution
from ._recurrent.head_split import HeadSplit
from ._recurrent.scan.api import gated_delta_rule, mamba2
from ._recurrent.scan.inputs import state_shape
from ._recurrent.segments import StateStep
from ._registry import select_backend
from ._transformers import use_in_transformers

__all__ = [
    "Backend",
    "CacheStep",
    "HeadSplit",
    "KVCache",
    "PackedAttention",
    "Packing",
    "Plan",
    "StateStep",
    "attention",
    "cached_attention",
    "gated_delta_rule",
    "mamba2",
    "select_backend",
    "short_convolution",
    "state_shape",
    "use_in_transformers",
]
