"""What the benchmarks share: their flags, their workloads and the clock."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Step = Callable[[], object]


@dataclass
class Setting:
    """SmolLM2-135M's shapes in float32 on a CPU, and Qwen3-1.7B's in bfloat16 on a GPU."""

    device: str = "cpu"
    quick: bool = False

    def __post_init__(self) -> None:
        self.on_gpu = self.device.startswith("cuda")
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32
        self.heads, self.groups, self.head_dim = (16, 8, 128) if self.on_gpu else (9, 3, 64)

    def operands(self, tokens: int, dtype: torch.dtype | None = None) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        return [
            torch.randn(tokens, count, self.head_dim, dtype=dtype or self.dtype, device=self.device)
            for count in (self.heads, self.groups, self.groups, self.heads)
        ]

    def race(self, title: str, steps: dict[str, Step], rounds: int = 5) -> None:
        """Prints each step's best time, and its ratio to the first's."""
        best = dict.fromkeys(steps, float("inf"))
        for _ in range(1 if self.quick else rounds * (3 if self.on_gpu else 1)):
            for name, step in steps.items():
                start = time.perf_counter()
                step()
                if self.on_gpu:
                    torch.cuda.synchronize(self.device)
                best[name] = min(best[name], time.perf_counter() - start)
        print(title)
        first = next(iter(best.values()))
        for name, seconds in best.items():
            print(f"  {name:40}{seconds * 1e3:10.3f} ms {seconds / first:6.2f}x", flush=True)


def run_sections(description: str | None, *sections: Callable[[Setting], None]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("section", nargs="?", choices=[section.__name__ for section in sections])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    flags = parser.parse_args()
    setting = Setting(flags.device, flags.quick)
    print(f"{setting.device}, {torch.get_num_threads()} threads, {setting.dtype}")
    for section in sections:
        if flags.section in (None, section.__name__):
            section(setting)


def log_normal(count: int, mu: float = 5.5, sigma: float = 0.8) -> list[int]:
    draws = torch.empty(count).log_normal_(mu, sigma, generator=torch.Generator().manual_seed(0))
    return draws.ceil().long().tolist()


def agent_tree(prompt: int, episodes: int) -> tuple[list[int], list[list[int]]]:
    """A prompt and episodes of 3 turns, each of 32 sampled and 30 observed tokens.

    Returns the `subtree_ends`, and the tokens of each turn's sample.
    """
    starts = range(prompt, prompt + episodes * 156, 156)
    ends = [starts.stop] * prompt + [start + 156 for start in starts for _ in range(156)]
    return ends, [[*range(prompt), *range(at, at + n)] for at in starts for n in (32, 94, 156)]


def dense_mask(ends: list[int], device: str) -> Tensor:
    index, stops = torch.arange(len(ends), device=device), torch.tensor(ends, device=device)
    return ((index <= index[:, None]) & (index[:, None] < stops))[None, None]


def training_step(function: Callable[..., Tensor], tensors: list[Tensor]) -> Step:
    qkv = [x.detach().requires_grad_() for x in tensors[:3]]
    return lambda: torch.autograd.grad(function(*qkv), qkv, tensors[3])
