"""Before any rank starts: read each source's prompts, and check them against the models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from rl_envs import Prompt, Runner, Task
from rl_envs.support import to_check
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.sampling import MAX_ANSWERS
from rl_megatron._config.sources import (
    has_turns,
    key_of,
    naming_source,
    source_configs,
)
from rl_megatron._episodes.inputs import (
    BySource,
    Inputs,
    image_format,
    make_reader,
    make_runner,
    required_tokenizer,
)
from rl_megatron._episodes.long_prompts import Subset, short_enough
from rl_megatron._episodes.preferences import usable
from rl_megatron._episodes.prompt_files import read_places
from rl_megatron._episodes.rows import extra_of
from rl_megatron._errors import InputError
from rl_megatron._families.find import is_text_only
from rl_megatron._families.spec import ModelSpec


def read_sources(
    config: RunConfig, tasks: Mapping[str, Task], *, trains: bool = True
) -> tuple[BySource, BySource]:
    """The training prompts and the held-out ones, which the tasks have checked."""
    prompts = {}
    held_out = {}
    read = functools.partial(read_places, text_only=is_text_only(config))
    for name, source in source_configs(config).items():
        has_share = not name or (config.data.sources or {})[name].weight > 0
        with naming_source(name):
            if trains and has_share and source.data.prompts is not None:
                prompts[name] = read(source, source.data.prompts)
            if source.data.eval_prompts is not None:
                held_out[name] = read(source, source.data.eval_prompts)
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
    inputs = Inputs(tokenizer, context, spec.vocab_size, tasks=tasks, images=images)
    for name, source in source_configs(config).items():
        with naming_source(name):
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
    # Observations may be of any length, so an episode with turns can fill the context.
    most = inputs.context_length if has_turns(source) else longest + sampling.max_new_tokens
    return replace(
        inputs,
        prompts={**inputs.prompts, name: prompts} if prompts else inputs.prompts,
        held_out={**inputs.held_out, name: held_out} if held_out else inputs.held_out,
        notes=[*inputs.notes, *filter(None, notes)],
        longest_episode=max(inputs.longest_episode, most),
    )


def _opening_length(runner: Runner, prompt: Prompt) -> int:
    if not (tokens := runner.length(prompt)):
        runner.check([prompt])  # refuses an empty prompt, unless an environment replaces it
    return tokens


def _keys_for_sampling(config: RunConfig) -> list[str]:
    changed = config.model_dump(exclude_defaults=True)
    keys = [f"sampling.{key}" for key in changed.get("sampling", ()) if key != "prompts_per_step"]
    unused: tuple[str, ...] = "env", "agent", "agent_command", "reward", "reward_model"
    unused += "max_new_tokens", "max_turns"
    tables = {"": changed["data"], **changed["data"].get("sources", {})}
    return keys + [key_of(name, key) for name in tables for key in unused if key in tables[name]]
