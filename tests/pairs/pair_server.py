"""The stand-in for vLLM, for a model of any family and every way of sending it weights."""

import functools
import json
import sys
import threading
from pathlib import Path

import megatron_server
import torch
import transformers
from megatron_published import stored_tensors

from rl_clients._server_side.rl_clients_vllm import WeightReceiver

_OF_A_BUCKET = ("names", "dtypes", "shapes")
_LOADING = threading.Lock()  # `from_pretrained` patches torch while it runs
# For `sampling.server_python`. A real stand-in would spend seconds on importing torch in each run,
# so this passes its connections on to one in the tests' process.
_FORWARDER = f"""#!{sys.executable} -IS
import asyncio, sys

def port(flag):
    return int(sys.argv[sys.argv.index(flag) + 1])

async def copy(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
    writer.close()

async def forward(reader, writer):
    answers, requests = await asyncio.open_connection("127.0.0.1", port("--forward-to"))
    await asyncio.gather(copy(reader, requests), copy(answers, writer))

async def main():
    await (await asyncio.start_server(forward, "127.0.0.1", port("--port"))).serve_forever()

asyncio.run(main())
"""


def write_forwarder(path):
    path.write_text(_FORWARDER)
    path.chmod(0o755)


class AnyServer(megatron_server.Server, WeightReceiver):
    rank = 0  # as a worker that receives a stream

    def __init__(self, folder, *, takes_adapters, returns_kept_ids):
        self.folder = folder
        super().__init__(folder)
        self.takes_adapters = takes_adapters
        self.returns_kept_ids = returns_kept_ids
        self.receiver = self.receive
        self.received = {}

    def load(self, folder, changes=()):
        """Through `from_pretrained`, since many families' files have other names than the model."""
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        config = transformers.AutoConfig.from_pretrained(folder)
        tensors = stored_tensors(folder) | dict(changes)
        kind = getattr(transformers, name)
        with _LOADING:
            model = kind.from_pretrained(None, config=config, state_dict=tensors, dtype="float32")
        experts = [module for path, module in model.named_modules() if path.endswith(".experts")]
        self.routed = [None] * len(experts)
        for at, module in enumerate(experts):
            module.register_forward_pre_hook(functools.partial(self.note_routing, at))
        return model

    def note_routing(self, at, _, inputs):
        self.routed[at] = inputs[1]

    def reload(self, weights):
        self.model = self.load(self.folder, stored_tensors(Path(weights)))

    def receive(self, method, arguments):
        if method in ("rl_join", "rl_leave"):
            getattr(self, method)(**arguments)
        if method == "rl_receive":
            for name, dtype, shape in zip(*map(arguments.get, _OF_A_BUCKET), strict=True):
                self.received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
                self._rl_group.broadcast([self.received[name]]).wait()
        if method == "rl_end":
            self.model = self.load(self.folder, self.received)
        return {}
