"""What `save_every = 1` costs a run: the same steps with a save after each, and with none."""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import tempfile
from pathlib import Path

from bench_run import make_model

import rl_megatron

CLOCK = """
import time

class Clock:
    def __init__(self, config):
        self.path = config.out / "clock.txt"

    def log(self, metrics, episodes):
        with self.path.open("a") as file:
            print(time.perf_counter(), file=file)
"""


def reward(response):
    return len(response) % 3


def step_seconds(folder, name, settings):
    """From one step's log to the next, which includes any save. The first step has none before."""
    config = rl_megatron.RunConfig(
        out=folder / name, loggers=[f"{folder}/clock.py:Clock"], **settings
    )
    with contextlib.redirect_stdout(io.StringIO()):
        history = rl_megatron.train(config, reward=reward)
    logged = map(float, (config.out / "clock.txt").read_text().split())
    seconds = statistics.mean(b - a for a, b in itertools.pairwise(logged))
    size = sum(path.stat().st_size for path in config.out.rglob("*.safetensors"))
    return seconds, statistics.mean(row["save_seconds"] for row in history[1:]), size / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    parser.add_argument("--lora", action="store_true", help="train an adapter of rank 16")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_model(folder / "model", 32 if arguments.quick else 512, 12, 8192)
        (folder / "clock.py").write_text(CLOCK)
        rows = [json.dumps({"prompt": f"w{at} w{at + 9} " * 16}) + "\n" for at in range(3, 99)]
        (folder / "prompts.jsonl").write_text("".join(rows))
        settings = {
            "model": folder / "model",
            "steps": 4,
            "exact": True,
            "lora": {"rank": 16} if arguments.lora else {},
            "data": {"prompts": folder / "prompts.jsonl"},
            "sampling": {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 32},
        }
        never, _, _ = step_seconds(folder, "never", settings)
        always, waited, size = step_seconds(folder, "always", settings | {"save_every": 1})
    print(
        f"a step takes {never:.2f} s without a save, and {always:.2f} s with one of {size:.2f} GiB"
    )
    print(f"that is {always / never:.2f} times as long; training waits {waited:.2f} s for it")


if __name__ == "__main__":
    main()
