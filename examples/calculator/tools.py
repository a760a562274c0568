"""The model may call each public function here."""


def multiply(a: int, b: int):
    """Multiply two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b
