"""Mistral: Llama with a sliding window, where the config gives one."""

from rl_megatron._families.family import Family

FAMILY = Family("mistral", "MistralForCausalLM")
