"""Sampling tokens, with temperature, top-k and top-p.

`reference` says what the two kernels compute, and `cpu` and `cuda` are their fast forms.
"""
