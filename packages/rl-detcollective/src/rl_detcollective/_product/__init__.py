"""Matrix products in which every output has one fixed order of additions."""
