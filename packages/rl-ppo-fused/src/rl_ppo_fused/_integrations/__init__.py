"""The head inside other libraries' models."""
