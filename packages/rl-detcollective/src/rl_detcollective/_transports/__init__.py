"""Ways to move bytes between ranks. None of them adds anything, so none can change a bit."""
