"""A run's prompts, checked, and rl-envs set up from each source's settings.

A function that takes a `source` takes the settings that `source_configs` gives for one.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from rl_envs import Chat, ImageFormat, Prompt, Runner, Task
from rl_envs.support import to_check
from rl_megatron._config import RunConfig, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.run import uses_reward
from rl_megatron._config.sampling import MAX_ANSWERS
from rl_megatron._config.sources import TURN_KEYS, has_own_reward, key_of, source_configs
from rl_megatron._episodes.conversations import Conversations
from rl_megatron._episodes.long_prompts import Subset, short_enough
from rl_megatron._episodes.preferences import Labelled, Pairs, preference_reader, usable
from rl_megatron._episodes.prompt_files import read_places
from rl_megatron._episodes.rows import extra_of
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
        return make_chat(source, self.tokenizer, self.context_length, self.vocab_size, self.images)


def unscored(response: str) -> float:
    """Stands in for the reward of an algorithm that needs none."""
    return 0.0


UNSCORED = unscored.__name__


def load_tasks(config: RunConfig, function: Callable[..., Any] | None) -> dict[str, Task]:
    """Each source's task. A `function` replaces `data.reward`, and not a source's own reward."""
    own = [k for k, v in (config.data.sources or {}).items() if has_own_reward(v)]
    sources = source_configs(config)
    if function is not None and len(own) == len(sources):
        raise InputError("every source names its own reward, so the argument `reward` is unused")
    tasks = {}
    for name, source in sources.items():
        with _naming(name):
            tasks[name] = _load_task(source, None if name in own else function)
    return tasks


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not source:
            raise
        raise InputError(f"data.sources.{source}: {error}") from None


def _load_task(config: RunConfig, function: Callable[..., Any] | None) -> Task:
    data = config.data
    if not needs_of(config.algorithm).samples:
        return Task(unscored)
    turns: dict[str, Any] = {key: getattr(data, key) for key in TURN_KEYS}
    has_agent = data.agent is not None or data.agent_command is not None
    # An agent, like an environment, may give the reward itself.
    is_scored = "reward" in data.model_fields_set if has_agent else uses_reward(config)
    if function is None and not (is_scored or has_agent) and data.env is None:
        function = unscored
    reward: Any = data.reward if is_scored else None
    weights, pattern = data.reward_weights, data.pattern
    if function is not None:
        reward, weights, pattern = function, None, None
    rewards = reward if isinstance(reward, tuple) else (reward,)
    # It holds the reward model's place, or a row for which every function in TRL's form gives
    # None would be left out before the model could score it. `Task` refuses unmatched weights.
    is_matched = weights is None or len(weights) == len(rewards)
    if data.reward_model is not None and reward not in (None, unscored) and is_matched:
        reward, weights = (*rewards, unscored), weights and (*weights, 1.0)
    return Task(reward, reward_weights=weights, pattern=pattern, **turns)


def read_sources(
    config: RunConfig, tasks: Mapping[str, Task], *, trains: bool = True
) -> tuple[BySource, BySource]:
    """The training prompts and the held-out ones, which the tasks have checked."""
    prompts = {}
    held_out = {}
    for name, source in source_configs(config).items():
        has_share = not name or (config.data.sources or {})[name].weight > 0
        with _naming(name):
            if trains and has_share and source.data.prompts is not None:
                prompts[name] = read_places(source, source.data.prompts)
            if source.data.eval_prompts is not None:
                held_out[name] = read_places(source, source.data.eval_prompts)
            tasks[name].check(prompts.get(name, []), held_out.get(name, []))
    if trains and not prompts:
        raise InputError("data.sources: no source has prompts and a weight above 0")
    return prompts, held_out


def gather_inputs(
    config: RunConfig,
    models: Sequence[ModelSpec | None],
    tasks: Mapping[str, Task],
    prompts: BySource,
    held_out: BySource,
) -> Inputs:
    """Load the tokenizer, and check these prompts against the policy and the frozen models."""
    spec, *frozen = filter(None, models)
    needs = needs_of(config.algorithm)
    answers = sum(map(len, held_out.values())) * config.eval_answers
    if needs.samples and answers > MAX_ANSWERS:
        raise InputError(
            f"eval_answers for each held-out prompt makes {answers:,} answers, and the limit "
            f"is {MAX_ANSWERS:,}"
        )
    context = min(model.context_length for model in (spec, *frozen))
    tokenizer = required_tokenizer(config, spec)
    images = image_format(spec, tokenizer)
    if images is not None and needs.samples and config.sampling.uses_servers:
        images = replace(images, expand=_refused_with_servers)
    inputs = Inputs(tokenizer, context, spec.vocab_size, tasks=tasks, images=images)
    for name, source in source_configs(config).items():
        with _naming(name):
            own = prompts.get(name, []), held_out.get(name, [])
            inputs = _with_source(inputs, name, source, spec, tasks[name], *own)
    if not needs.samples and (unused := _keys_for_sampling(config)):
        note = f"{config.algorithm.name} samples and scores nothing, so it ignores "
        inputs = replace(inputs, notes=[*inputs.notes, note + ", ".join(unused)])
    return inputs


def _with_source(
    inputs: Inputs,
    name: str,
    source: RunConfig,
    spec: ModelSpec,
    task: Task,
    prompts: Sequence[Prompt],
    held_out: Sequence[Prompt],
) -> Inputs:
    """The inputs, with those of a source's prompts that are short enough."""
    data = source.data
    sampling = source.sampling
    needs = needs_of(source.algorithm)
    room = inputs.context_length
    why = f"must fit the model's context of {room:,}"
    length: Callable[[Prompt], int]
    if needs.samples:
        length = functools.partial(_opening_length, make_runner(source, task, inputs))
        room -= sampling.max_new_tokens
        why = f"with max_new_tokens ({sampling.max_new_tokens:,}) {why}"
    else:
        length = make_reader(source, inputs, spec).length
    if data.max_prompt_tokens is not None and data.max_prompt_tokens < room:
        room = data.max_prompt_tokens
        why = f"data.max_prompt_tokens is {room:,}"
    for prompt in to_check(prompts) if needs.columns else ():
        extra_of(prompt, needs.columns)
    longest = 0

    def measure(prompt: Prompt) -> int:
        nonlocal longest
        if (tokens := length(prompt)) <= room:
            longest = max(longest, tokens)
        return tokens

    notes = []

    def fit(file: Sequence[Prompt]) -> Sequence[Prompt]:
        indices, unusable = usable(file, source)
        if indices is not None:
            file = Subset(file, indices)
        file, too_long = short_enough(file, measure, room, why, skip=data.long_prompts == "skip")
        notes.extend([unusable, too_long])
        return file

    prompts = fit(prompts)
    held_out = fit(held_out)
    most = inputs.context_length if has_turns(source) else longest + sampling.max_new_tokens
    return replace(
        inputs,
        prompts={**inputs.prompts, name: prompts} if prompts else inputs.prompts,
        held_out={**inputs.held_out, name: held_out} if held_out else inputs.held_out,
        notes=[*inputs.notes, *filter(None, notes)],
        longest_episode=max(inputs.longest_episode, most),
    )


