"""A program on OpenAI's client: find who travelled, and have a sub-agent read their diary."""

import re

import openai

SYSTEM = {"role": "system", "content": "Answer with one word."}


async def run(prompt, label, person, diary, base_url, api_key, model):
    """A third of the reward for each step. A reply must be the word and nothing else.

    Only the diary holds the city, and only the right person's name opens it.
    """
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(messages, question):
            messages.append({"role": "user", "content": question})
            result = await client.chat.completions.create(model=model, messages=messages)
            messages.append(result.choices[0].message)
            return " ".join(re.findall(r"\w+", messages[-1].content)).title()

        main = [SYSTEM]
        if await ask(main, prompt) != person:
            return 0.0
        sub_agent = [SYSTEM]
        if (city := await ask(sub_agent, f"{diary} Name the city.")) != label:
            return 1 / 3
        return 1.0 if await ask(main, f"It was to {city}. Name the city.") == label else 2 / 3
