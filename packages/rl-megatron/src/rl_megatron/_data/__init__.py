"""Samples, and readers for rollouts. Heavy libraries load only for the files that need them."""
