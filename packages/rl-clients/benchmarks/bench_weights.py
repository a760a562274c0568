"""A whole weight update, beside the bare broadcast or the bare writing of the same tensors.

The server is another process with vLLM's routes, which receives the tensors and drops them.
"""

import asyncio
import multiprocessing
import os
import shutil
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import aiohttp
import torch
import torch.distributed as dist
from aiohttp import web
from bench_clients import replies
from safetensors.torch import save_file

from rl_clients import Client, write_weights
from rl_clients._server_side.rl_clients_vllm import WeightReceiver

# Buckets, the tensors in each, and the bytes of a tensor.
SIZES = [(1, 200, 2**12), (4, 500, 2**12), (4, 16, 2**20), (4, 1, 2**26)]


def bare_group(folder, rank):
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(seconds=60)
    return dist.ProcessGroupGloo(dist.FileStore(f"{folder}/store", 2), rank, 2, options)


def broadcast(group, tensors):
    for work in [group.broadcast([tensor]) for tensor in tensors]:
        work.wait()


def serve(listener, folder):
    fixed = replies(1)
    layout = {f"{kind}_parallel_size": 1 for kind in ("data", "tensor", "pipeline")}
    layout["worker_extension_cls"] = "rl_clients_vllm.WeightReceiver"
    fixed["/server_info"]["vllm_config"]["parallel_config"] = layout
    worker = WeightReceiver()
    worker.rank = 0
    bare = bare_group(folder, 1)

    async def handle(request):
        body = await request.json() if request.body_exists else {}
        if request.path == "/bare":
            for _ in range(body[0]):
                broadcast(bare, [torch.empty(body[2], dtype=torch.uint8) for _ in range(body[1])])
        elif request.path == "/update_weight_version":
            fixed["/weight_info"]["weight_version"] = body["new_version"]
        elif body.get("method") == "rl_join":
            worker.rl_join(**body["kwargs"])
        elif body.get("method") == "rl_receive":
            shapes = body["kwargs"]["shapes"]
            broadcast(worker._rl_group, [torch.empty(shape, dtype=torch.uint8) for shape in shapes])
        return web.json_response(fixed.get(request.path, {}))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, sock=listener, access_log=None, print=None, handle_signals=False)


async def compare(what, ours, bare):
    times = {ours: [], bare: []}
    for _ in range(4):
        for side, found in times.items():
            start = time.perf_counter()
            await side()
            found.append(1e3 * (time.perf_counter() - start))
    own, other = map(min, times.values())
    print(f"{what:<52}{own:8.1f} ms{other:8.1f} ms{other / own:7.2f}×", flush=True)


async def measure(client, session, group, folder, size):
    count, each, length = size
    buckets = [
        {f"{b}.{t}": torch.ones(length, dtype=torch.uint8) for t in range(each)}
        for b in range(count)
    ]

    def send_all():
        for bucket in buckets:
            broadcast(group, bucket.values())

    async def bare_broadcast():
        await asyncio.gather(session.post("/bare", json=size), asyncio.to_thread(send_all))

    async def write():
        shutil.rmtree(write_weights(buckets, folder, version=1))

    async def bare_write():
        (new := Path(folder, "bare")).mkdir()
        for number, bucket in enumerate(buckets):
            save_file(bucket, new / f"{number}.safetensors")
        shutil.rmtree(new)

    what = f"{count * each:,} tensors of {length // 1024:,} KiB"
    await compare(
        f"{what}, beside gloo", lambda: client.send_weights(buckets, version=1), bare_broadcast
    )
    await compare(f"{what}, beside save_file", write, bare_write)


async def measure_all(url, folder):
    group = bare_group(folder, 0)
    async with Client("vllm", url) as client, aiohttp.ClientSession(url) as session:
        for size in SIZES:
            await measure(client, session, group, folder, size)


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listener, folder))
        server.start()
        try:
            asyncio.run(measure_all(f"http://127.0.0.1:{listener.getsockname()[1]}", folder))
        finally:
            server.kill()
            server.join()


if __name__ == "__main__":
    main()
