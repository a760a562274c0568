"""Python functions that the model may call."""
