"""Log-probabilities and entropy from logits, which may be sharded over the vocabulary.

`reference` says what the two kernels compute, and `cpu` and `cuda` are their fast forms.
"""
