"""The fixed pairwise tree, by which every floating-point sum of ranks or leaves is added."""
