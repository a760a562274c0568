"""The benchmark's model and length distributions."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rl_dpsched import CostModel, Layout

QWEN3_8B = CostModel(
    hidden_size=4096,
    num_heads=32,
    num_query_groups=8,
    head_dim=128,
    ffn_hidden_size=12288,
    num_layers=36,
    vocab_size=151936,
)

Draw = Callable[[random.Random], float]


class Workload(NamedTuple):
    samples: int
    dp: int
    cp: int
    tokens_per_gpu: int
    draw: Draw
    longest: int

    @property
    def layout(self) -> Layout:
        return Layout(dp=self.dp, cp=self.cp, max_tokens_per_gpu=self.tokens_per_gpu)

    def lengths(self, seed: int) -> list[int]:
        rng = random.Random(seed)
        return [min(self.longest, max(16, int(self.draw(rng)))) for _ in range(self.samples)]


def lognormal(mu: float, sigma: float) -> Draw:
    return lambda rng: rng.lognormvariate(mu, sigma)


def two_modes(rng: random.Random) -> float:
    """Short answers, and three in ten long chains of thought."""
    return rng.lognormvariate(9.2, 0.25) if rng.random() < 0.3 else rng.lognormvariate(6.2, 0.4)


def pareto(rng: random.Random) -> float:
    return 600 * rng.paretovariate(1.2)


STANDARD = {
    "math": Workload(256, 8, 1, 16384, lognormal(7.8, 0.8), 16384),
    "wide": Workload(256, 32, 1, 16384, lognormal(7.8, 0.8), 16384),
    "long": Workload(512, 16, 4, 8192, lognormal(8.5, 1.0), 32768),
    "short": Workload(1024, 64, 1, 9216, lognormal(6.5, 0.7), 4096),
    "huge": Workload(65536, 256, 1, 16384, lognormal(7.8, 0.8), 16384),
}

# Sixteen samples a rank is the hard end. A third of the truncated samples reach the limit.
AWKWARD = {
    f"{name}/{dp}": Workload(16 * dp, dp, cp, 16384, draw, longest)
    for name, cp, draw, longest in [
        ("truncated", 1, lognormal(8.65, 0.8), 8192),
        ("two-mode", 1, two_modes, 16384),
        ("heavy-tailed", 2, pareto, 32768),
    ]
    for dp in (8, 64)
}


def flops(n):
    """Qwen3-8B's forward FLOPs, written out."""
    q, kv = 32 * 128, 8 * 128
    return 36 * (n * 4096 * (4 * q + 4 * kv + 6 * 12288) + 2 * n * n * q) + 2 * n * 4096 * 151936


def episodes(tasks, *, seed=0, system=0, task=224, answers=4, turns=3, sampled=32, observed=30):
    """An agent's samples, one a turn: each holds the prompt and all the turns so far.

    A count is a number or a range to draw from.
    """
    rng = np.random.default_rng(seed)

    def text(count):
        count = count if isinstance(count, int) else rng.integers(count.start, count.stop)
        return rng.integers(0, 49152, count).tolist()

    opening, samples = text(system), []
    for _ in range(tasks):
        prompt = opening + text(task)
        for _ in range(answers):
            history = prompt
            for _ in range(turns):
                samples.append(history + text(sampled))
                history = samples[-1] + text(observed)
    return samples
