"""A step through the endpoint, beside the same two-turn task as an environment."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import rl_megatron

TASK = """
import openai

SECOND = "Say it again in other words."

class Env:
    turns = 0

    async def step(self, response):
        self.turns += 1
        return SECOND, len(response) / 100 * (self.turns == 2), self.turns == 2

async def converse(client, prompt):
    messages = [{"role": "user", "content": prompt}]
    for _ in range(2):
        result = await client.chat.completions.create(model="policy", messages=messages)
        messages += [result.choices[0].message, {"role": "user", "content": SECOND}]
    return len(messages[-2].content) / 100

async def new_client(prompt, base_url, api_key):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        return await converse(client, prompt)

POOL = openai.DefaultAsyncHttpxClient()

async def shared_pool(prompt, base_url, api_key):
    client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=POOL)
    return await converse(client, prompt)
"""
RUN = """
model = "{model}"
out = "{out}"
steps = {steps}
optimizer.lr = 1e-9
data = {{ prompts = "prompts.jsonl", {task} }}
sampling = {{ prompts_per_step = 2, group_size = 8, max_new_tokens = 16 }}
"""
WAYS = {
    "an environment": 'env = "task.py:Env"',
    "an agent with a new client for each episode": 'agent = "task.py:new_client"',
    "an agent whose clients share a pool": 'agent = "task.py:shared_pool"',
}
TOPICS = ("rain", "a train", "the sea", "a library")


def step_seconds(folder, model, steps, task):
    """The median of a step's sampling and of all of it, less the first step, which warms up."""
    with tempfile.TemporaryDirectory(dir=folder) as out:
        (folder / "run.toml").write_text(RUN.format(model=model, out=out, steps=steps, task=task))
        rl_megatron.train(rl_megatron.load_config(folder / "run.toml"))
        lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines[1:]))
    return [
        statistics.median(row[name] for row in rows) for name in ("sample_seconds", "step_seconds")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "task.py").write_text(TASK)
        rows = [json.dumps({"prompt": f"Write a story about {topic}."}) for topic in TOPICS]
        (folder / "prompts.jsonl").write_text("\n".join(rows))
        times = {
            way: step_seconds(folder, arguments.model, arguments.steps, task)
            for way, task in WAYS.items()
        }
    for way, (sampling, step) in times.items():
        ratio = step / times["an environment"][1]
        print(f"{way}: sampling {sampling:.2f} s, step {step:.2f} s, {ratio:.2f}x")


if __name__ == "__main__":
    main()
