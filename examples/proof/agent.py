"""A program on OpenAI's client: it asks two advisers at once, and then decides."""

import asyncio

import openai
from guess import dawdle, first_digit

ADVISERS = ("higher", "lower")


async def run(prompt, label, base_url, api_key, model):
    """The reward is the share of the three replies that begin with the right digit."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(hint):
            await dawdle()
            messages = [*prompt, {"role": "user", "content": hint}]
            result = await client.chat.completions.create(model=model, messages=messages)
            return result.choices[0].message.content or ""

        advice = await asyncio.gather(*map(ask, ADVISERS))
        decision = await ask("after " + " ".join(advice))
    return sum(first_digit(reply) == int(label) for reply in (*advice, decision)) / 3
