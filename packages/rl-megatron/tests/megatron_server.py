"""A server with vLLM's routes around a transformers model, and a run that can use it."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from megatron_fixtures import add_tokenizer, make_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

WORDS = 12
CONFIG = """
model = "model"
out = "out"
steps = 3
temperature = 0.7
exact_chunk = 2
optimizer.lr = 2e-3
data = { prompts = "prompts.jsonl", reward = "rewards.py:echoes" }
sampling = { prompts_per_step = 2, group_size = 4, max_new_tokens = 4 }
"""
REWARD = """
import threading

def echoes(response, label):
    assert threading.current_thread() is threading.main_thread()
    return response.split().count(label) + len(response) / 100
"""


def write_run(folder):
    """Everything that `train run.toml` needs."""
    shape = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    plain = {"tie_word_embeddings": False, "rope_parameters": None}
    add_tokenizer(make_model(folder / "model", "llama", vocab_size=WORDS, **shape | plain), WORDS)
    rows = [{"prompt": f"w3 w{word}", "label": f"w{word}"} for word in range(5, WORDS)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARD)
    (folder / "run.toml").write_text(CONFIG)
    return folder / "run.toml"


def settings(**values):
    """`--set` flags. A double underscore in a name stands for a dot."""
    pairs = (f"{key.replace('__', '.')}={json.dumps(value)}" for key, value in values.items())
    return [word for pair in pairs for word in ("--set", pair)]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Server(ThreadingHTTPServer):
    """`dies_at` is the version at whose first request it goes away for good."""

    request_queue_size = 64
    routed = ()  # each layer's experts in the last pass, if it reports them

    def __init__(self, model, dies_at=None, key=None, port=0):
        self.model, self.lock = self.load(model), threading.Lock()
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.takes_adapters, self.receiver, self.paths = False, None, []
        self.base = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self.label, self.dies_at, self.key, self.is_dead = "default", dies_at, key, False
        self.requests, self.returns_kept_ids, self.skips = [], False, ()
        self.nan_at = None
        self.context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 4096)
        self.dtype = "torch.float32"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def load(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder)

    def reload(self, weights):
        for file in weights.iterdir():
            tensors = {k: v for k, v in load_file(file).items() if k not in self.skips}
            self.model.load_state_dict(tensors, strict=False)

    def route_otherwise(self):
        """While it draws, a mixture takes its worst experts, so only a replay can agree with it."""
        self.routed = [None] * len(self.model.model.layers)

        def route(layer, logits, best):
            self.routed[layer] = chosen = (-logits).topk(best.shape[1]).indices
            return logits, logits.gather(1, chosen).softmax(1), chosen

        for at, layer in enumerate(self.model.model.layers):
            layer.mlp.gate.register_forward_hook(
                lambda _, __, out, at=at: route(at, *out[::2]) if self.is_drawing else out
            )

    def reply(self, path, body):
        self.paths.append(body.get("method", path))
        if path == "/v1/load_lora_adapter":
            self.merge(Path(body["lora_path"]))
        if path == "/collective_rpc" and body["method"] != "reload_weights":
            return self.receiver(body["method"], body["kwargs"])
        if path == "/inference/v1/generate":
            if "seed" in body["sampling_params"]:
                assert ("model" in body) == ("/v1/load_lora_adapter" in self.paths)
            return self.generate(body["token_ids"], **body["sampling_params"])
        if path == "/update_weight_version":
            self.label = body["new_version"]
        if path == "/collective_rpc":
            self.reload(Path(body["kwargs"]["weights_path"]))
        model = {"logprobs_mode": "processed_logprobs", "logits_processors": None}
        model |= {"skip_tokenizer_init": False, "return_sampling_mask": self.returns_kept_ids}
        model |= {"max_model_len": self.context, "dtype": self.dtype}
        config = {"model_config": model, "speculative_config": None, "watermark_config": None}
        config["aux_output_config"] = {"enable_return_routed_experts": bool(self.routed)}
        config["lora_config"] = {} if self.takes_adapters else None
        sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor", "pipeline", "data")}
        extension = "rl_clients_vllm.WeightReceiver" if self.receiver else ""
        config["parallel_config"] = sizes | {"worker_extension_cls": extension}
        return {"weight_version": self.label, "vllm_config": config}

    def merge(self, adapter):
        config = json.loads((adapter / "adapter_config.json").read_text())
        tensors, merged = load_file(adapter / "adapter_model.safetensors"), dict(self.base)
        for name in (name for name in tensors if "lora_A" in name):
            change = tensors[name.replace("lora_A", "lora_B")].float() @ tensors[name].float()
            own = name.removeprefix("base_model.model.").replace(".lora_A", "")
            merged[own] = merged[own] + change * config["lora_alpha"] / config["r"]
        self.model.load_state_dict(merged)

    @torch.no_grad()
    def generate(self, prompt, max_tokens, top_k, seed=None, temperature=1.0, **more):
        self.is_drawing = seed is not None
        if seed is None:
            table = self.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
            rows = [{str(t): {"logprob": table[i, t].item()}} for i, t in enumerate(prompt[1:])]
            return {"prompt_logprobs": [None, *rows]}
        self.is_dead |= self.label == str(self.dies_at)
        self.requests.append((int(self.label), prompt[-1], temperature))
        tokens, entries, kept, random = [], [], [], torch.Generator().manual_seed(seed)
        while len(tokens) < max_tokens and not set(tokens) & set(more["stop_token_ids"]):
            logits = self.model(torch.tensor([prompt + tokens])).logits[0, -1]
            best, ids = (logits / (temperature or 1)).topk(min(top_k or len(logits), len(logits)))
            at = torch.multinomial(best.softmax(0), 1, generator=random).item() * bool(temperature)
            tokens.append(ids[at].item())
            entries.append({"logprob": best.log_softmax(0)[at].item()})
            kept.append(ids.tolist())
        if self.label == str(self.nan_at):
            entries[-1]["logprob"] = -9999.0  # what vLLM sends for a NaN
        choice = {"token_ids": tokens, "logprobs": {"content": entries}, "stop_reason": None}
        choice["finish_reason"] = "stop" if tokens[-1] in more["stop_token_ids"] else "length"
        choice["sampling_mask"] = kept if self.returns_kept_ids else None
        if self.routed:
            np.save(file := io.BytesIO(), torch.stack(self.routed, 1).numpy())
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        return {"choices": [choice | {"weight_versions": [{"version": self.label}]}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.send_error(401)
        with server.lock:
            reply = server.is_dead or server.reply(self.path, json.loads(body or "{}"))
        if not server.is_dead:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
