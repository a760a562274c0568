"""What a run reads once, and how each rank sets up rl-envs from it.

A function that takes a `source` takes the settings that `source_configs` gives for one.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

from rl_envs import Chat, ImageFormat, Prompt, Runner, Task
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._episodes.conversations import Conversations
from rl_megatron._episodes.preferences import Labelled, Pairs, preference_reader
from rl_megatron._errors import InputError
from rl_megatron._families.hf_config import end_tokens
from rl_megatron._families.spec import ModelSpec
from rl_megatron._families.tokenizer import load_tokenizer

BySource = Mapping[str, Sequence[Prompt]]  # only the sources that have such prompts


@dataclass(frozen=True)
class Inputs:
    """What is read once, before any rank starts."""

    tokenizer: Any
    context_length: int
    vocab_size: int
    prompts: BySource = field(default_factory=dict)
    held_out: BySource = field(default_factory=dict)
    notes: Sequence[str] = ()  # to tell the user
    longest_episode: int = 0  # in tokens, as far as that can be known
    tasks: Mapping[str, Task] | None = None  # only in the process that loaded them
    images: ImageFormat | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A task may hold a model or a connection, so another process loads its own."""
        return vars(self) | {"tasks": None}

    def chat(self, source: RunConfig) -> Chat:
        images = self.images
        # A model with a tower may still train on text, so only an image itself is refused.
        if images is not None and needs_of(source.algorithm).samples:
            if source.sampling.uses_servers:
                images = replace(images, expand=_refused_with_servers)
            elif source.data.reward_model is not None:
                images = replace(images, expand=_refused_with_reward_model)
        return make_chat(source, self.tokenizer, self.context_length, self.vocab_size, images)


def _refused_with_servers(width: int, height: int) -> str:
    raise InputError(
        "images cannot go to servers, which are sent token ids: a server makes room for an image "
        "itself, so its ids need not be those that are trained on. Use the built-in engine"
    )


def _refused_with_reward_model(width: int, height: int) -> str:
    raise InputError(
        "it has an image, and a reward model reads only text. In place of data.reward_model, call "
        "your own from a reward function, whose `prompt` has the images"
    )


def required_tokenizer(config: TrainerConfig, spec: ModelSpec) -> Any:
    if (tokenizer := load_tokenizer(spec)) is None:
        raise InputError(f"--model {config.model}: prompts need a tokenizer, and there is none")
    return tokenizer


def image_format(spec: ModelSpec, tokenizer: Any) -> ImageFormat | None:
    return None if spec.tower is None else spec.processor.image_format(tokenizer)


def make_chat(
    config: TrainerConfig,
    tokenizer: Any,
    context_length: int,
    vocab_size: int,
    images: ImageFormat | None = None,
) -> Chat:
    if not isinstance(config, RunConfig):
        return Chat(tokenizer, max_length=context_length, vocab_size=vocab_size, images=images)
    data = config.data
    return Chat(
        tokenizer,
        max_length=context_length,
        vocab_size=vocab_size,
        chat_template=data.chat_template,
        chat_template_kwargs=data.chat_template_kwargs,
        date=data.date,
        skip_special_tokens=data.skip_special_tokens,
        images=images,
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
        host=data.agent_host,
        max_calls=config.sampling.max_calls,
    )


def make_reader(
    source: RunConfig, inputs: Inputs, spec: ModelSpec
) -> Conversations | Pairs | Labelled:
    """What turns a source's rows into samples, for an algorithm that draws no answers."""
    if needs_of(source.algorithm).data != "demonstrations":
        return preference_reader(source, inputs.chat(source), spec)
    ends = end_tokens(spec, inputs.tokenizer.eos_token_id)
    return Conversations(inputs.chat(source), ends, tools=source.data.tools)
