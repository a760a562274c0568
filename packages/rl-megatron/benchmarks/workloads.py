"""Rollouts and measuring, shared by the benchmarks."""

import random
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any

from rl_megatron import Sample

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_samples(response_lengths: list[int], prompt_length: int, group_size: int) -> list[Sample]:
    generator, samples = random.Random(0), []

    def draw(count: int) -> list[int]:
        return [generator.randrange(20, 1000) for _ in range(count)]

    for index, length in enumerate(response_lengths):
        if index % group_size == 0:
            prompt = draw(prompt_length)
        reward = generator.random()
        samples.append(Sample(prompt + draw(length), length, reward, index // group_size))
    return samples


@contextmanager
def own_process() -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which runs in one new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


def in_new_process(work: Callable[..., dict], *arguments: object) -> dict:
    """`work`'s results and `peak`, its most memory in GiB: on the GPU if there is one."""
    with own_process() as call:
        return call(_with_peak, work, *arguments)


def _with_peak(work: Callable[..., dict], *arguments: object) -> dict:
    return work(*arguments) | {"peak": peak_memory()}


def peak_memory() -> float:
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (torch.cuda.max_memory_allocated() or resident) / 2**30
