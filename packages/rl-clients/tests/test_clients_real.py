"""Real servers on the CPU, against transformers; and the fake servers against the real ones.

RL_CLIENTS_TEST_SERVE names the launcher, which is called as `LAUNCHER ENGINE MODEL PORT FLAGS...`.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request

import aiohttp
import clients_fake as fake
import numpy as np
import pytest

from rl_clients import Client, NoServerError, Probe, ServerError

LAUNCHER = os.environ.get("RL_CLIENTS_TEST_SERVE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not LAUNCHER, reason="RL_CLIENTS_TEST_SERVE names no launcher"),
]

KEY, ADMIN_KEY = "key-for-sampling", "key-for-weights"
PROMPT = [3 + 7 * i % 13 for i in range(35)]  # Longer than a block of vLLM's prefix cache.
CLOSE = {"abs": 1e-4}


class Model:
    """Llama for vLLM, whose CPU launcher lacks experts, and a mixture for SGLang."""

    def __init__(self, engine, seed, folder):
        import tokenizers
        import torch
        import transformers

        torch.manual_seed(seed)
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        config = transformers.AutoConfig.for_model(
            "llama" if engine == "vllm" else "qwen3_moe",
            **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "head_dim": 16},
            **{"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1},
            **{"max_position_embeddings": 256, "eos_token_id": fake.END, "bos_token_id": 1},
            **({} if engine == "vllm" else experts),
            initializer_range=0.2,
        )
        self.network = transformers.AutoModelForCausalLM.from_config(config).eval()
        # Published models come with such defaults, which must not reach the distribution.
        self.network.generation_config.update(do_sample=True, top_k=3, repetition_penalty=1.5)
        self.network.save_pretrained(folder)
        words = tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0")
        backend = tokenizers.Tokenizer(words)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2")
        tokenizer.save_pretrained(folder)
        self.folder = folder
        self.probe = Probe(PROMPT, self.scores(PROMPT[:1], PROMPT[1:]), tolerance=1e-4)

    def run(self, tokens, **options):
        import torch

        with torch.no_grad():
            return self.network(torch.tensor([tokens]), **options)

    def scores(self, prompt, tokens, temperature=1.0, kept=None):
        logits = self.run(prompt + tokens).logits[0, len(prompt) - 1 : -1].double() / temperature
        steps = zip(logits, tokens, kept or [list(range(64))] * len(tokens), strict=True)
        return [float(row[token] - row[ids].logsumexp(0)) for row, token, ids in steps]

    def buckets(self):
        from safetensors.torch import load_file

        tensors = list(load_file(self.folder / "model.safetensors").items())
        return (tensors[start : start + 5] for start in range(0, len(tensors), 5))


class RealServer:
    def __init__(self, engine, folder):
        self.engine, self.log = engine, folder / "server.log"
        self.models = [Model(engine, seed, folder / f"model-{seed}") for seed in range(3)]
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        self.url, self.process = f"http://127.0.0.1:{self.port}", None

    def start(self):
        flags = ["--api-key", KEY]
        if self.engine == "sglang":
            flags += ["--admin-api-key", ADMIN_KEY, "--enable-return-routed-experts"]
        command = [LAUNCHER, self.engine, self.models[0].folder, str(self.port), *flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def wait(self):
        deadline = time.monotonic() + 900  # The launcher may have to install it.
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), direct.open(f"{self.url}/health", timeout=30):
                return
            time.sleep(0.5)
        pytest.fail(f"{self.engine} did not start:\n{self.log.read_text()[-5000:]}")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def client(self, **options):
        return Client(self.engine, [self.url], **{"timeout": 60, "patience": 10} | options)


@pytest.fixture(scope="module", params=fake.ENGINES)
def server(request, tmp_path_factory):
    server = RealServer(request.param, tmp_path_factory.mktemp(request.param))
    server.start()
    try:
        server.wait()
        yield server
    finally:
        server.kill()


@pytest.fixture(autouse=True)
def keys(no_keys, monkeypatch):
    monkeypatch.setenv("RL_CLIENTS_API_KEY", KEY)
    monkeypatch.setenv("RL_CLIENTS_ADMIN_KEY", ADMIN_KEY)


async def check_sampling(client, model, version):
    answer = await client.generate(PROMPT, seed=1, max_new_tokens=8, temperature=0.7)
    assert answer.version == version
    assert answer.log_probs == pytest.approx(model.scores(PROMPT, answer.tokens, 0.7), **CLOSE)


async def test_log_probabilities_are_after_temperature_and_seeds_repeat(server):
    model = server.models[0]
    async with server.client() as client:
        assert (await client.check(model.probe))[server.url] < 1e-4
        await check_sampling(client, model, None)
        draws = [(seed, 1.3) for seed in (-1, 2**64 - 2, 5, -1)] + [(0, 0)]
        calls = [
            client.generate(PROMPT, seed=s, max_new_tokens=12, temperature=t) for s, t in draws
        ]
        # Apart, since SGLang uses a seed in another way in a batch with a greedy request.
        answers = [*await asyncio.gather(*calls[:4]), await calls[4]]
    assert answers[0].tokens == answers[3].tokens
    assert len({tuple(answer.tokens) for answer in answers}) == 4
    for answer, (_, temperature) in zip(answers, draws, strict=True):
        expected = model.scores(PROMPT, answer.tokens, temperature or 1)
        assert answer.log_probs == pytest.approx(expected, **CLOSE)
    best = model.run(PROMPT + answers[4].tokens).logits[0, len(PROMPT) - 1 : -1].argmax(-1)
    assert answers[4].tokens == best.tolist()


async def test_each_reason_for_stopping(server):
    async with server.client() as client:

        async def draw(prompt=PROMPT, **options):
            answer = await client.generate(prompt, **{"seed": 3, "max_new_tokens": 6} | options)
            assert len(answer.log_probs) == len(answer.tokens)
            return answer.tokens, answer.stop_reason

        tokens, reason = await draw()
        assert (len(tokens), reason) == (6, "length")
        assert await draw(stop=[f"w{tokens[2]} w{tokens[3]}"]) == (tokens[:4], "stop")
        assert await draw(end_ids=[tokens[3]]) == (tokens[: tokens.index(tokens[3]) + 1], "end")
        long = await asyncio.gather(*(draw(seed=s, max_new_tokens=40) for s in range(8)))
        assert {reason for tokens, reason in long if tokens[-1] == fake.END} == {"end"}
        assert all(fake.END not in tokens[:-1] for tokens, _ in long)
        full = await asyncio.gather(*(draw([5] * 245, seed=s, max_new_tokens=99) for s in range(4)))
        assert {245 + len(tokens) for tokens, reason in full if reason == "length"} == {256}
        for prompt in ([5] * 300, [64]):
            with pytest.raises(ServerError, match=r"status 400|with 64 tokens, so no id 64"):
                await draw(prompt)
        assert await draw() == (tokens, "length")


async def test_top_k_and_top_p_are_replayed_or_refused(server):
    options = {"seed": 2, "max_new_tokens": 10, "temperature": 0.8, "top_k": 9, "top_p": 0.3}
    async with server.client() as client:
        if server.engine == "vllm":  # Its kept ids need a GPU.
            with pytest.raises(ServerError, match="--return-sampling-mask"):
                await client.generate(PROMPT, **options)
            return
        answer = await client.generate(PROMPT, **options)
    assert 1 <= min(map(len, answer.kept_ids)) < max(map(len, answer.kept_ids)) <= 9
    expected = server.models[0].scores(PROMPT, answer.tokens, 0.8, answer.kept_ids)
    assert answer.log_probs == pytest.approx(expected, **CLOSE)


async def test_routed_experts_are_those_of_transformers_or_refused(server):
    if server.engine == "vllm":
        with pytest.raises(ServerError, match="--enable-return-routed-experts"):
            await server.client(experts_per_token=2).__aenter__()
        return
    async with server.client(experts_per_token=2) as client:
        for seed in range(2):  # The second prompt comes from the prefix cache.
            answer = await client.generate(PROMPT, seed=seed, max_new_tokens=5)
            run = server.models[0].run(PROMPT + answer.tokens[:-1], output_router_logits=True)
            expected = np.stack([layer.topk(2).indices for layer in run.router_logits], axis=1)
            assert np.array_equal(np.sort(answer.routed_experts), np.sort(expected))


async def test_the_context_and_dtype_are_read(server):
    async with server.client(context_length=256, require_float32=True):
        pass
    with pytest.raises(ServerError, match="context of 256 tokens"):
        await server.client(context_length=257).__aenter__()


async def test_a_wrong_key_is_named(server, monkeypatch):
    monkeypatch.setenv("RL_CLIENTS_API_KEY", "wrong")
    with pytest.raises(ServerError, match="Set RL_CLIENTS_API_KEY"):
        await server.client().__aenter__()


async def test_weights_arrive_by_each_way_and_the_cache_is_cleared(server, tmp_path):
    first, second, third = server.models
    async with server.client() as client:
        await client.load_weights(second.folder, version=1, probe=second.probe)
        await check_sampling(client, second, 1)
        await client.send_weights(third.buckets(), version=2, probe=third.probe, folder=tmp_path)
        await check_sampling(client, third, 2)
        if server.engine == "sglang":  # rl-megatron's tests stream to a vLLM that it starts.
            for version, model in ((3, first), (4, second)):
                await client.send_weights(model.buckets(), version=version, probe=model.probe)
                await check_sampling(client, model, version)


async def test_half_of_the_weights_are_noticed_and_a_new_client_mends_what_is_left(
    server, tmp_path
):
    first, second, _ = server.models

    def breaking():
        yield next(second.buckets())
        raise KeyError("the trainer failed")

    async with server.client() as client:
        await client.load_weights(first.folder, version=5)
        half = list(second.buckets())[:1]
        with pytest.raises(ServerError, match=f"{server.url} does not have the trainer's model"):
            await client.send_weights(half, version=6, probe=second.probe, folder=tmp_path)
        with pytest.raises(NoServerError):
            await client.generate(PROMPT, seed=0, max_new_tokens=1)
        if server.engine == "sglang":  # This leaves it paused, in the middle of an update.
            with pytest.raises(KeyError):
                await client.send_weights(breaking(), version=7)
    async with server.client() as client:
        folder = tmp_path if server.engine == "vllm" else None
        await client.send_weights(second.buckets(), version=8, probe=second.probe, folder=folder)
        await check_sampling(client, second, 8)


def assert_within(ours, real, place):
    """Whatever the fake says, the real server says too, with values of the same types."""
    assert type(ours) is type(real), place
    if isinstance(ours, dict):
        for name, value in ours.items():
            assert name in real, f"{place}.{name}"
            assert_within(value, real[name], f"{place}.{name}")
    elif isinstance(ours, list):
        assert bool(ours) == bool(real), place
        for index in range(min(len(ours), len(real), 3)):
            assert_within(ours[index], real[index], f"{place}[{index}]")


async def test_the_fake_replies_as_the_real_server_does(server, tmp_path):
    """Every call that a client makes of the fake is repeated, word for word, on the real one."""
    double = await fake.start(server.engine)
    exchanges, handle = [], double.handle
    folder = fake.saved(tmp_path / "fake", seed=1)

    async def recording(request):
        body = (await request.text()).replace(str(folder), str(server.models[0].folder))
        reply = await handle(request)
        exchanges.append((request.method, request.path_qs, body, reply))
        return reply

    await double.kill()
    double.handle = recording
    await double.start()
    async with Client(server.engine, double.url) as client:
        await client.load_weights(folder, version=9, probe=fake.probe(1))
        truncation = {"top_k": 3} if server.engine == "sglang" else {}
        await client.generate([5, 6], seed=0, max_new_tokens=1, **truncation)
        await client.generate([5, 6], seed=0, max_new_tokens=9, stop=["w"])
        with pytest.raises(ServerError):
            await client.generate([5] * 300, seed=0, max_new_tokens=1)
    assert len({path for _, path, _, _ in exchanges}) >= 9
    async with aiohttp.ClientSession(server.url) as session:
        for method, path, body, ours in exchanges:
            sampling = path.endswith(("/generate", "_info"))
            headers = {"Authorization": f"Bearer {KEY if sampling else ADMIN_KEY}"}
            payload = json.loads(body) if body else None
            async with session.request(method, path, json=payload, headers=headers) as real:
                assert real.status == ours.status, path
                if ours.body and ours.content_type == "application/json":
                    assert_within(json.loads(ours.body), await real.json(), path)
                else:
                    assert real.content_type != "application/json", path


async def test_a_server_killed_in_mid_step_is_named_and_gets_the_weights_when_it_returns(server):
    model = server.models[2]
    async with server.client(patience=3) as hasty, server.client(patience=200) as client:
        await client.load_weights(model.folder, version=10, probe=model.probe)
        await hasty.expect_weights(version=10)

        def many(client):
            calls = [client.generate(PROMPT, seed=seed, max_new_tokens=60) for seed in range(6)]
            return asyncio.gather(*calls, return_exceptions=True)

        before = await many(client)
        lost, moved = many(hasty), many(client)
        await asyncio.sleep(0.1)
        server.kill()
        errors = [error for error in await lost if isinstance(error, NoServerError)]
        assert errors
        assert server.url in str(errors[0])
        server.start()
        for answer, earlier in zip(await moved, before, strict=True):
            assert (answer.tokens, answer.version) == (earlier.tokens, 10)
            assert answer.log_probs == pytest.approx(model.scores(PROMPT, answer.tokens), **CLOSE)
