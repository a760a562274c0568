"""A Hugging Face model as a Megatron `GPTModel`: its shape, layers, sums and weights."""
