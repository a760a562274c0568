"""A run: the trainer, the loop, its folder, checkpoints and loggers."""
