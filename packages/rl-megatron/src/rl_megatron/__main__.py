"""`python -m rl_megatron`, which is what `torchrun -m` runs."""

import sys

from rl_megatron.cli import main

if __name__ == "__main__":
    sys.exit(main())
