"""A run's prompts and their order, and rl-envs set up from the settings."""

import functools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_envs import Chat, Prompt, Runner, Task, read_prompts
from rl_megatron._config import RunConfig
from rl_megatron._config.run import uses_reward
from rl_megatron._episodes.conversations import Conversations
from rl_megatron._episodes.long_prompts import short_enough
from rl_megatron._errors import InputError
from rl_megatron._families.hf_config import end_tokens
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
    notes: Sequence[str] = ()  # to tell the user


def unscored(response: str) -> float:
    """Stands in for the reward of a recipe that needs none."""
    return 0.0


UNSCORED = unscored.__name__


def load_task(config: RunConfig, function: Callable[..., Any] | None) -> Task:
    """The rewards, tools and environment. A `function` replaces the configured rewards."""
    data = config.data
    if config.algorithm.name == "sft":
        return Task(unscored)
    if function is None and not uses_reward(config) and data.env is None:
        function = unscored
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
    files = [
        read_prompt_file(config, path) for path in (config.data.prompts, config.data.eval_prompts)
    ]
    task.check(*files)
    return files


def read_prompt_file(config: RunConfig, path: Path | None) -> Sequence[Prompt]:
    data = config.data
    if path is None:
        return []
    return read_prompts(
        path,
        prompt_key=data.prompt_key,
        label_key=data.label_key,
        encoding=data.encoding,
        whole=config.algorithm.name == "sft",
    )


def gather_inputs(
    config: RunConfig,
    models: tuple[ModelSpec, ModelSpec | None],
    task: Task,
    files: Sequence[Sequence[Prompt]],
) -> Inputs:
    """Load the tokenizer, and check that the model can be asked these prompts."""
    (spec, other), data, name = models, config.data, config.algorithm.name
    if (tokenizer := load_tokenizer(spec)) is None:
        raise InputError(f"--model {config.model}: prompts need a tokenizer, and there is none")
    context = spec.context_length
    if name == "distill" and other is not None:
        context = min(context, other.context_length)
    inputs = Inputs(tokenizer, context, spec.vocab_size, [], [])
    runner = make_runner(config, task, inputs)
    length: Callable[[Prompt], int] = functools.partial(_opening_length, runner)
    room, why = context, f"must fit the model's context of {context:,}"
    if name == "sft":
        ends = end_tokens(spec, tokenizer.eos_token_id)
        length = Conversations(make_chat(config, inputs), ends, tools=data.tools).length
    else:
        room -= config.sampling.max_new_tokens
        why = f"with max_new_tokens ({config.sampling.max_new_tokens:,}) {why}"
    if data.max_prompt_tokens is not None and data.max_prompt_tokens < room:
        room, why = data.max_prompt_tokens, f"data.max_prompt_tokens is {data.max_prompt_tokens:,}"
    runner.check()  # only to warn of a template that knows no tools
    (prompts, first), (held_out, second) = (
        short_enough(file, length, room, why, skip=data.long_prompts == "skip") for file in files
    )
    notes = [note for note in (first, second) if note]
    if name == "sft" and (unused := _unused_by_sft(config)):
        notes.append(f"sft samples and scores nothing, so it ignores {', '.join(unused)}")
    return replace(inputs, prompts=prompts, held_out=held_out, notes=notes)


def _opening_length(runner: Runner, prompt: Prompt) -> int:
    if not (tokens := runner.length(prompt)):
        runner.check([prompt])  # refuses an empty prompt, unless an environment replaces it
    return tokens


def _unused_by_sft(config: RunConfig) -> list[str]:
    changed = config.model_dump(exclude_defaults=True)
    keys = [f"sampling.{key}" for key in changed.get("sampling", ()) if key != "prompts_per_step"]
    return keys + [f"data.{key}" for key in ("env", "reward") if key in changed["data"]]


def make_chat(config: RunConfig, inputs: Inputs) -> Chat:
    data = config.data
    return Chat(
        inputs.tokenizer,
        max_length=inputs.context_length,
        vocab_size=inputs.vocab_size,
        chat_template=data.chat_template,
        chat_template_kwargs=data.chat_template_kwargs,
        date=data.date,
        skip_special_tokens=data.skip_special_tokens,
    )


def make_runner(
    config: RunConfig, task: Task, inputs: Inputs, main_thread: Executor | None = None
) -> Runner:
    data = config.data
    return Runner(
        task,
        make_chat(config, inputs),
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
