"""The output layer fused with the log-probabilities, so that the logits are never all stored.

It alternates matrix products with the kernels of `_log_probs`. `cpu` has one product that torch
lacks.
"""
