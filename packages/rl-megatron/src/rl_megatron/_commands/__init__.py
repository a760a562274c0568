"""The commands: checks before any rank starts, and the work that each gives its ranks."""
