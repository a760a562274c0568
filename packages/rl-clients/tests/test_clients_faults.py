"""Several servers: the load, deaths, returns, time-outs and keys."""

import asyncio
import logging
import traceback

import clients_fake as fake
import pytest
from aiohttp import web

from rl_clients import Client, NoServerError, ServerError

both = pytest.mark.parametrize("engine", fake.ENGINES)


async def several(engine, count, **options):
    servers = [await fake.start(engine, **options) for _ in range(count)]
    return servers, [server.url for server in servers]


def many(client, count=12):
    calls = [client.generate([3, 4], seed=i, max_new_tokens=6, key=i // 2) for i in range(count)]
    return asyncio.gather(*calls)


def failing(status, times=float("inf"), text="broken"):
    async def fault(request):
        nonlocal times
        if request.path.endswith("generate") and b"seed" not in await request.read():
            return None  # The client's own checks pass.
        times -= 1
        return web.Response(status=status, text=text) if times >= 0 else None

    return fault


async def hanging(request):
    await asyncio.Event().wait()


async def test_groups_are_spread_evenly_and_an_episodes_turns_stay_together():
    servers, urls = await several("vllm", 3)

    async def episode(client, group):
        for turn in range(1, 4):
            await client.generate([group] * turn, seed=0, max_new_tokens=2, key=("prompt", group))

    async with Client("vllm", urls) as client:
        for server in servers:
            server.prompts.clear()
        await asyncio.gather(*(episode(client, group) for group in range(6) for _ in range(4)))
        assert [len(server.prompts) for server in servers] == [24] * 3
        assert [len({prompt[0] for prompt in server.prompts}) for server in servers] == [2] * 3
        for _ in range(6):  # With no key, and never two at a time.
            await client.generate([1], seed=0, max_new_tokens=1)
        assert [len(server.prompts) for server in servers] == [26] * 3


async def test_a_busy_server_is_passed_over():
    (busy, free), urls = await several("vllm", 2)
    async with Client("vllm", urls) as client:
        busy.faults[busy.generate_path] = hanging
        stuck = asyncio.create_task(client.generate([1], seed=0, max_new_tokens=1))
        await asyncio.sleep(0)
        for _ in range(4):
            await client.generate([7], seed=0, max_new_tokens=1)
        assert free.prompts.count([7]) == 4
        stuck.cancel()


async def test_concurrency_is_bounded():
    server = await fake.start("sglang", seconds_a_token=0.005)
    async with Client("sglang", server.url, max_concurrency=3) as client:
        await many(client)
    assert server.most_running == 3


@both
async def test_a_dead_servers_work_moves_and_it_returns_with_the_current_weights(engine, tmp_path):
    (lost, other), urls = await several(engine, 2, seconds_a_token=0.003)
    async with Client(engine, urls, max_concurrency=2) as client:
        await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)
        unbroken = await many(client)
        step = many(client)
        await fake.until(lambda: lost.running)
        await lost.kill()
        assert await step == unbroken

        await client.load_weights(fake.saved(tmp_path / "2", 2), version=2, probe=fake.probe(2))
        expected = await many(client)
        await lost.start()
        await other.kill()
        assert await many(client) == expected
        assert {answer.version for answer in expected} == {2}


@both
async def test_a_restart_that_no_request_saw_is_caught_by_the_version(engine, tmp_path):
    server = await fake.start(engine)
    async with Client(engine, server.url) as client:
        await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)
        expected = await many(client)
        server.tensors, server.label, server.cache = fake.weights(0), "default", {}
        assert await many(client) == expected


async def test_a_label_left_by_an_earlier_run_is_not_trusted(tmp_path):
    (late, other), urls = await several("vllm", 2)
    await late.kill()
    async with Client("vllm", urls) as client:
        await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)
        expected = await many(client)
        await late.start()
        late.label = "1"
        await other.kill()
        assert await many(client) == expected


async def test_a_server_that_returns_with_another_model_gets_no_work():
    server = await fake.start("vllm")
    async with Client("vllm", server.url) as client:
        await client.check(fake.probe(0))
        await server.kill()
        waiting = many(client, 1)
        await asyncio.sleep(0.02)
        await server.start(seed=9)
        with pytest.raises(NoServerError, match=f"{server.url} does not have the trainer's model"):
            await waiting


