"""Rollouts and measuring, shared by the benchmarks."""

import random
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from rl_megatron import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_samples(response_lengths: list[int], prompt_length: int, group_size: int) -> list[Sample]:
    generator, samples = random.Random(0), []

    def draw(count: int) -> list[int]:
        return [generator.randrange(20, 40_000) for _ in range(count)]

    for index, length in enumerate(response_lengths):
        if index % group_size == 0:
            prompt = draw(prompt_length)
        reward = generator.random()
        samples.append(Sample(prompt + draw(length), length, reward, index // group_size))
    return samples


def in_new_process(work: Callable[..., dict], *arguments: object) -> dict:
    """`work`'s results and `peak`, its most memory in GiB: on the GPU if there is one."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def _with_peak(work: Callable[..., dict], *arguments: object) -> dict:
    return work(*arguments) | {"peak": peak_memory()}


def peak_memory() -> float:
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() or resident) / 2**30


def time_updates(samples: list[Sample], updates: int, settings: dict) -> dict:
    """The best time of `updates` updates, and the first one's gradient norm."""
    from rl_megatron._dist.quiet import quiet_libraries

    quiet_libraries()
    from rl_megatron import Trainer, TrainerConfig

    trainer = Trainer(TrainerConfig(model=MODEL, **settings))
    metrics = [trainer.update(samples) for _ in range(updates)]
    tokens = sum(len(sample.tokens) for sample in samples)
    seconds = tokens / max(step["tokens_per_second"] for step in metrics)
    return {"seconds": seconds, "grad_norm": metrics[0]["grad_norm"]}
