"""Batch-invariant matrix products: every output has one fixed order of additions."""
