"""The flags that stand for settings, and the settings that a command line gives."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from rl_megatron._config import PRESETS, RunConfig
from rl_megatron._config.files import parse_value, resolve
from rl_megatron._config.paths import ConfigT
from rl_megatron._config.section import without_passwords
from rl_megatron._errors import InputError, listed

_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
# Each flag's key in the configuration, and how argparse reads it.
MODEL_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--model": ("model", {"help": "a Hugging Face folder or hub name"}),
    "--algorithm": (
        "algorithm.name",
        {"help": f"{', '.join(PRESETS)} or FILE.py:NAME; default: grpo"},
    ),
    "--dtype": ("dtype", {"choices": ["float32", "bfloat16"], "help": "default: float32"}),
    "--lr": ("optimizer.lr", {"type": float, "help": "the policy's learning rate; default: 1e-6"}),
    "--seed": ("seed", {"type": int, "help": "default: 0"}),
    "--exact": ("exact", _SWITCH | {"help": "the same bits at every layout"}),
}
LAYOUT_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--dp": ("layout.dp", {"type": int, "help": "data-parallel size"}),
    "--tp": ("layout.tp", {"type": int, "help": "tensor-parallel size"}),
    "--cp": ("layout.cp", {"type": int, "help": "context-parallel size"}),
    "--pp": ("layout.pp", {"type": int, "help": "pipeline stages"}),
    "--vpp": ("layout.vpp", {"type": int, "help": "virtual stages on each pipeline rank"}),
    "--ep": ("layout.ep", {"type": int, "help": "ranks that the experts are spread over"}),
    "--etp": ("layout.etp", {"type": int, "help": "TP ranks that share one expert"}),
    "--max-tokens": ("layout.max_tokens", {"type": int, "help": "per device in a micro-batch"}),
    "--distributed-optimizer": (
        "layout.distributed_optimizer",
        _SWITCH | {"help": "shard the optimizer's state over DP and CP"},
    ),
    "--recompute": ("layout.recompute", _SWITCH | {"help": "recompute each layer's activations"}),
}
RUN_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--out": ("out", {"help": "the run's folder"}),
    "--steps": ("steps", {"type": int, "help": "updates in the whole run"}),
}
EVAL_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--prompts": ("data.eval_prompts", {"help": "the held-out prompts"}),
    "--answers": ("eval_answers", {"type": int, "help": "for each prompt; default: 1, greedy"}),
}


def settings(
    kind: type[ConfigT],
    arguments: argparse.Namespace,
    extra: Sequence[str] = (),
    defaults: dict[str, Any] | None = None,
) -> ConfigT:
    """The file's settings under the flags', with `extra` assignments over both."""
    overrides: dict[str, Any] = {}
    flags: dict[str, str] = {}
    for flag, (key, _) in (MODEL_FLAGS | LAYOUT_FLAGS | RUN_FLAGS | EVAL_FLAGS).items():
        if (value := vars(arguments).get(key)) is not None:
            overrides[key] = value
            flags[key] = flag
        elif arguments.config is None and key in vars(arguments):
            flags[key] = flag
    for origin, assignments in (("--set", arguments.set), ("--layouts", extra)):
        for assignment in assignments:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not equals or key != without_passwords(key):
                raise InputError(f"{origin} {without_passwords(assignment)}: expected KEY=VALUE")
            overrides[key] = parse_value(text)
            flags[key] = f"{origin} {key}"
    if (source := vars(arguments).get("source")) is None:
        return resolve(kind, arguments.config, overrides, flags, defaults)
    prompts = vars(arguments).get("data.eval_prompts") and overrides.pop("data.eval_prompts")
    config = resolve(kind, arguments.config, overrides, flags, defaults)
    return cast(ConfigT, _only_source(cast(RunConfig, config), source, prompts))


def _only_source(config: RunConfig, name: str, prompts: object) -> RunConfig:
    """For `eval --source`. Any `prompts` replace that source's held-out ones."""
    sources = config.data.sources or {}
    if name not in sources:
        known = f"only {listed(sources)}" if sources else "no data.sources"
        raise InputError(f"--source {name}: the settings have {known}")
    source = sources[name]
    if prompts is not None:
        source = source.model_copy(update={"eval_prompts": Path(str(prompts))})
    data = config.data.model_copy(update={"sources": {name: source}})
    return config.model_copy(update={"data": data})
