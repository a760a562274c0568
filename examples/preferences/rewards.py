"""No pair has an empty side or a word from elsewhere, so the reward model cannot judge those."""

import re


def from_the_question(response, prompt):
    """It takes 1 from an answer that has no word of the question. It knows no label."""
    asked = re.findall(r"\w+", prompt[-1]["content"])
    return 0.0 if set(re.findall(r"\w+", response)) & set(asked) else -1.0
