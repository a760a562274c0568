"""The constants that fix the recurrent kernels' bits, on a CPU and a GPU alike."""

LANES = 32  # a state's columns lie in blocks of this many
CHAINS = 4
SEGMENT = 64  # the most tokens in a segment of a training batch
NORM_EPS = 1e-6
# A gradient that only decays would end as a subnormal, which many processors are very slow on.
NEGLIGIBLE = 2.0**-100


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
