"""Prompts, from the files that slime, verl, TRL and spreadsheets keep them in."""
