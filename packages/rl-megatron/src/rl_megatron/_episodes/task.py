"""A run's prompts and their order, and rl-envs set up from the settings."""

import functools
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_envs import Chat, Prompt, Runner, Task, read_prompts
from rl_envs.support import to_check
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.run import uses_reward
from rl_megatron._config.sampling import MAX_ANSWERS
from rl_megatron._episodes.conversations import Conversations
from rl_megatron._episodes.long_prompts import short_enough
from rl_megatron._episodes.rows import extra_of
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
    prompts: Sequence[Prompt] = ()
    held_out: Sequence[Prompt] = ()
    notes: Sequence[str] = ()  # to tell the user
    longest_episode: int = 0  # in tokens, as far as that can be known
    task: Task | None = None  # only in the process that loaded it

    def __getstate__(self) -> dict[str, Any]:
        """A task may hold a model or a connection, so another process loads its own."""
        return vars(self) | {"task": None}

    def chat(self, config: RunConfig) -> Chat:
        return make_chat(config, self.tokenizer, self.context_length, self.vocab_size)


def unscored(response: str) -> float:
    """Stands in for the reward of an algorithm that needs none."""
    return 0.0


UNSCORED = unscored.__name__


def load_task(config: RunConfig, function: Callable[..., Any] | None) -> Task:
    """The rewards, tools and environment. A `function` replaces the configured rewards."""
    data = config.data
    if not needs_of(config.algorithm).samples:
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
        whole=not needs_of(config.algorithm).samples,
    )


def gather_inputs(
    config: RunConfig,
    models: Sequence[ModelSpec | None],
    task: Task,
    files: Sequence[Sequence[Prompt]],
) -> Inputs:
    """Load the tokenizer, and check these prompts against the policy and the frozen models."""
    spec, *frozen = filter(None, models)
    data = config.data
    sampling = config.sampling
    needs = needs_of(config.algorithm)
    context = min(model.context_length for model in (spec, *frozen))
    inputs = Inputs(required_tokenizer(config, spec), context, spec.vocab_size, task=task)
    runner = make_runner(config, task, inputs)
    room, why = context, f"must fit the model's context of {context:,}"
    length: Callable[[Prompt], int]
    if needs.samples:
        length = functools.partial(_opening_length, runner)
        room -= sampling.max_new_tokens
        why = f"with max_new_tokens ({sampling.max_new_tokens:,}) {why}"
        if (answers := len(files[1]) * config.eval_answers) > MAX_ANSWERS:
            raise InputError(
                f"eval_answers for each held-out prompt makes {answers:,} answers, and the limit "
                f"is {MAX_ANSWERS:,}"
            )
    else:
        ends = end_tokens(spec, inputs.tokenizer.eos_token_id)
        length = Conversations(inputs.chat(config), ends, tools=data.tools).length
    if data.max_prompt_tokens is not None and data.max_prompt_tokens < room:
        room, why = data.max_prompt_tokens, f"data.max_prompt_tokens is {data.max_prompt_tokens:,}"
    for prompt in to_check(files[0]) if needs.columns else ():
        extra_of(prompt, needs.columns)
    runner.check()  # only to warn of a template that knows no tools
    longest = 0

    def measure(prompt: Prompt) -> int:
        nonlocal longest
        if (tokens := length(prompt)) <= room:
            longest = max(longest, tokens)
        return tokens

    (prompts, first), (held_out, second) = (
        short_enough(file, measure, room, why, skip=data.long_prompts == "skip") for file in files
    )
    notes = [note for note in (first, second) if note]
    if not needs.samples and (unused := _keys_for_sampling(config)):
        name = config.algorithm.name
        notes.append(f"{name} samples and scores nothing, so it ignores {', '.join(unused)}")
    most = context if has_turns(config) else longest + sampling.max_new_tokens
    return replace(inputs, prompts=prompts, held_out=held_out, notes=notes, longest_episode=most)


def required_tokenizer(config: TrainerConfig, spec: ModelSpec) -> Any:
    if (tokenizer := load_tokenizer(spec)) is None:
        raise InputError(f"--model {config.model}: prompts need a tokenizer, and there is none")
    return tokenizer


def has_turns(config: RunConfig) -> bool:
    return config.data.env is not None or config.data.tools is not None


def _opening_length(runner: Runner, prompt: Prompt) -> int:
    if not (tokens := runner.length(prompt)):
        runner.check([prompt])  # refuses an empty prompt, unless an environment replaces it
    return tokens


def _keys_for_sampling(config: RunConfig) -> list[str]:
    changed = config.model_dump(exclude_defaults=True)
    keys = [f"sampling.{key}" for key in changed.get("sampling", ()) if key != "prompts_per_step"]
    return keys + [f"data.{key}" for key in ("env", "reward") if key in changed["data"]]


def make_chat(config: TrainerConfig, tokenizer: Any, context_length: int, vocab_size: int) -> Chat:
    if not isinstance(config, RunConfig):
        return Chat(tokenizer, max_length=context_length, vocab_size=vocab_size)
    data = config.data
    return Chat(
        tokenizer,
        max_length=context_length,
        vocab_size=vocab_size,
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
        inputs.chat(config),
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
