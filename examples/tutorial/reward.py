import re


def score(response, label):
    if response == f"The order number is {label}.":
        return 1.0
    # Partial credit for the right number in other words, unless there are other numbers too.
    return 0.2 if re.findall(r"\d+", response) == [label] else 0.0
