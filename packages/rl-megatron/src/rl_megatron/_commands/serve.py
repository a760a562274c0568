"""`serve`: a model or a checkpoint, on the routes that agents train through."""

import dataclasses
import functools
import math
import os
from contextlib import closing
from pathlib import Path

from rl_envs.endpoint import serve as serve_routes
from rl_megatron._commands.preflight import checked
from rl_megatron._config import RunConfig
from rl_megatron._config.paths import anchored, anchored_path
from rl_megatron._config.run import only_sampling
from rl_megatron._episodes.inputs import Inputs, image_format, required_tokenizer
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_policy
from rl_megatron._store.manifest import read_manifest

KEY_VARIABLE = "RL_SERVE_API_KEY"


def serve(config: RunConfig, checkpoint: Path | None, host: str, port: int) -> None:
    """Answer requests with the run's sampling settings, until the process is stopped."""
    config = anchored(config)
    checkpoint = anchored_path(checkpoint)
    # One rank listens, so a second copy of the model would get no request.
    ep = math.gcd(config.layout.ep, config.layout.tp // config.layout.etp)
    one_copy = {"dp": 1, "cp": 1, "ep": ep}
    layout = config.layout.model_copy(update=one_copy)
    data = config.data.model_copy(update={"reward_model": None})  # nothing is scored
    config = only_sampling(config).model_copy(update={"layout": layout, "data": data})

    def prepare() -> Inputs:
        spec = find_policy(config)
        if checkpoint is not None:
            read_manifest(checkpoint, spec.shapes(), config.algorithm.has_critic)
        tokenizer = required_tokenizer(config, spec)
        if not tokenizer.chat_template:
            raise InputError(f"{config.model}: serve needs a chat template, and there is none")
        images = image_format(spec, tokenizer)
        return Inputs(tokenizer, spec.context_length, spec.vocab_size, images=images)

    inputs = checked(prepare)

    from rl_megatron._dist.launch import launch

    launch(layout, functools.partial(_on_rank, config, inputs, checkpoint, host, port))


def _on_rank(
    config: RunConfig, inputs: Inputs, checkpoint: Path | None, host: str, port: int
) -> None:
    import torch.distributed as dist

    from rl_megatron._commands.policy import load_policy
    from rl_megatron._episodes.generators import built_in_engine
    from rl_megatron._episodes.worker import as_generate, request_like
    from rl_megatron._generate.engine import Engine
    from rl_megatron._logs.console import say

    policy, step = load_policy(config, checkpoint)
    generator = built_in_engine(config, policy, inputs)

    async def listen() -> None:
        if dist.get_rank() == 0:  # the others step their engines for as long as this one does
            # A small cache acts as a short context: a longer prompt is refused to its own client.
            longest = inputs.context_length
            if isinstance(engine := generator.generator, Engine):
                longest = engine.longest_sequence
            await serve_routes(
                dataclasses.replace(inputs, context_length=longest).chat(config),
                as_generate(generator, request_like(config.sampling, config.temperature)),
                host=host,
                port=port,
                api_key=os.environ.get(KEY_VARIABLE),
                seed=config.seed,
                max_new_tokens=config.sampling.max_new_tokens,
                on_ready=lambda url: say(f"serving {checkpoint or config.model} at {url}"),
            )

    with closing(generator):
        generator.start(step, listen)()
