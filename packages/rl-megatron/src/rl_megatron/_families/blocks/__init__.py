"""What models are made of. Nothing here imports torch, so a model is described before ranks start.

A block holds no parameter and knows no process group. One description therefore serves the policy,
its critic and its reference, on every rank, in training and in decoding.
"""
