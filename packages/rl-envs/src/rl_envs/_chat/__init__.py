"""Between conversations and token ids."""
