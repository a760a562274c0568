"""`ExactSum`: the bins, kept from overflowing and merged across ranks."""
