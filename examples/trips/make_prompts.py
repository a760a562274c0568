"""Write the demo's prompts: read a sentence, and answer with the one word that is asked for."""

import json
import random
from pathlib import Path

# No held-out person, city or month is ever trained on.
TRAINING = {
    "person": "Anna Tom Maria Peter Lucy Omar Sara John Emma David Nina Paul Rosa Ben Julia Sam",
    "city": "Paris Rome Tokyo Cairo Berlin Madrid Lima Oslo Boston Delhi Dublin Vienna Seoul Miami",
    "month": "January February April May July August October November",
}
HELD_OUT = {
    "person": "Laura Mark Alice Carlos Helen Ivan Grace Oscar",
    "city": "London Moscow Sydney Athens Lisbon Toronto Prague Denver",
    "month": "March June September December",
}
SENTENCES = (
    "{person} went to {city} in {month}.",
    "In {month}, {person} flew to {city}.",
    "{city} is where {person} spent {month}.",
)


def rows(words, count):
    generator = random.Random(0)
    for index in range(count):
        trip = {kind: generator.choice(choices.split()) for kind, choices in words.items()}
        # Each question meets each sentence equally often, so a word's place gives nothing away.
        asked = list(trip)[index % 3]
        sentence = SENTENCES[index // 3 % 3].format(**trip)
        messages = [
            {"role": "system", "content": "Answer with one word."},
            {"role": "user", "content": f"{sentence} Name the {asked}."},
        ]
        yield {"prompt": messages, "label": trip[asked]}


for name, words, count in ("prompts.jsonl", TRAINING, 180), ("held_out.jsonl", HELD_OUT, 72):
    lines = [json.dumps(row) + "\n" for row in rows(words, count)]
    Path(__file__).with_name(name).write_text("".join(lines))
