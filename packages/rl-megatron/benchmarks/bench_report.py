"""`report` on a made-up run of 1,000 steps and a million episodes: its time, size and opening.

Half of the episodes are reasoned answers, and half have a tool call. Their words are drawn by
Zipf's law, so they compress less well than a model's. The run takes 2 GB of a temporary folder.
The page is opened if Playwright is installed and `chromium` is on the PATH.
"""

import argparse
import importlib.util
import json
import random
import resource
import shutil
import statistics
import string
import tempfile
import time
from pathlib import Path

from rl_megatron._commands.report import write_report

GROUP = 8
SOURCES = ("maths", "games")
HELD_OUT_PROMPTS, EVAL_EVERY = 200, 10
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# When the episodes are listed and every chart in view is drawn, in ms since the page was asked for.
IS_OPEN = """() => document.body.classList.contains("ready")
    && [...document.querySelectorAll("#usual-charts .chart")]
        .every((c) => c.getBoundingClientRect().top > innerHeight || c.querySelector("svg"))
    && performance.now()"""


class MadeUpRun:
    def __init__(self):
        self.random = rng = random.Random(0)
        words = ["".join(rng.choices(string.ascii_lowercase, k=2 + n % 7)) for n in range(20_000)]
        weights = [1 / rank for rank in range(1, len(words) + 1)]
        self.corpus = " ".join(rng.choices(words, weights, k=2_000_000))

    def text(self, length):
        start = self.random.randrange(len(self.corpus) - length)
        return self.corpus[start : start + length]

    def episode(self, step, group, prompt, skill):
        source = SOURCES[group % 2]
        reward = float(self.random.random() < skill)
        row = {"step": step, "group_index": group, "file": f"{source}.jsonl", "line": group + 1}
        row |= {"source": source, "prompt": prompt, "label": 42, "reward": reward, "tokens": 400}
        row |= {"truncated": False, "advantage": reward - skill}
        if source == "maths":
            return row | {"response": f"<think>\n{self.text(1400)}\n</think>\n{self.text(100)}"}
        call = json.dumps({"name": "search", "arguments": {"query": self.text(60)}})
        messages = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": f"{self.text(300)}\n<tool_call>{call}</tool_call>"},
            {"role": "tool", "name": "search", "content": self.text(500)},
            {"role": "assistant", "content": (response := self.text(150))},
        ]
        return row | {"response": response, "turns": 2, "ended": "done", "messages": messages}

    def metrics(self, step, skill):
        def near(value):
            return value * self.random.gauss(1, 0.05)

        row = {"step": step, "lr": 1e-6, "reward": near(skill), "entropy": near(1.1 - skill)}
        row |= {"truncated": near(0.1), "response_length": near(400), "grad_norm": near(1)}
        row |= {f"source/{name}/reward": near(skill**n) for n, name in enumerate(SOURCES, 1)}
        row |= {f"other_{n}": near(1) for n in range(40)}
        return row | ({} if step % EVAL_EVERY else {"eval_reward": near(skill)})

    def write(self, folder, steps, episodes):
        held_out = [self.text(200) for _ in range(HELD_OUT_PROMPTS)]
        (folder / "resolved.toml").write_text(f'model = "made-up"\nsteps = {steps}\n')

        def append(name, rows):
            with (folder / name).open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

        for step in range(steps + 1):
            skill = 0.2 + 0.6 * step / steps
            if step % EVAL_EVERY == 0:
                rows = [self.episode(step, *pair, skill) for pair in enumerate(held_out)]
                append("eval_samples.jsonl", rows)
            if step:
                prompts = enumerate(self.text(200) for _ in range(episodes // steps // GROUP))
                rows = [self.episode(step, *pair, skill) for pair in prompts for _ in range(GROUP)]
                append("samples.jsonl", rows)
                append("metrics.jsonl", [self.metrics(step, skill)])


def open_page(path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        )
        times = []
        for _ in range(5):
            page = browser.new_page(viewport={"width": 1440, "height": 900})  # with a new cache
            page.goto(path.as_uri())
            times.append(page.wait_for_function(IS_OPEN).json_value() / 1000)
            note = page.inner_text("#episodes-note")
            page.close()
        browser.close()
    print(f"opens in {statistics.median(times):.2f} s (median of 5; at most {max(times):.2f} s)")
    print(f"it says: {note}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--episodes", type=int, default=1_000_000)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which the run is made once, and stays"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).resolve()
        if not (folder / "metrics.jsonl").exists():
            folder.mkdir(parents=True, exist_ok=True)
            MadeUpRun().write(folder, arguments.steps, arguments.episodes)
        out = folder / "report.html"
        started = time.perf_counter()
        write_report([folder], out)
        seconds = time.perf_counter() - started
        print(
            f"{(folder / 'samples.jsonl').stat().st_size / 1e9:.2f} GB of episodes: "
            f"{seconds:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB "
            f"of memory, a page of {out.stat().st_size / 1e6:.1f} MB"
        )
        if shutil.which("chromium") and importlib.util.find_spec("playwright"):
            open_page(out)
        else:
            print("the page was not opened: that needs Playwright and chromium")


if __name__ == "__main__":
    main()
