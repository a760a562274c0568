"""Updates: from a folder, through a folder, and over real gloo groups."""

import asyncio
import json
import time
import weakref

import clients_fake as fake
import pytest
import torch
from aiohttp import web

from rl_clients import Client, NoServerError, ServerError

both = pytest.mark.parametrize("engine", fake.ENGINES)
each_way = pytest.mark.parametrize(
    ("engine", "through"), [("vllm", "folder"), ("sglang", "folder"), ("sglang", "group")]
)


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def way(through, tmp_path):
    return {"folder": tmp_path / "shared"} if through == "folder" else {}


def buckets(seed):
    return ({name: torch.from_numpy(array)} for name, array in fake.weights(seed).items())


async def check_sampling(client, seed, version):
    for answer in await asyncio.gather(
        *(client.generate([3, 4], seed=i, max_new_tokens=5) for i in range(4))
    ):
        assert answer.version == version
        expected = fake.scores(fake.weights(seed), [3, 4], answer.tokens)
        assert answer.log_probs == pytest.approx(expected)


@both
async def test_an_update_pauses_loads_clears_the_cache_and_resumes(engine, tmp_path, monkeypatch):
    servers = [await fake.start(engine) for _ in range(2)]
    seen = []

    async def look(request):
        seen.append((request.path, servers[0].unpaused.is_set(), servers[0].label))

    paths = (servers[0].load_path, servers[0].flush_path)
    servers[0].faults = dict.fromkeys(paths, look)
    fake.saved(tmp_path / "a folder é", 1)
    monkeypatch.chdir(tmp_path)
    async with Client(engine, [server.url for server in servers]) as client:
        await check_sampling(client, 0, None)
        await client.load_weights("a folder é", version=7, probe=fake.probe(1))
        assert [server.label for server in servers] == ["7", "7"]
        await check_sampling(client, 1, 7)
    assert seen == [(path, False, "unchecked") for path in paths]


@each_way
async def test_the_order_of_calls_decides_the_version(engine, way):
    server = await fake.start(engine, seconds_a_token=0.005)
    async with Client(engine, server.url, max_concurrency=1, retries=0) as client:

        def draws():
            return [client.generate([3, 4], seed=i, max_new_tokens=3) for i in range(3)]

        first, second = (client.send_weights(buckets(v), version=v, **way) for v in (1, 2))
        results = await asyncio.gather(*draws(), first, *draws(), second, *draws())
    answers = list(filter(None, results))
    assert [answer.version for answer in answers] == [None] * 3 + [1] * 3 + [2] * 3
    for answer in answers:
        expected = fake.scores(fake.weights(answer.version or 0), [3, 4], answer.tokens)
        assert answer.log_probs == pytest.approx(expected)


@each_way
async def test_one_bucket_is_held_at_a_time_and_its_memory_may_be_reused(engine, way):
    memory, tensors = torch.empty(2, fake.VOCABULARY, dtype=torch.bfloat16), []

    def one_by_one():
        for name, array in fake.weights(1).items():
            memory.copy_(torch.from_numpy(array).T)
            yield [(name, memory.T)]
        yield {}
        for number in range(4):
            assert are_freed(tensors)
            spare = torch.zeros(3)
            tensors.append(weakref.ref(spare.untyped_storage()))
            bucket = [{f"spare{number}": spare, f"tied{number}": spare}]
            del spare
            yield bucket.pop()

    servers = [await fake.start(engine) for _ in range(2)]
    for server in servers:  # NumPy cannot read bfloat16.
        server.read = lambda folder, server=server: read_with_torch(server, folder)
    async with Client(engine, [server.url for server in servers]) as client:
        await client.send_weights(one_by_one(), version=1, **way)
    for server in servers:
        assert len(server.tensors) == 10
        for name, array in fake.weights(1).items():
            expected = torch.from_numpy(array).bfloat16().float()
            assert torch.equal(torch.from_numpy(server.tensors[name]), expected)
        assert not server.groups