def make_reader(
    source: RunConfig, inputs: Inputs, spec: ModelSpec
) -> Conversations | Pairs | Labelled:
    """What turns a source's rows into samples, for an algorithm that draws no answers."""
    if needs_of(source.algorithm).data != "demonstrations":
        return preference_reader(source, inputs.chat(source), spec)
    ends = end_tokens(spec, inputs.tokenizer.eos_token_id)
    return Conversations(inputs.chat(source), ends, tools=source.data.tools)


def required_tokenizer(config: TrainerConfig, spec: ModelSpec) -> Any:
    if (tokenizer := load_tokenizer(spec)) is None:
        raise InputError(f"--model {config.model}: prompts need a tokenizer, and there is none")
    return tokenizer


def image_format(spec: ModelSpec, tokenizer: Any) -> ImageFormat | None:
    return None if spec.tower is None else spec.processor.image_format(tokenizer)


def _refused_with_servers(width: int, height: int) -> str:
    raise InputError(
        "images cannot go to servers, which are sent token ids: a server makes room for an image "
        "itself, so its ids need not be those that are trained on. Use the built-in engine"
    )


def has_turns(source: RunConfig) -> bool:
    return any(getattr(source.data, key) is not None for key in TURN_KEYS)


def _opening_length(runner: Runner, prompt: Prompt) -> int:
    if not (tokens := runner.length(prompt)):
        runner.check([prompt])  # refuses an empty prompt, unless an environment replaces it
    return tokens


def _keys_for_sampling(config: RunConfig) -> list[str]:
    changed = config.model_dump(exclude_defaults=True)
    keys = [f"sampling.{key}" for key in changed.get("sampling", ()) if key != "prompts_per_step"]
    unused = (
        "env",
        "agent",
        "agent_command",
        "reward",
        "reward_model",
        "max_new_tokens",
        "max_turns",
    )
    tables = {"": changed["data"], **changed["data"].get("sources", {})}
    return keys + [key_of(name, key) for name in tables for key in unused if key in tables[name]]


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
