"""Guess a digit, and hear whether it is higher or lower."""

import asyncio
import random


class Guess:
    def __init__(self, label):
        self.secret = int(label)

    async def step(self, response):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.02))  # never the same twice
        guess = next((int(word) for word in response.split() if word.isdigit()), -1)
        if guess == self.secret:
            return "", 1.0, True
        return "higher" if guess < self.secret else "lower", 0.0, False