def are_freed(references):
    """gloo's thread lets go just after a send. The loop stands still, so its holds would show."""
    for _ in range(500):
        if all(reference() is None for reference in references):
            return True
        time.sleep(0.01)
    return False


def read_with_torch(server, folder):
    from safetensors.torch import load_file

    for file in fake.Path(folder).iterdir():
        server.tensors |= {name: x.float().numpy() for name, x in load_file(file).items()}
    return True


async def test_only_the_current_version_stays_in_the_shared_folder(tmp_path):
    (tmp_path / "version-0-mine").mkdir()
    server = await fake.start("vllm")
    async with Client("vllm", server.url) as client:
        for version in (1, 2):
            await client.send_weights(buckets(version), version=version, folder=tmp_path)
        assert sorted(path.name[:9] for path in tmp_path.iterdir()) == ["version-0", "version-2"]
        await server.kill()
        await server.start()
        await check_sampling(client, 2, 2)
    assert [path.name for path in tmp_path.iterdir()] == ["version-0-mine"]


@each_way
async def test_half_of_the_weights_are_noticed_and_not_sampled_from(engine, way):
    server = await fake.start(engine)
    async with Client(engine, server.url) as client:
        with pytest.raises(ServerError, match=f"^{server.url} does not have the trainer's model"):
            await client.send_weights([next(buckets(1))], version=1, probe=fake.probe(1), **way)
        assert server.label == "unchecked"
        with pytest.raises(NoServerError, match="does not have the trainer's model"):
            await check_sampling(client, 1, 1)
        await client.send_weights(buckets(1), version=1, probe=fake.probe(1), **way)
        await check_sampling(client, 1, 1)


@both
async def test_the_probe_names_the_server_with_another_model(engine):
    good, bad = await fake.start(engine), await fake.start(engine)
    async with Client(engine, [good.url, bad.url]) as client:
        gaps = await client.check(fake.probe(0))
        assert gaps == pytest.approx({good.url: 0, bad.url: 0}, abs=1e-9)
        bad.tensors, bad.cache = fake.weights(1), {}
        with pytest.raises(ServerError, match=f"^{bad.url} does not have the trainer's model"):
            await client.check(fake.probe(0))
        await check_sampling(client, 0, None)


@pytest.mark.parametrize(
    ("engine", "path", "status"),
    [
        ("vllm", "/update_weight_version", 200),
        ("vllm", "/pause", 400),
        ("vllm", "/reset_prefix_cache", 200),
        ("sglang", "/update_weights_from_disk", 400),
        ("sglang", "/flush_cache", 400),
        ("sglang", "/continue_generation", 400),
    ],
)
async def test_each_reply_of_an_update_is_checked(engine, path, status, tmp_path):
    async def refuse(request):
        return fake.refusal(status, "not now")

    good, bad = await fake.start(engine), await fake.start(engine)
    bad.faults[path] = refuse
    async with Client(engine, [good.url, bad.url]) as client:
        with pytest.raises(ServerError, match=f"^{bad.url} .*{path}.*not now"):
            await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)
        await check_sampling(client, 1, 1)
    assert [3, 4] not in bad.prompts


async def test_a_load_that_keeps_failing_is_given_up(tmp_path):
    async def crash(request):
        return web.Response(status=500, text="out of memory")

    server = await fake.start("vllm")
    server.faults[server.load_path] = crash
    async with Client("vllm", server.url, retries=1, patience=1) as client:
        with pytest.raises(NoServerError, match="out of memory"):
            await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)
    assert server.calls.count(server.load_path) == 3


async def test_a_server_that_dies_in_a_broadcast_joins_the_next_one():
    lost, other = await fake.start("sglang"), await fake.start("sglang")

    async def die(request):
        del lost.faults[request.path]
        await asyncio.shield(lost.kill())

    async with Client("sglang", [lost.url, other.url], timeout=20) as client:
        await client.send_weights(buckets(1), version=1)
        lost.faults["/update_weights_from_distributed"] = die
        await client.send_weights(buckets(2), version=2, probe=fake.probe(2))
        await check_sampling(client, 2, 2)
        await lost.start()
        lost.calls.clear()
        await fake.until(lambda: lost.calls.count("/server_info") == 2)
        await check_sampling(client, 2, 2)
        assert "/generate" not in lost.calls
        await client.send_weights(buckets(3), version=3, probe=fake.probe(3))
        assert other.calls.count("/init_weights_update_group") == 1
        await other.kill()
        await check_sampling(client, 3, 3)


