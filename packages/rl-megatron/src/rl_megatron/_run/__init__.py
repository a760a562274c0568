"""A run: the trainer, the loop, and when it saves and stops."""
