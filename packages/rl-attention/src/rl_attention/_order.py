"""The numbers that decide attention's bits, on CPUs and GPUs alike."""

#: The number of chains in a softmax's denominator.
LANES = 16
#: A query's keys are summed in parts of this many depths, which different cores could take.
PART = 512
#: A weight of `2**-WEIGHT_CUTOFF` is 0, so that its products with gradients are not subnormal.
WEIGHT_CUTOFF = 64
