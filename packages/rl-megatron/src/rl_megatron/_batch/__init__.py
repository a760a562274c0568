"""From samples to this rank's packed micro-batches."""
