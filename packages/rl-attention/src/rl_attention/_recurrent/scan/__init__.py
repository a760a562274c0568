"""The gated delta rule and Mamba-2, which are one scan. Read `reference.py` first.

For each head, with a state `S` of `[key_dim, value_dim]`:

    error = v - decay * S.T @ k        (Mamba-2 recalls nothing, so its error is v)
    S = decay * S + outer(k, strength * error)
    out = scale * S.T @ q + skip * v

The backward pass needs no state of any token. It keeps the errors, with which `S` is a plain
decaying sum, and sweeps over the tokens three times:

1. from the last token back, over the gradient of `S`: it gives that of the values;
2. the same, transposed: the keys' gradient through what they write;
3. from the first token on, over `S` transposed: the queries', and the keys' through their recall.

A log decay's gradient is the inner product of the state that enters the token with the gradient
that leaves it. From one token to the next that changes by `v . dv - q . dq`. Rounding errors would
pile up in that running sum, so the inner product itself is taken at the start of each segment.

In every sweep a column of the state is on its own, and sums run down the rows: in `CHAINS` equal
runs, each one chain of fused multiply-adds, which are then added in pairs. A dot product is `LANES`
such chains, added in pairs. Heads that share a key add its gradients in their order.
"""
