"""Recurrent layers: the gated delta rule, Mamba-2 and the short convolution before them.

The forward pass takes one token at a time, in training too. So a token's bits are the same wherever
a sequence is cut, and a decoding step, a tree and a packed batch all agree.
"""
