"""The short causal convolution, over each channel alone. Read `reference.py` first."""
