"""The CPU kernels, in numba.

They are batch-invariant. No result depends on the other samples, a tile's size or a thread, because
every sum is a chain in one order:

- a score is a chain of fused multiply-adds over the head dimension;
- a query's largest score is found before any weight;
- its output is a chain over its keys in each part of 512 depths, and the parts are added in order;
- its denominator is 16 such sums, one for each depth modulo 16, which are then added in pairs;
- a sink counts as one more score, and its weight is added to that denominator last;
- its gradient is one chain over its keys in order of depth;
- a key's gradients are chains over its queries in order, and within a token over the heads.

A hidden key has the weight 0, which leaves a chain as it was.
"""
