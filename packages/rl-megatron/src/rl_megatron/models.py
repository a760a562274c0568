"""The parts that a family of models is made of, and the checks for a new one.

from rl_megatron.models import Family, Model

FAMILY = Family("my_model", "MyModelForCausalLM", build=lambda config: Model(...))
"""

from rl_megatron._commands.check_model import check_conformance, check_model
from rl_megatron._families.blocks.attention import Attention
from rl_megatron._families.blocks.block import Block
from rl_megatron._families.blocks.declarations import KVPages, RecurrentState, WeightSpec
from rl_megatron._families.blocks.feed_forward import MLP, GatedMLP, Mixture
from rl_megatron._families.blocks.layers import Residual, RMSNorm, Sequential
from rl_megatron._families.blocks.linear import Linear, Stack
from rl_megatron._families.blocks.model import Head, Input, Model
from rl_megatron._families.blocks.ops import Ops
from rl_megatron._families.blocks.recurrent import GatedDeltaNet, Mamba2
from rl_megatron._families.blocks.rotary import Rotary
from rl_megatron._families.blocks.routers import GroupedRouter, Router
from rl_megatron._families.blocks.tower import ImageFeatures, Tower
from rl_megatron._families.family import Family, Nesting

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Family",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupedRouter",
    "Head",
    "ImageFeatures",
    "Input",
    "KVPages",
    "Linear",
    "Mamba2",
    "Mixture",
    "Model",
    "Nesting",
    "Ops",
    "RMSNorm",
    "RecurrentState",
    "Residual",
    "Rotary",
    "Router",
    "Sequential",
    "Stack",
    "Tower",
    "WeightSpec",
    "check_conformance",
    "check_model",
]
