"""Advantages, importance ratios, KL estimates and the clipped losses, for each token."""
