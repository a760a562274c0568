"""Partial rollouts: episodes draw in rounds of counted tokens, and may span several updates."""