async def test_with_none_left_every_address_is_named(tmp_path):
    servers, urls = await several("sglang", 2)
    async with Client("sglang", urls, patience=0.1) as client:
        for server in servers:
            await server.kill()
        named = f"(?s)no server is left.*{urls[0]} did not answer.*{urls[1]} did not answer"
        with pytest.raises(NoServerError, match=named):
            await many(client, 1)
        with pytest.raises(NoServerError, match=named):
            await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)
    with pytest.raises(NoServerError, match=named):
        await Client("sglang", urls, patience=0.1).__aenter__()


async def test_opening_waits_for_a_server_that_is_starting():
    server = await fake.start("sglang")
    server.faults["/ready"] = failing(503, times=2)
    async with Client("sglang", server.url):
        assert server.calls.count("/ready") == 3


async def test_a_frozen_server_times_out(caplog):
    (frozen, _), urls = await several("vllm", 2)
    async with Client("vllm", urls, timeout=1) as client:
        expected = await many(client)
        frozen.faults = dict.fromkeys(("/health", frozen.generate_path), hanging)
        assert await many(client) == expected
    assert f"{frozen.url} did not answer {frozen.generate_path} in 1 s" in caplog.text


@pytest.mark.parametrize("status", [429, 500])
async def test_retries_are_bounded(status):
    server = await fake.start("sglang")
    async with Client("sglang", server.url, retries=1) as client:
        server.faults["/generate"] = failing(status, times=1)
        await many(client, 1)
        server.faults["/generate"] = failing(status, times=2)
        with pytest.raises(NoServerError, match=f"failed 2 times.*{server.url}.*status {status}"):
            await many(client, 1)


@both
@pytest.mark.parametrize("event", ["abort", "new label"])
async def test_an_answer_that_was_cut_off_or_mixed_is_drawn_again(engine, event):
    server = await fake.start(engine, seconds_a_token=0.01)
    async with Client(engine, server.url) as client:
        (expected,) = await many(client, 1)
        assert len(expected.tokens) > 2
        server.prompts.clear()
        step = many(client, 1)
        await fake.until(lambda: server.running)
        if event == "abort":
            server.aborts += 1
        else:
            server.label = "other"
        assert await step == [expected]
        assert server.prompts.count([3, 4]) == 2


async def test_closing_fails_the_requests_that_are_left():
    server = await fake.start("vllm")
    async with Client("vllm", server.url) as client:
        server.faults[server.generate_path] = hanging
        step = many(client, 1)
        await asyncio.sleep(0.02)
    with pytest.raises(NoServerError, match="the client was closed"):
        await step


@both
async def test_each_key_opens_its_routes(engine, tmp_path, monkeypatch):
    server = await fake.start(engine, api_key="first", admin_key="second")
    with pytest.raises(ServerError, match=r"status 401.*Set RL_CLIENTS_API_KEY"):
        await Client(engine, server.url).__aenter__()
    monkeypatch.setenv("RL_CLIENTS_API_KEY", "first\n")
    folder = fake.saved(tmp_path / "1", 1)
    if engine == "sglang":
        async with Client(engine, server.url) as client:
            with pytest.raises(ServerError, match="Set RL_CLIENTS_ADMIN_KEY"):
                await client.load_weights(folder, version=1)
    monkeypatch.setenv("RL_CLIENTS_ADMIN_KEY", "second")
    async with Client(engine, server.url) as client:
        await client.load_weights(folder, version=1)
        assert (await many(client, 1))[0].version == 1


async def test_a_key_reaches_no_message_log_or_other_address(monkeypatch, caplog):
    secret = "-".join(["very", "secret"])
    monkeypatch.setenv("RL_CLIENTS_API_KEY", secret)
    caplog.set_level(logging.DEBUG)
    (server, elsewhere), _ = await several("sglang", 2)

    async def redirecting(request):
        return web.Response(status=307, headers={"Location": f"{elsewhere.url}/generate"})

    async with Client("sglang", server.url, retries=0) as client:
        for fault in (failing(500, text=f"\x1b[2J bad token {secret}"), redirecting):
            server.faults["/generate"] = fault
            with pytest.raises(ServerError) as caught:
                await many(client, 1)
            caplog.handler.stream.write("".join(traceback.format_exception(caught.value)))
    assert "bad token ***" in caplog.text
    assert secret not in caplog.text
    assert "\x1b[2J" not in caplog.text
    assert not elsewhere.calls

    monkeypatch.setenv("RL_CLIENTS_API_KEY", f"{secret}\nmore")
    with pytest.raises(ValueError, match=r"^RL_CLIENTS_API_KEY has a character [\w ]*$"):
        await Client("sglang", server.url).__aenter__()
