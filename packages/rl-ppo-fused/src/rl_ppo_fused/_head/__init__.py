"""The output layer fused with the log-probabilities, so that the logits are never all stored.

It has no kernels of its own. It alternates matrix products with those of `_log_probs`.
"""
