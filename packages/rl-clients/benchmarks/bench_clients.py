"""Requests a second from one core, beside hand-written loops that check nothing.

The server is another process, which answers at once with a fixed reply of vLLM's form.
"""

import argparse
import asyncio
import contextlib
import importlib
import importlib.util
import json
import multiprocessing
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web

from rl_clients import Client

SIZES = [(128, 16), (2048, 1024)]  # The tokens of a prompt, and of its answer.
CONCURRENCY = 64
GENERATE = "/inference/v1/generate"

Call = Callable[[int], Awaitable[object]]


def replies(new_tokens: int) -> dict[str, Any]:
    tokens = range(1000, 1000 + new_tokens)
    content = [{"token_id": t, "logprob": -1 / 3, "rank": 1, "top_logprobs": []} for t in tokens]
    choice = dict.fromkeys(("stop_reason", "sampling_mask", "routed_experts")) | {
        "token_ids": list(tokens),
        "logprobs": {"content": content},
        "finish_reason": "length",
        "weight_versions": [{"version": "default", "start": 0, "end": new_tokens}],
    }
    model = dict.fromkeys(("logits_processors", "return_sampling_mask", "skip_tokenizer_init"))
    config = dict.fromkeys(("speculative_config", "watermark_config"))
    config["model_config"] = model | {"logprobs_mode": "processed_logprobs"}
    return {
        "/health": {},
        "/weight_info": {"weight_version": "default"},
        "/server_info": {"vllm_config": config},
        GENERATE: {"choices": [choice], "prompt_logprobs": [None, None]},
    }


def serve(listener: socket.socket, new_tokens: int) -> None:
    bodies = {path: json.dumps(reply).encode() for path, reply in replies(new_tokens).items()}

    async def handle(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=bodies[request.path], content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, sock=listener, access_log=None, print=None)


@contextlib.asynccontextmanager
async def ours(url: str, prompt: list[int], new_tokens: int) -> AsyncIterator[Call]:
    async with Client("vllm", url) as client:
        yield lambda i: client.generate(prompt, seed=i, max_new_tokens=new_tokens, key=i // 8)


def body(prompt: list[int], new_tokens: int, seed: int) -> dict[str, Any]:
    sampling = {"seed": seed, "max_tokens": new_tokens, "logprobs": 0}
    return {"token_ids": prompt, "sampling_params": sampling}


def unpack(reply: dict[str, Any]) -> object:
    (choice,) = reply["choices"]
    return choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


@contextlib.asynccontextmanager
async def bare_aiohttp(url: str, *request: Any) -> AsyncIterator[Call]:
    async with aiohttp.ClientSession() as session:

        async def call(seed: int) -> object:
            async with session.post(url + GENERATE, json=body(*request, seed)) as response:
                return unpack(await response.json())

        yield call


@contextlib.asynccontextmanager
async def bare_httpx(module: str, url: str, *request: Any) -> AsyncIterator[Call]:
    httpx = importlib.import_module(module)
    limits = httpx.Limits(max_connections=CONCURRENCY, max_keepalive_connections=CONCURRENCY)
    async with httpx.AsyncClient(limits=limits, timeout=60, trust_env=False) as session:

        async def call(seed: int) -> object:
            return unpack((await session.post(url + GENERATE, json=body(*request, seed))).json())

        yield call


async def rate(client: contextlib.AbstractAsyncContextManager[Call], seconds: float) -> float:
    async def work(call: Call, until: float) -> int:
        count = 0
        while time.perf_counter() < until:
            await call(count)
            count += 1
        return count

    async with client as call:
        await asyncio.gather(*map(call, range(CONCURRENCY)))  # Opens the connections.
        start = time.perf_counter()
        counts = await asyncio.gather(*(work(call, start + seconds) for _ in range(CONCURRENCY)))
        return sum(counts) / (time.perf_counter() - start)


def compare(prompt_tokens: int, new_tokens: int, rounds: int, seconds: float) -> None:
    ways: dict[str, Callable[..., Any]] = {"rl-clients": ours, "bare aiohttp": bare_aiohttp}
    for module in filter(importlib.util.find_spec, ("httpx", "httpx2")):
        ways[f"bare {module}"] = partial(bare_httpx, module)
    prompt = list(range(1000, 1000 + prompt_tokens))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        context = multiprocessing.get_context("fork")
        server = context.Process(target=serve, args=(listener, new_tokens))
        server.start()
    best = dict.fromkeys(ways, 0.0)
    try:
        for _ in range(rounds):
            for name, way in ways.items():
                found = asyncio.run(rate(way(url, prompt, new_tokens), seconds))
                best[name] = max(best[name], found)
    finally:
        server.kill()
        server.join()
    print(f"{prompt_tokens} tokens in, {new_tokens} out, {CONCURRENCY} at a time; best of {rounds}")
    for name, found in best.items():
        print(f"{name:16}{found:8.0f} requests/s   ours is {best['rl-clients'] / found:.2f}× that")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round")
    rounds, seconds = (1, 0.2) if parser.parse_args().quick else (4, 0.5)
    for size in SIZES:
        compare(*size, rounds, seconds)


if __name__ == "__main__":
    main()
