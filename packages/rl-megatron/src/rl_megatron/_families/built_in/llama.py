"""Llama, and the many models that share its architecture, such as SmolLM2."""

from rl_megatron._families.family import Family

FAMILY = Family("llama", "LlamaForCausalLM")
