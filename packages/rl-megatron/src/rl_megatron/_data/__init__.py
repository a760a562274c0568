"""Readers for prompts and rollouts. Heavy libraries load only for the files that need them."""
