"""Guess a digit in a few tries, and hear whether it is higher or lower."""

import asyncio
import random


def first_digit(text):
    return next((int(word) for word in text.split() if word.isdigit()), -1)


async def dawdle():
    """Never the same twice, so no run can depend on the order in which episodes get ahead."""
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))


class Guess:
    def __init__(self, label, tries):
        self.secret = int(label)
        self.tries = tries

    async def step(self, response):
        await dawdle()
        guess = first_digit(response)
        self.tries -= 1
        if guess == self.secret:
            return "", 1.0, True
        return "higher" if guess < self.secret else "lower", 0.0, not self.tries
