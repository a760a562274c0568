"""Write this example's data. It is all made by this script, and no person judged any of it.

The task is to read a sentence about a trip and name its person, city or month. A good answer is
that one word. The pairs prefer it to another word of the sentence, to several, and to none.
"""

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


def trips(words, count, seed):
    """Each row's prompt, its answer, and a worse one."""
    generator = random.Random(seed)
    for index in range(count):
        trip = {kind: generator.choice(choices.split()) for kind, choices in words.items()}
        # Each question meets each sentence equally often, so a word's place gives nothing away.
        asked = list(trip)[index % 3]
        sentence = SENTENCES[index // 3 % 3].format(**trip)
        prompt = [
            {"role": "system", "content": "Answer with one word."},
            {"role": "user", "content": f"{sentence} Name the {asked}."},
        ]
        other = generator.choice([word for kind, word in trip.items() if kind != asked])
        # A reward model judges only what it has been taught, so the cheap answers are here too.
        cheap = generator.choice([", ".join(trip.values()), sentence, "."])
        yield prompt, trip[asked], cheap if index // 9 % 4 == 3 else other


def write(name, rows):
    lines = [json.dumps(row) + "\n" for row in rows]
    Path(__file__).with_name(name).write_text("".join(lines))


for prefix, words, count in ("", TRAINING, 144), ("held_out_", HELD_OUT, 36):
    rows = trips(words, count, "prompts")
    write(f"{prefix}prompts.jsonl", ({"prompt": x, "label": answer} for x, answer, _ in rows))
    rows = trips(words, count, "pairs")
    write(f"{prefix}pairs.jsonl", ({"prompt": x, "chosen": a, "rejected": b} for x, a, b in rows))
