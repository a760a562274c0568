"""A run's prompts and their order, and rl-envs set up from the settings."""

import datetime
import functools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from rl_envs import Chat, Prompt, Runner, Task, read_prompts
from rl_megatron._config import RunConfig
from rl_megatron._config.run import uses_reward
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Inputs:
    """What is read once, before any rank starts."""

    tokenizer: Any
    context_length: int
    vocab_size: int
    prompts: Sequence[Prompt]
    held_out: Sequence[Prompt]


def load_task(config: RunConfig, function: Callable[..., Any] | None) -> Task:
    """The rewards, tools and environment. A `function` replaces the configured rewards."""
    data = config.data
    if function is not None:
        return Task(function, env=data.env, tools=data.tools)
    return Task(
        data.reward if uses_reward(config) else None,
        reward_weights=data.reward_weights,
        pattern=data.pattern,
        env=data.env,
        tools=data.tools,
    )


def read_prompt_files(config: RunConfig, task: Task) -> list[Sequence[Prompt]]:
    """The training prompts and the held-out ones, which the task has checked."""
    data = config.data
    keys = {"prompt_key": data.prompt_key, "label_key": data.label_key, "encoding": data.encoding}
    files = [
        read_prompts(path, **keys) if path else [] for path in (data.prompts, data.eval_prompts)
    ]
    task.check(*files)
    return files


def gather_inputs(
    config: RunConfig, spec: ModelSpec, task: Task, files: Sequence[Sequence[Prompt]]
) -> Inputs:
    """Load the tokenizer, and check that the model can be asked these prompts."""
    if (tokenizer := load_tokenizer(spec)) is None:
        raise InputError(f"--model {config.model}: train needs a tokenizer, and there is none")
    inputs = Inputs(tokenizer, spec.context_length, spec.vocab_size, *files)
    make_runner(config, task, inputs).check(*files)
    return inputs


def make_runner(
    config: RunConfig, task: Task, inputs: Inputs, main_thread: Executor | None = None
) -> Runner:
    data = config.data
    chat = Chat(
        inputs.tokenizer,
        max_length=inputs.context_length,
        vocab_size=inputs.vocab_size,
        chat_template=data.chat_template,
        chat_template_kwargs=data.chat_template_kwargs,
        date=data.date or datetime.date.today(),
        skip_special_tokens=data.skip_special_tokens,
    )
    return Runner(
        task,
        chat,
        seed=config.seed,
        max_new_tokens=config.sampling.max_new_tokens,
        max_turns=config.sampling.max_turns,
        timeout=data.reward_timeout,
        on_error=data.on_reward_error,
        concurrency=data.concurrency,
        main_thread=main_thread,
    )


def prompt_at(prompts: Sequence[Prompt], config: RunConfig, count: int) -> Prompt:
    """The prompt that a run draws after `count` others. Epochs follow each other without a gap."""
    epoch, index = divmod(count, len(prompts))
    if config.data.shuffle:
        index = _epoch_order(config.seed, epoch, len(prompts))[index]
    return prompts[index]


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> list[int]:
    return random.Random(f"{seed}/epoch {epoch}").sample(range(size), size)
