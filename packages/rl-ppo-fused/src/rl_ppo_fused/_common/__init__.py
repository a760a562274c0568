"""What the operations share: arguments, their checks, the TP group and the choice of kernels."""
