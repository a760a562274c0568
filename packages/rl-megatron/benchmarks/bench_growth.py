"""Each command and feature at a usual size and at ten times that, to find what outgrows its job.

The models are tiny, so the times are those of everything around the arithmetic. They are the
processor's seconds in this process, after its imports.
"""

import argparse
import contextlib
import functools
import io
import json
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "tools"))

import tiny_inputs

from rl_megatron import Sample, Trainer, TrainerConfig
from rl_megatron.cli import main as command_line

TEMPLATE = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"
CODE = """
def reward(response):
    return sum(response.encode()) % 2

class Echo:
    def step(self, response):
        return "7 8 9", reward(response), False
"""
HYBRID = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
HYBRID |= {"shared_expert_intermediate_size": 16, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}


@functools.cache
def model(family="llama", words=1000, **shape):
    folder = tempfile.mkdtemp(dir=".")
    vocabulary = ("?", "<s>", "</s>", *map(str, range(3, words)))
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 1 << 16} | shape
    tiny_inputs.write_model(folder, family, vocabulary, TEMPLATE, **shape)
    return folder


def text(rng, words):
    return " ".join(str(rng.randrange(3, 1000)) for _ in range(words))


def write_rows(rows):
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl", dir=".", delete=False) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return file.name


@functools.cache
def prompts(kind="grpo", count=400, words=24):
    rng = random.Random(0)

    def row(at):
        prompt, answer = text(rng, words), text(rng, 24)
        if kind in ("dpo", "reward_model"):
            return {"prompt": prompt, "chosen": answer, "rejected": text(rng, 20)}
        if kind == "kto":
            return {"prompt": prompt, "completion": answer, "label": at % 2 == 0}
        return {"prompt": prompt, "label": answer}

    return write_rows(map(row, range(count)))


