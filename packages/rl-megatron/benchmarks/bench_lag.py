"""Steps of `train` at a lag of 0 and of 1, on a server that sleeps for as long as an update takes.

The server is another process with vLLM's routes and no model. The trainer writes its weights and
scores the probe at every step, as it would for a real one.
"""

import argparse
import asyncio
import contextlib
import io
import itertools
import json
import multiprocessing
import random
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

PROMPTS, GROUP = 4, 8


def serve(listener, seconds):
    state = {"label": "default"}
    model = dict.fromkeys(("logits_processors", "return_sampling_mask", "skip_tokenizer_init"))
    config = dict.fromkeys(("speculative_config", "watermark_config"))
    config["model_config"] = model | {"logprobs_mode": "processed_logprobs"}

    async def generate(token_ids, sampling_params):
        if "seed" not in sampling_params:
            return {"prompt_logprobs": [None, *({t: {"logprob": -7.0}} for t in token_ids[1:])]}
        await asyncio.sleep(seconds.value)
        count = sampling_params["max_tokens"]
        choice = {
            "token_ids": random.Random(sampling_params["seed"]).choices(range(3, 900), k=count),
            "logprobs": {"content": [{"logprob": -7.0}] * count},
            "finish_reason": "length",
            "weight_versions": [{"version": state["label"]}],
        }
        return {"choices": [choice | {"stop_reason": None, "sampling_mask": None}]}

    async def handle(request):
        body = await request.json() if request.can_read_body else {}
        if request.path == "/inference/v1/generate":
            return web.json_response(await generate(**body))
        state["label"] = body.get("new_version", state["label"])
        return web.json_response({"weight_version": state["label"], "vllm_config": config})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, sock=listener, access_log=None, print=None)


def time_steps(folder, url, lag, steps, tokens):
    """The median seconds of a step, and of each side's wait."""
    from rl_megatron import RunConfig, train

    scored = []

    def reward(response):
        scored.append(time.perf_counter())
        return len(response) % 5

    sampling = {"engine": "vllm", "urls": [url], "lag": lag, "probe_tolerance": 100}
    sampling |= {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_new_tokens": tokens}
    config = RunConfig(
        model=str(folder / "model"),
        out=folder / "out",
        steps=steps,
        algorithm={"correction": "truncate"},
        data={"prompts": folder / "prompts.jsonl"},
        sampling=sampling,
    )
    with contextlib.redirect_stdout(io.StringIO()):
        history = train(config, overwrite=True, reward=reward)[1:]
    ends = scored[PROMPTS * GROUP - 1 :: PROMPTS * GROUP][lag:]  # a draw ends once a step
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
    names = ("trainer_wait_seconds", "sampler_wait_seconds")
    return step, *(statistics.median(row[name] for row in history) for name in names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short answers and few steps")
    steps, tokens = (3, 8) if parser.parse_args().quick else (7, 256)
    processes = multiprocessing.get_context("fork")
    seconds = processes.Value("d", 0.0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        processes.Process(target=serve, args=(listener, seconds), daemon=True).start()
    sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "tools"))
    import torch
    from tiny_inputs import write_model

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(str(folder / "model"))
        rows = (json.dumps({"prompt": f"{i} 5 6 7"}) + "\n" for i in range(10, 74))
        (folder / "prompts.jsonl").write_text("".join(rows))
        seconds.value = time_steps(folder, url, 0, 4, tokens)[2]
        found = {lag: time_steps(folder, url, lag, steps, tokens) for lag in (0, 1)}
    print(f"The server takes {seconds.value:.2f} s, as the update does. Medians:")
    for lag, (step, trainer, sampler) in found.items():
        print(
            f"lag {lag}: a step takes {step:.2f} s, {found[0][0] / step:.2f}× the speed of lag 0; "
            f"the trainer waits {trainer:.2f} s, and the server {sampler:.2f} s"
        )


if __name__ == "__main__":
    main()