@each_way
async def test_a_trainer_that_fails_in_mid_update_leaves_nothing_half_done_in_use(engine, way):
    def breaking():
        yield next(buckets(1))
        raise KeyError("the trainer failed")

    server = await fake.start(engine)
    async with Client(engine, server.url, patience=0.1) as client:
        with pytest.raises(KeyError):
            await client.send_weights(breaking(), version=1, **way)
        if way:
            assert not list(way["folder"].iterdir())
            await check_sampling(client, 0, None)
        else:
            with pytest.raises(NoServerError, match="'unchecked', and waits for version 1"):
                await check_sampling(client, 1, 1)
    async with Client(engine, server.url) as resumed:
        await resumed.send_weights(buckets(1), version=1, **way)
        await check_sampling(resumed, 1, 1)


@pytest.mark.parametrize(
    ("engine", "settings", "options", "error", "text"),
    [
        ("vllm", {"parallel_config": {}}, {}, ServerError, "through a folder"),
        ("sglang", {"dp_size": 2}, {}, ServerError, "Send them through a folder"),
        ("sglang", {}, {"version": -1}, ValueError, "version must be at least 0"),
        ("sglang", {}, {"probe": [1, 2]}, TypeError, "probe must be a Probe"),
        ("vllm", {}, {"folder": __file__}, NotADirectoryError, "test_clients_weights"),
    ],
)
async def test_the_buckets_are_drawn_to_their_end_after_a_failure(
    engine, settings, options, error, text
):
    source = buckets(1)
    async with Client(engine, (await fake.start(engine, **settings)).url) as client:
        with pytest.raises(error, match=text):
            await client.send_weights(source, **{"version": 1} | options)
    assert next(source, None) is None


async def test_bad_weights_never_reach_a_server(tmp_path):
    server = await fake.start("sglang")
    one = torch.ones(1)
    partial = fake.saved(tmp_path / "partial", 1)
    index = partial / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"x": "second.safetensors"}}), "utf-8-sig")
    async with Client("sglang", server.url) as client:
        for folder, text in [
            (tmp_path / "absent", "is not a folder"),
            (tmp_path, "holds no weights"),
            (partial, "lacks second.safetensors"),
        ]:
            with pytest.raises(FileNotFoundError, match=text):
                await client.load_weights(folder, version=1)
        index.write_text("[]")
        with pytest.raises(ValueError, match="is not an index of weights"):
            await client.load_weights(partial, version=1)
        for source, error, text in [
            ([], ValueError, "hold no tensor"),
            ([[("a", one), ("a", one)]], ValueError, "hold 'a' twice"),
            ({"a": one}.items(), TypeError, "a bucket must be"),
            ([{"a": [1.0]}], TypeError, "a bucket must be"),
        ]:
            with pytest.raises(error, match=text):
                await client.send_weights(source, version=1)
        await check_sampling(client, 0, None)
    assert "/pause_generation" not in server.calls


@both
async def test_another_ranks_client_waits_for_the_version_that_it_expects(
    engine, tmp_path, monkeypatch
):
    monkeypatch.setattr("rl_clients._pool._HEARTBEAT_SECONDS", 0.05)
    server = await fake.start(engine)
    async with Client(engine, server.url) as sender, Client(engine, server.url) as other:
        await other.expect_weights(version=1)
        step = asyncio.create_task(check_sampling(other, 1, 1))
        await fake.until(lambda: [3, 4] in server.prompts)
        await sender.load_weights(fake.saved(tmp_path / "1", 1), version=1)
        await step
        server.tensors, server.label, server.cache = fake.weights(0), "default", {}  # A restart.
        await check_sampling(other, 1, 1)