def samples(count):
    rng = random.Random(0)
    tokens = (rng.choices(range(3, 1000), k=rng.randrange(30, 90)) for _ in range(count))
    return [Sample(ids, 24, rng.random(), at // 8) for at, ids in enumerate(tokens)]


def command(*words):
    def call():
        if command_line(list(map(str, words))):
            raise RuntimeError(f"rl-megatron {words[0]} failed")

    return call


def flags(settings):
    """A key's dots are written as two underscores."""
    usual = {"model": model(), "steps": 2, "data__prompts": prompts(settings.get("kind", "grpo"))}
    usual |= {"data__reward": "task.py:reward", "algorithm__name": settings.pop("kind", "grpo")}
    usual |= {"sampling__prompts_per_step": 8, "sampling__max_new_tokens": 16}
    pairs = ((key.replace("__", "."), value) for key, value in (usual | settings).items())
    return [f"--set={key}={json.dumps(value)}" for key, value in pairs if value is not None]


def train(out=None, *more, **settings):
    out = out or Path(tempfile.mkdtemp(dir="."), "run")
    return command("train", "empty.toml", "--out", out, *more, *flags(settings))


@functools.cache
def finished(steps, seed=0):
    out = Path(tempfile.mkdtemp(dir="."), "run")
    train(out, steps=steps, exact=True, seed=seed, sampling__max_new_tokens=4)()
    return out


def resumed(steps):
    more = {"steps": steps + 1, "exact": True, "sampling__max_new_tokens": 4}
    return train(None, "--resume", finished(steps), **more)


def with_prompts(**settings):
    return lambda count: train(sampling__prompts_per_step=count, **settings)


def with_sources(count):
    sources = {f"data__sources__s{at}__prompts": prompts() for at in range(count)}
    return train(data__prompts=None, sampling__prompts_per_step=40, **sources)


def with_turns(count, **settings):
    few = {"sampling__prompts_per_step": 2, "sampling__max_new_tokens": 4}
    return train(data__env="task.py:Echo", sampling__max_turns=count, **few | settings)


def with_answers_of(tokens, **settings):
    endless = {"model": model(words=20_000), "sampling__prompts_per_step": 1, "steps": 1}
    return train(sampling__max_new_tokens=tokens, **endless | settings)


def step(count):
    rows = ({k: v for k, v in vars(one).items() if v is not None} for one in samples(count))
    out = Path(tempfile.mkdtemp(dir="."), "run")
    return command("step", "--model", model(), "--rollouts", write_rows(rows), "--out", out)


def evaluate(count):
    return command("eval", "empty.toml", *flags({"data__eval_prompts": prompts(count=count)}))


def estimate(devices):
    return command("estimate", "--model", model(), "--devices", devices, "--memory", 80)


def in_python(method, count):
    call = getattr(Trainer(TrainerConfig(model=model())), method)
    return functools.partial(call, samples(count))


# Each has its usual size, and a function from a size to the work to time.
CASES = {
    "train: steps": (10, lambda n: train(steps=n, sampling__prompts_per_step=2)),
    "train: steps, each saved": (5, lambda n: train(steps=n, save_every=1, keep_last=n)),
    "train: prompts a step": (16, with_prompts()),
    "train: answers a prompt": (16, lambda n: train(sampling__group_size=n)),
    "train: prompts in the file": (20_000, lambda n: train(data__prompts=prompts(count=n))),
    "train: tokens a prompt": (200, lambda n: train(data__prompts=prompts(count=16, words=n))),
    "train: tokens an answer": (200, with_answers_of),
    "train: the same, partial": (200, lambda n: with_answers_of(n, sampling__round_tokens=20)),
    "train: turns": (8, with_turns),
    "train: turns, partial": (8, lambda n: with_turns(n, sampling__round_tokens=8)),
    "train: sources": (4, with_sources),
    "train: layers": (8, lambda n: train(model=model(num_hidden_layers=n))),
    "train: vocabulary": (25_000, lambda n: train(model=model(words=n))),
    "train: experts": (16, lambda n: train(model=model("mixtral", num_local_experts=n))),
    "train: prompts, hybrid": (
        16,
        lambda n: with_prompts(model=model("qwen3_next", num_hidden_layers=4, **HYBRID))(n),
    ),
    "train: prompts, no family": (8, lambda n: with_prompts(model=model("gpt_neox"))(n)),
    "train: prompts, exact": (16, with_prompts(exact=True)),
    "train: prompts, ppo": (16, with_prompts(kind="ppo", algorithm__kl_coef=0.1)),
    "train: prompts, LoRA": (16, with_prompts(lora__rank=4)),
    "train: prompts, top-k": (16, with_prompts(sampling__top_k=20, save_rollouts=True)),
    "train: prompts, dynamic, lag": (16, with_prompts(sampling__dynamic=True, sampling__lag=1)),
    "train: prompts, partial": (16, with_prompts(sampling__round_tokens=6)),
    "train: mini-batches": (6, lambda n: train(algorithm__mini_batches=n, sampling__group_size=16)),
    "train: rows, sft": (40, with_prompts(kind="sft")),
    "train: rows, dpo": (40, with_prompts(kind="dpo")),
    "train: rows, kto": (40, with_prompts(kind="kto")),
    "train: rows, reward_model": (40, with_prompts(kind="reward_model")),
    "train --resume: steps before": (10, resumed),
    "replay: steps before": (10, lambda n: command("replay", finished(n), "--step", n)),
    "diff: steps": (10, lambda n: command("diff", finished(n), finished(n))),
    "plot: steps": (10, lambda n: command("plot", finished(n))),
    "report: steps": (10, lambda n: command("report", finished(n))),
    "step: rollouts": (800, step),
    "eval: prompts": (500, evaluate),
    "estimate: devices": (96, estimate),
    "Trainer.update: samples": (800, functools.partial(in_python, "update")),
    "Trainer.log_probs: samples": (800, functools.partial(in_python, "log_probs")),
}


def seconds(prepare, size):
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            work = prepare(size)
            started = time.process_time()
            work()
            return time.process_time() - started
    except RuntimeError as error:
        sys.exit(f"{error}:\n{printed.getvalue()[-2000:]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names have these")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("task.py").write_text(CODE)
        Path("empty.toml").touch()
        print(f"{'':32}{'size':>8}{'seconds':>9}{'at 10×':>9}{'growth':>8}")
        for name, (size, prepare) in CASES.items():
            if any(part in name for part in only):
                seconds(prepare, max(2, size // 4))  # imports and kernels
                usual, large = seconds(prepare, size), seconds(prepare, 10 * size)
                row = f"{name:32}{size:8,}{usual:9.2f}{large:9.2f}{large / usual:7.1f}×"
                print(row, flush=True)


if __name__ == "__main__":
    main()
