"""Packed, context-parallel attention without copies."""

from ._attention import attention
from ._backend import Backend
from ._layer import PackedAttention
from ._packing import Packing
from ._plan import Plan
from ._registry import select_backend

__all__ = ["Backend", "PackedAttention", "Packing", "Plan", "attention", "select_backend"]
