"""What a trainer needs of servers that it starts: waiting, adapters, catching up, and sleep."""

import asyncio
import os
import subprocess
import sys

import clients_fake as fake
import pytest
import torch

from rl_clients import Client, NoServerError, ServerCommand, ServerError, write_weights

LORA = {"vllm": {"lora_config": {"max_lora_rank": 8}}, "sglang": {"enable_lora": True}}
each_engine = pytest.mark.parametrize("engine", fake.ENGINES)


def buckets(seed):
    return [{name: torch.from_numpy(values)} for name, values in fake.weights(seed).items()]


async def check_answer(client, seed, version):
    answer = await client.generate([5, 6], seed=1, max_new_tokens=6)
    assert answer.version == version
    expected = fake.scores(fake.weights(seed), [5, 6], answer.tokens)
    assert answer.log_probs == pytest.approx(expected, abs=1e-5)


@each_engine
async def test_it_waits_quietly_for_all_that_are_starting_and_uses_its_own_key(engine, caplog):
    early, late = [await fake.start(engine, api_key="fresh", admin_key="fresh") for _ in range(2)]
    await late.kill()
    options = {"key": "fresh", "wait_for_all": True}
    with pytest.raises(NoServerError, match=f"not every server was ready.*\n  {late.url}"):
        await Client(engine, [early.url, late.url], patience=0.2, **options).__aenter__()
    client = Client(engine, [early.url, late.url], **options)
    entering = asyncio.create_task(client.__aenter__())
    await asyncio.sleep(0.1)
    assert not entering.done()
    await late.start()
    await entering
    assert len(await client.check(fake.probe(0))) == 2
    await client.__aexit__()
    assert not caplog.records


@each_engine
async def test_an_adapter_goes_alone_also_to_a_server_that_restarts_unnoticed(engine, tmp_path):
    server = await fake.start(engine, dtype="bfloat16", **LORA[engine])
    sending = Client(engine, server.url, require_float32=True)
    async with sending as sender, Client(engine, server.url) as other:
        assert sender.takes_adapters
        for version in (1, 2):
            folder = fake.adapter(tmp_path / str(version), seed=version)
            await sender.load_adapter(folder, version=version, probe=fake.probe(version))
            await other.expect_weights(version=version, adapter=True)
            await check_answer(other, version, version)
        assert server.load_path not in server.calls
        await server.kill()
        await server.start()
        await asyncio.gather(check_answer(other, 2, 2), check_answer(sender, 2, 2))
        with pytest.raises(ServerError, match="--dtype float32"):
            await sender.send_weights(buckets(3), version=3, folder=tmp_path)


@each_engine
async def test_an_adapter_needs_its_files_and_a_server_with_lora(engine, tmp_path):
    async with Client(engine, (await fake.start(engine)).url) as client:
        assert not client.takes_adapters
        with pytest.raises(FileNotFoundError, match=r"lacks adapter_config\.json"):
            await client.load_adapter(tmp_path, version=1)
        with pytest.raises(ServerError, match="--enable-lora"):
            await client.load_adapter(fake.adapter(tmp_path / "adapter", seed=1), version=1)


@each_engine
async def test_the_last_server_catches_up_from_the_copies_of_a_broadcast(engine):
    server = await fake.start(engine, seconds_a_token=0.01)
    async with Client(engine, server.url) as client:
        await client.send_weights(buckets(1), version=1, probe=fake.probe(1), copies=buckets(1))
        under_way = asyncio.create_task(check_answer(client, 1, 1))
        await fake.until(lambda: server.running)
        await server.kill()
        await server.start()
        await under_way
        await client.send_weights(buckets(2), version=2, probe=fake.probe(2))
        await check_answer(client, 2, 2)


async def test_vllm_without_the_extension_is_told_to_use_a_folder():
    server = await fake.start("vllm", parallel_config={"worker_extension_cls": ""})
    async with Client("vllm", server.url) as client:
        with pytest.raises(ServerError, match=r"--worker-extension-cls.*through a folder"):
            await client.send_weights(buckets(1), version=1)


@each_engine
async def test_all_servers_sleep_and_one_that_died_asleep_comes_back(engine, tmp_path):
    first, second = [await fake.start(engine) for _ in range(2)]
    async with Client(engine, [first.url, second.url]) as client:
        await client.sleep()
        assert (first.is_asleep, second.is_asleep) == (True, True)
        folder = write_weights(buckets(1), tmp_path, version=1)
        await second.kill()
        await client.wake()
        await client.load_weights(folder, version=1, probe=fake.probe(1))
        await check_answer(client, 1, 1)
        sleeping = asyncio.create_task(client.sleep())
        await asyncio.sleep(0.1)
        assert not sleeping.done()  # It would come back with all of its memory.
        await second.start()
        await sleeping
        assert (second.is_asleep, second.label) == (True, "1")
        await client.wake()
        await asyncio.gather(*(check_answer(client, 1, 1) for _ in range(2)))
        assert (first.is_asleep, second.is_asleep) == (False, False)


@each_engine
def test_a_command_keeps_its_key_out_of_sight(engine):
    command = ServerCommand(engine=engine, model="m", key="secret", adapter_rank=9, sleeps=True)
    words = command.arguments("127.0.0.1", 8000)
    assert "secret" not in repr([command, words])
    assert "secret" in command.environment({}).values()
    assert words[words.index("--max-lora-rank") + 1] == {"vllm": "16", "sglang": "9"}[engine]


def test_sglang_gets_the_key_as_if_it_were_a_flag(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text("import sys; print(*sys.argv[1:])")
    command = ServerCommand(engine="sglang", model="m", key="-secret")
    environment = command.environment(dict(os.environ, PYTHONPATH=str(tmp_path)))
    words = [sys.executable, *command.arguments("127.0.0.1", 8000)]
    printed = subprocess.check_output(words, env=environment, text=True).split()
    assert printed[:2] == ["--model-path", "m"]
    assert printed[-2:] == ["--api-key=-secret", "--admin-api-key=-secret"]
