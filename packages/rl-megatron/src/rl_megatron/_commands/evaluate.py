"""`eval`: a model's or a checkpoint's rewards on held-out prompts."""

import functools
import json
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rl_megatron._commands.pass_rates import RatedPrompts
from rl_megatron._commands.preflight import checked
from rl_megatron._commands.tables import table
from rl_megatron._config import RunConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._config.paths import anchored, anchored_path
from rl_megatron._config.run import only_sampling
from rl_megatron._config.sources import source_configs
from rl_megatron._episodes.inputs import Inputs
from rl_megatron._episodes.prompt_checks import gather_inputs, read_sources
from rl_megatron._episodes.task import load_tasks
from rl_megatron._errors import InputError, listed
from rl_megatron._families.find import find_policy, find_reward_model
from rl_megatron._files import ledger, replace_text, writing
from rl_megatron._logs.loggers import json_lines, without_nan
from rl_megatron._run.crashes import guarding_user_code
from rl_megatron._store.manifest import read_manifest


def evaluate(
    config: RunConfig,
    checkpoint: Path | None,
    out: Path | None,
    write_prompts: Path | None = None,
    pass_rate: Sequence[float] | None = None,
) -> None:
    """Print the figures of the held-out prompts, and write them and every answer into `out`."""
    if pass_rate is not None and write_prompts is None:
        raise InputError("--pass-rate filters the file of --write-prompts, so give that too")
    rated = None if write_prompts is None else RatedPrompts(anchored_path(write_prompts), pass_rate)
    if not config.data.has_held_out:
        raise InputError("there are no held-out prompts; give --prompts, or data.eval_prompts")
    if needs_of(config.algorithm).scorer:
        raise InputError(
            f"eval draws answers, and {config.algorithm.name} trains a model that gives scores; "
            "its held-out figures are in the run's metrics.jsonl"
        )
    config = anchored(config)
    checkpoint, out = anchored_path(checkpoint), anchored_path(out)
    config = only_sampling(config)

    def prepare() -> Inputs:
        if out is not None:
            ledger.check_room(out, "evaluation")
        tasks = load_tasks(config, None)
        _, prompts = read_sources(config, tasks, trains=False)
        spec = find_policy(config)
        for source in source_configs(config).values():
            find_reward_model(source)
        if checkpoint is not None:
            read_manifest(checkpoint, spec.shapes(), config.algorithm.has_critic)
        inputs = gather_inputs(config, [spec], tasks, {}, prompts)
        if rated is not None:
            if len(prompts) > 1:
                raise InputError(f"--write-prompts takes one --source of {listed(prompts)}")
            ((name, own),) = inputs.held_out.items()
            rated.check(source_configs(config)[name], own)
        return inputs

    with guarding_user_code():
        inputs = checked(prepare)

    from rl_megatron._dist.launch import launch

    launch(config.layout, functools.partial(_on_rank, config, inputs, checkpoint, out, rated))


def _on_rank(
    config: RunConfig,
    inputs: Inputs,
    checkpoint: Path | None,
    out: Path | None,
    rated: RatedPrompts | None,
) -> None:
    from rl_megatron._commands.policy import load_policy
    from rl_megatron._dist.agree import on_first_rank, together
    from rl_megatron._episodes.evaluation import by_source, play_held_out, rewards_of
    from rl_megatron._episodes.generators import built_in_engine
    from rl_megatron._episodes.sampled import episode_row
    from rl_megatron._episodes.worker import RolloutWorker
    from rl_megatron._logs.console import say

    policy, step = load_policy(config, checkpoint)
    named = [name or inputs.held_out[name][0].file for name in inputs.held_out]
    for note in (f"{checkpoint or config.model} on {', '.join(map(str, named))}", *inputs.notes):
        say(note)
    tasks = together(lambda: inputs.tasks or load_tasks(config, None))
    generator = built_in_engine(config, policy, inputs)
    with guarding_user_code(), closing(generator):
        worker = RolloutWorker(config, inputs, tasks, generator)
        groups = play_held_out(config, worker, inputs.held_out, step)
    figures = by_source(groups, config.eval_pass_reward)
    say(_table(figures))

    def save(folder: Path) -> None:
        rows = [episode_row(at, one) for at, g in enumerate(groups) for one in g]
        sources = {name: without_nan(each) for name, each in figures.items()}
        summary = {"step": step, **sources.pop(""), "data_sources": sources}
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            texts = {"eval_samples.jsonl": json_lines(rows)}
            texts["eval.json"] = json.dumps(summary, indent=2) + "\n"
            ours = ledger.written(folder, "evaluation")
            for name, text in texts.items():
                if (folder / name).exists() and folder / name not in ours:  # it came meanwhile
                    ledger.move_aside(folder / name)
                replace_text(folder / name, text)
                ledger.claim(folder, "evaluation", {name: ledger.fingerprint(folder / name)})

    if out is not None:
        on_first_rank(lambda: save(out))
    if rated is not None:
        ((name, prompts),) = inputs.held_out.items()
        rewards = list(map(rewards_of, groups))
        say(on_first_rank(lambda: rated.write(source_configs(config)[name], prompts, rewards)))


def _table(figures: dict[str, dict[str, float]]) -> str:
    names = [name for name in figures[""] if name == "reward" or name[-1].isdigit()]
    rows = [["data source", "prompts", *(x.replace("_at_", "@") for x in names), "truncated"]]
    for source, each in figures.items():
        errors = {name: f" +- {each[key]:.3f}" for name in names if (key := f"{name}_se") in each}
        means = [f"{each[name]:.3f}{errors.get(name, '')}" for name in names]
        rows.append([source or "(all)", f"{each['prompts']:,}", *means, f"{each['truncated']:.0%}"])
    return table(rows)
