"""Write the agent's prompts. No held-out person or city is ever trained on."""

import json
import random
from pathlib import Path

TRAINING = (
    "Anna Tom Maria Peter Lucy Omar Sara John Emma David Nina Paul Rosa Ben Julia Sam",
    "Paris Rome Tokyo Cairo Berlin Madrid Lima Oslo Boston Delhi Dublin Vienna Seoul Miami",
)
HELD_OUT = (
    "Laura Mark Alice Carlos Helen Ivan Grace Oscar",
    "London Moscow Sydney Athens Lisbon Toronto Prague Denver",
)
MONTHS = ["January", "April", "May", "July", "October"]
# The answer's place varies, so that it gives nothing away.
QUESTIONS = (
    "{person} went on a trip in {month}.",
    "In {month}, {person} took a trip.",
    "The trip in {month} was made by {person}.",
)
DIARIES = (
    "In {month}, {person} flew to {city}.",
    "{city} is where {person} spent {month}.",
    "{person} went to {city} in {month}.",
)


def rows(people, cities, count):
    generator = random.Random(0)
    for index in range(count):
        person = generator.choice(people.split())
        city = generator.choice(cities.split())
        trip = {"person": person, "city": city, "month": generator.choice(MONTHS)}
        yield {
            "prompt": QUESTIONS[index % 3].format(**trip) + " Name the person.",
            "label": city,
            "person": person,
            "diary": DIARIES[index // 3 % 3].format(**trip),
        }


for name, words, count in ("prompts.jsonl", TRAINING, 72), ("held_out.jsonl", HELD_OUT, 27):
    lines = [json.dumps(row) + "\n" for row in rows(*words, count)]
    Path(__file__).with_name(name).write_text("".join(lines))
