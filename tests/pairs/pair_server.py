"""The stand-ins for vLLM and SGLang, for a model of any family."""

import base64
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
_SGLANG_UNSET = (
    *("speculative_algorithm", "preferred_sampling_params", "allow_auto_truncate"),
    *("enable_watermark", "enable_deterministic_inference"),
)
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


class AnySGLang(AnyServer):
    """The same model behind SGLang's routes."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.RequestHandlerClass = _SGLangHandler

    def reply(self, path, body):
        if path == "/generate":
            return self.answer(**body)
        if path == "/update_weights_from_disk":
            self.reload(body["model_path"])
        if path == "/load_lora_adapter":
            self.merge(Path(body["lora_path"]))
        if path == "/update_weight_version":
            self.label = body["new_version"]
        info = dict.fromkeys(_SGLANG_UNSET) | {f"{kind}_size": 1 for kind in ("tp", "dp", "pp")}
        info |= {f"speculative_accept_threshold_{kind}": 1 for kind in ("single", "acc")}
        info |= {"enable_return_routed_experts": bool(self.routed), "dtype": "float32"}
        info |= {"enable_lora": self.takes_adapters, "max_req_len": self.context}
        return info | {"success": True, "weight_version": self.label}

    @torch.no_grad()
    def answer(self, input_ids, sampling_params, **wants):
        option = sampling_params.get
        if "sampling_seed" not in sampling_params:  # the client's checks, and its probe
            logits = self.model(torch.tensor([input_ids])).logits[0]
            table = (logits / option("temperature", 1)).log_softmax(-1)
            if "token_ids_logprob" in wants:
                return {"error": {"message": f"valid range is [0, {table.shape[1]})"}}
            scores = [[table[at, token].item()] for at, token in enumerate(input_ids[1:])]
            best = [[value] for value in table[-1].topk(8).values.tolist()]
            meta = {"input_token_logprobs": [[None], *scores], "output_top_logprobs": [best]}
            return {"meta_info": meta}
        (choice,) = self.generate(
            *(input_ids, option("max_new_tokens"), max(0, option("top_k"))),
            *(option("sampling_seed"), option("temperature")),
            stop_token_ids=option("stop_token_ids"),
        )["choices"]
        tokens = choice["token_ids"]
        values = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        meta = {
            "finish_reason": {"type": choice["finish_reason"], "matched": tokens[-1]},
            "output_token_logprobs": [[value] for value in values],
            "output_token_sampling_logprobs": values,
            "output_token_sampling_mask": choice["sampling_mask"],
            "weight_versions": choice["weight_versions"],
        }
        if self.routed:
            experts = torch.stack(self.routed, 1).int().numpy()
            meta["routed_experts"] = base64.b64encode(experts.tobytes()).decode()
        return {"output_ids": tokens, "meta_info": meta}


class _SGLangHandler(megatron_server.Handler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with self.server.lock:
            reply = self.server.reply(self.path, body)
        self.send_response(400 if "error" in reply else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST
