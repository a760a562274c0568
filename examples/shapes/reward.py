import re

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def counted(response, label):
    """1 if the answer names the right number and no other, as a digit or as a word."""
    words = re.findall(r"\d+|[a-z]+", response.lower())
    named = {WORDS.index(x) if x in WORDS else int(x) for x in words if x in WORDS or x.isdigit()}
    return float(named == {label})
