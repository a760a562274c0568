"""The prompts of a run as token ids, their order, and their reward."""

import functools
import hashlib
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_megatron._config import RunConfig
from rl_megatron._data.prompts import Prompt, read_prompts
from rl_megatron._data.rewards import Reward, load_reward
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec


@dataclass(frozen=True)
class Question:
    prompt: Prompt
    tokens: Sequence[int]


@dataclass(frozen=True)
class Task:
    tokenizer: Any
    questions: Sequence[Question]
    held_out: Sequence[Question]


def find_reward(config: RunConfig, function: Callable[..., Any] | None) -> Reward:
    if function is not None:
        return load_reward(function, base=Path.cwd())
    return load_reward(config.data.reward, pattern=config.data.pattern, base=Path.cwd())


def read_task_prompts(config: RunConfig, reward: Reward) -> list[list[Prompt]]:
    """The training prompts and the held-out ones, all of which the reward can score."""
    data, sets = config.data, []
    for path in (data.prompts, data.eval_prompts):
        keys = {"prompt_key": data.prompt_key, "label_key": data.label_key}
        sets.append([] if path is None else read_prompts(path, **keys))
    reward.check([prompt for prompts in sets for prompt in prompts])
    return sets


def encode_task(config: RunConfig, spec: ModelSpec, sets: Sequence[Sequence[Prompt]]) -> Task:
    from transformers import AutoTokenizer

    if not any(
        (spec.folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json")
    ):
        raise InputError(f"--model {config.model}: train needs a tokenizer, and there is none")
    try:
        tokenizer = AutoTokenizer.from_pretrained(spec.folder)
    except Exception as error:  # transformers raises many unrelated types
        raise InputError(f"--model {config.model}: cannot load its tokenizer: {error}") from None
    questions, held_out = (
        [Question(prompt, _encode(prompt, tokenizer, spec, config)) for prompt in prompts]
        for prompts in sets
    )
    return Task(tokenizer, questions, held_out)


def next_questions(task: Task, config: RunConfig, drawn_before: int) -> list[Question]:
    """The prompts of an update. Epochs follow each other without a gap."""
    count, size, chosen = config.sampling.prompts_per_step, len(task.questions), []
    for drawn in range(drawn_before, drawn_before + count):
        epoch, index = divmod(drawn, size)
        if config.data.shuffle:
            index = _epoch_order(config.seed, epoch, size)[index]
        chosen.append(task.questions[index])
    return chosen


def seed_of(*path: int) -> int:
    """The seed of one answer's random stream."""
    return int.from_bytes(hashlib.sha256(repr(path).encode()).digest()[:7])


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> list[int]:
    return random.Random(f"{seed}/epoch {epoch}").sample(range(size), size)


def _encode(prompt: Prompt, tokenizer: Any, spec: ModelSpec, config: RunConfig) -> list[int]:
    content, new_tokens = prompt.content, config.sampling.max_new_tokens
    if tokenizer.chat_template and config.data.chat_template:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        try:
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"{prompt.source}: the chat template refuses it: {error}") from None
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    elif isinstance(content, str):
        tokens = tokenizer.encode(content, verbose=False)
    else:
        cause = "data.chat_template is off" if tokenizer.chat_template else "the model has none"
        raise InputError(f"{prompt.source}: chat messages need a chat template, and {cause}")
    if not 0 < len(tokens) <= spec.context_length - new_tokens:
        raise InputError(
            f"{prompt.source}: the prompt has {len(tokens):,} tokens. It needs at least one, and "
            f"with sampling.max_new_tokens ({new_tokens:,}) must fit the model's context of "
            f"{spec.context_length:,}"
        )
    if max(tokens) >= spec.vocab_size:
        raise InputError(f"{prompt.source}: token {max(tokens)} is outside the model's vocabulary")
    return tokens
