"""Adding floats into integer bins, in which the order of the terms cannot matter."""
