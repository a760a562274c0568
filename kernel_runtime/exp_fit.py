"""The constants of the kernels' one float32 exponential, for CPUs and GPUs alike.

The C library's does not vectorise, and its bits follow its version and the processor. Ours splits
`x <= 0` into `n * ln(2) + r`. The whole number `n` goes into a float's exponent field, and a
polynomial gives `exp(r)`. Every step is a fused multiply-add, which rounds alike everywhere.
"""

LN2 = 0.6931471805599453
#: Adding this rounds a float32 to a whole number, and leaves that number in its lowest bits.
ROUNDER = 1.5 * 2**23
#: `exp(r)` on `|r| <= ln(2) / 2`, to a relative error of 3.1e-9. The highest power is first.
FIT = (1.38144667e-3, 8.36878043e-3, 4.16683942e-2, 0.166665201, 0.499999934, 1.0, 1.0)
#: A result of `2**-CUTOFF` is 0, as a subnormal would be slow here and in a matrix product. The
#: exponent field is biased by this in place of 127, so that it is 0 there.
CUTOFF = 92
EXP_FLOOR = -CUTOFF * LN2
