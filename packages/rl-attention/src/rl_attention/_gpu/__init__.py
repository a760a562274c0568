"""The Triton kernels, over strided `[tokens, heads, head_dim]` views.

A program owns a block of rows and steps through the other side. A query's steps sit at fixed depths
of its path, and a key's at fixed distances from its tree's root. No sum takes atomics, and a step
that a row cannot see adds exact zeros, so none depends on the layout.

float32 takes no tensor core, and follows the CPU kernels step for step, so as to have their bits.
Half precision takes an online softmax in base 2, within each part of the keys.

Suffixes give shapes: m queries, n keys, d the head dimension.
"""
