"""vLLM and SGLang in small, on loopback, with their traps. The slow tests check the replies.

The model is a table of logits for the next token given the last, made of two tensors. A prompt
that is in the prefix cache keeps the table that it first met.
"""

import asyncio
import base64
import contextlib
import io
from datetime import timedelta
from pathlib import Path

import numpy as np
from aiohttp import web
from safetensors.numpy import load_file, save_file

from rl_clients import Probe

VOCABULARY, END, CONTEXT, LAYERS, EXPERTS_PER_TOKEN = 16, 2, 64, 3, 2
ENGINES = ("vllm", "sglang")


def weights(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=(VOCABULARY, 2)).astype("f4") for name in ("embed", "head")}


def saved(folder, seed, names=("embed", "head")):
    folder.mkdir(parents=True)
    save_file({name: weights(seed)[name] for name in names}, folder / "model.safetensors")
    return folder


def adapter(folder, seed):
    """Its tensors are added to those of `weights(0)`, which makes them those of `weights(seed)`."""
    folder.mkdir(parents=True)
    change = {name: values - weights(0)[name] for name, values in weights(seed).items()}
    save_file(change, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    return folder


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits)


def scores(tensors, prompt, tokens, temperature=1.0, kept=None):
    logits = tensors["embed"].astype("f8") @ tensors["head"].T / temperature
    kept = kept or [list(range(VOCABULARY))] * len(tokens)
    steps = zip([prompt[-1], *tokens], tokens, kept, strict=False)
    return [float(log_softmax(logits[last, ids])[ids.index(token)]) for last, token, ids in steps]


def probe(seed):
    tokens = list(range(VOCABULARY))
    return Probe(tokens, scores(weights(seed), tokens[:1], tokens[1:]), tolerance=1e-4)


def routing(tokens):
    return np.add.outer(tokens[:-1], np.arange(LAYERS * EXPERTS_PER_TOKEN).reshape(LAYERS, -1))


def for_json(log_prob):
    """As vLLM sends it."""
    return log_prob if log_prob > -9999 else -9999.0


def refusal(status, message):
    return web.json_response({"success": False, "message": message}, status=status)


class FakeServer:
    """Starts with `weights(0)`. `faults` maps a path to an async function that may answer first."""

    cleanup: contextlib.AsyncExitStack

    def __init__(self, api_key=None, admin_key=None, seconds_a_token=0, **settings):
        self.api_key, self.admin_key, self.seconds_a_token = api_key, admin_key, seconds_a_token
        self.settings = self.defaults | settings
        self.port, self.runner = 0, None
        self.calls, self.prompts, self.faults, self.most_running = [], [], {}, 0

    async def start(self, seed=0):
        self.tensors, self.label, self.cache = weights(seed), "default", {}
        self.running, self.aborts, self.groups, self.session = 0, 0, {}, False
        self.adapters, self.is_asleep = {}, False
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self.runner = web.ServerRunner(
            web.Server(self.handle, handler_cancellation=True, access_log=None),
            shutdown_timeout=0.01,
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.cleanup.push_async_callback(self.kill)
        return self

    async def kill(self):
        runner, self.runner, self.groups = self.runner, None, {}
        if runner is not None:
            for connection in runner.server.connections:
                connection.force_close()
            await runner.cleanup()

    async def handle(self, request):
        self.calls.append(request.path)
        key = self.key_for(request.path)
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path in self.faults and (reply := await self.faults[request.path](request)):
            return reply
        route = getattr(self, "on" + request.path.replace("/", "_"), None)
        if route is None:
            return web.json_response({"detail": "Not Found"}, status=404)
        reply = await route(**(await request.json() if request.body_exists else {}))
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    async def sample(self, prompt, limit, seed, temperature, top_p, top_k, stop, end_ids, lora):
        """Return the tokens, their kept ids, the tensors used, the spans, and why it ended."""
        await self.unpaused.wait()
        self.prompts.append(prompt)
        tensors = self.cache.setdefault(tuple(prompt), self.adapted(lora))
        rng, aborts = np.random.default_rng(seed), self.aborts
        tokens, kept, spans, finish = [], [], [], None
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            while finish is None:
                logits = tensors["embed"][(prompt + tokens)[-1]].astype("f8") @ tensors["head"].T
                chances = np.exp(log_softmax(logits / (temperature or 1)))
                ids = np.argsort(-chances)[: top_k if temperature else 1]
                ids = ids[np.cumsum(chances[ids]) - chances[ids] < top_p]
                tokens.append(int(rng.choice(ids, p=chances[ids] / chances[ids].sum())))
                kept.append(ids.tolist())
                if not spans or spans[-1]["version"] != self.label:
                    spans.append({"version": self.label, "start": len(tokens) - 1})
                spans[-1]["end"] = len(tokens)
                await asyncio.sleep(self.seconds_a_token)
                text = " ".join(f"w{token}" for token in tokens)
                if self.aborts != aborts:
                    finish = ("abort", None)
                elif tokens[-1] in (END, *end_ids):
                    finish = ("stop", tokens[-1])
                elif found := [string for string in stop if string in text]:
                    finish = ("stop", found[0])
                elif len(tokens) >= min(limit, self.settings[self.context_key] - len(prompt)):
                    finish = ("length", None)
        finally:
            self.running -= 1
        return tokens, kept, tensors, spans, finish

    def adapted(self, name):
        change = self.adapters[name] if name else {}
        return {key: values + change.get(key, 0) for key, values in self.tensors.items()}

    async def on_load_lora_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            return refusal(400, "it is already loaded")
        self.adapters[lora_name] = load_file(Path(lora_path) / "adapter_model.safetensors")
        return {"success": True}

    async def on_unload_lora_adapter(self, lora_name):
        return {"success": True} if self.adapters.pop(lora_name, None) else refusal(404, "unknown")

    async def receive(self, group_name, names, dtypes, shapes):
        import torch

        if not self.session or group_name not in self.groups:
            return refusal(400, "no session or no group")
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            await asyncio.to_thread(self.groups[group_name].broadcast([tensor]).wait)
            self.tensors = self.tensors | {name: tensor.float().numpy()}
        return {"success": True}

    def stop_sampling(self):
        self.unpaused.clear()
        self.aborts += 1

    def read(self, folder):
        files = sorted(Path(folder).glob("*.safetensors"))
        for file in files:  # Whatever the folder lacks stays as it was.
            self.tensors = self.tensors | load_file(file)
        return bool(files)

    async def on_update_weight_version(self, new_version, abort_all_requests=None):
        self.label = new_version
        return {"success": True, "new_version": new_version}


class FakeVLLM(FakeServer):
    generate_path, load_path = "/inference/v1/generate", "/collective_rpc"
    flush_path, context_key = "/reset_prefix_cache", "max_model_len"
    defaults = {  # noqa: RUF012
        "max_model_len": CONTEXT,
        "dtype": "torch.float32",
        "logprobs_mode": "processed_logprobs",
        "logits_processors": None,
        "return_sampling_mask": False,
        "skip_tokenizer_init": False,
        "enable_return_routed_experts": False,
        "speculative_config": None,
        "watermark_config": None,
        "lora_config": None,
        "parallel_config": {
            "worker_extension_cls": "rl_clients_vllm.WeightReceiver",
            "tensor_parallel_size": 1,
            "pipeline_parallel_size": 1,
            "data_parallel_size": 1,
        },
    }
    on_v1_load_lora_adapter = FakeServer.on_load_lora_adapter
    on_v1_unload_lora_adapter = FakeServer.on_unload_lora_adapter

    def key_for(self, path):
        return self.api_key if path == self.generate_path else None

    async def on_health(self):
        return web.Response()

    async def on_weight_info(self):
        return {"weight_version": self.label}

    async def on_server_info(self):
        model = dict(self.settings)
        config = {name: model.pop(name) for name in self.settings if name.endswith("_config")}
        experts = {"enable_return_routed_experts": model.pop("enable_return_routed_experts")}
        return {"vllm_config": config | {"model_config": model, "aux_output_config": experts}}

    async def on_inference_v1_generate(self, token_ids, sampling_params, model=None):
        if model and model not in self.adapters:
            return refusal(404, "the model does not exist")
        option, masks = sampling_params.get, self.settings["return_sampling_mask"]
        temperature, top_k = option("temperature", 1.0), option("top_k") or None
        if max(token_ids) >= VOCABULARY or len(token_ids) >= CONTEXT:
            return web.json_response({"error": {"message": "bad prompt"}}, status=400)
        if masks and not (temperature and top_k):
            return web.json_response({"error": {"message": "replay needs top_k"}}, status=400)
        tokens, kept, tensors, spans, (finish, matched) = await self.sample(
            *(token_ids, option("max_tokens"), option("seed"), temperature, option("top_p", 1)),
            *(top_k, option("stop", []), option("stop_token_ids", []), model),
        )
        values = scores(tensors, token_ids, tokens, temperature or 1, kept if top_k else None)
        choice = {
            "token_ids": tokens,
            "logprobs": {"content": [{"logprob": for_json(value)} for value in values]},
            "finish_reason": finish,
            "stop_reason": None if matched == END else matched,
            "sampling_mask": kept if masks else None,
            "weight_versions": spans,
            "routed_experts": None,
        }
        if option("logprobs") is None:
            choice["logprobs"] = None
        if self.settings["enable_return_routed_experts"]:
            np.save(file := io.BytesIO(), routing(token_ids + tokens).astype("u1"))
            choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        rows = None
        if option("prompt_logprobs") is not None:
            pairs = zip(
                token_ids[1:],
                scores(self.adapted(model), token_ids[:1], token_ids[1:]),
                strict=True,
            )
            rows = [None, *({str(token): {"logprob": value}} for token, value in pairs)]
        return {"choices": [choice], "prompt_logprobs": rows}

    async def on_pause(self):
        self.stop_sampling()
        return {"status": "paused"}

    async def on_collective_rpc(self, method, kwargs):
        if method == "rl_receive":
            return await self.receive(**kwargs)
        if method == "rl_join":
            name, _ = kwargs.pop("group_name"), kwargs.pop("seconds")
            self.groups[name] = await asyncio.to_thread(join, name, **kwargs)
        elif method == "rl_leave":
            self.groups.pop(kwargs["group_name"], None)
        elif method in ("rl_begin", "rl_end"):
            self.session = method == "rl_begin"
        elif method != "reload_weights" or not self.read(kwargs["weights_path"]):
            return web.json_response({"error": {"message": "no weights"}}, status=500)
        return {"results": [None]}

    async def on_sleep(self):
        self.stop_sampling()
        self.is_asleep = True
        return {"status": "sleeping", "level": 1}

    async def on_wake_up(self):
        self.is_asleep = False
        self.unpaused.set()
        return {"status": "awake"}

    async def on_reset_prefix_cache(self):
        self.cache.clear()
        return {"success": True}

    async def on_resume(self):
        self.unpaused.set()
        return {"status": "resumed"}


class FakeSGLang(FakeServer):
    generate_path, load_path, flush_path = "/generate", "/update_weights_from_disk", "/flush_cache"
    original_log_probs, context_key = False, "max_req_len"
    defaults = {  # noqa: RUF012
        "dtype": "float32",
        "preferred_sampling_params": None,
        "allow_auto_truncate": False,
        "enable_watermark": False,
        "enable_deterministic_inference": False,
        "enable_return_routed_experts": False,
        "speculative_algorithm": None,
        "speculative_accept_threshold_single": 1.0,
        "speculative_accept_threshold_acc": 1.0,
        "max_req_len": CONTEXT,
        "tp_size": 1,
        "pp_size": 1,
        "dp_size": 1,
    }

    def key_for(self, path):
        if path in ("/generate", "/model_info", "/server_info"):
            return self.api_key
        return None if path == "/ready" else self.admin_key

    async def on_ready(self):
        return web.Response(status=200 if self.unpaused.is_set() else 503)

    async def on_model_info(self):
        return {"weight_version": self.label}

    async def on_server_info(self):
        return self.settings

    async def on_generate(self, input_ids, sampling_params, **wants):
        option = sampling_params.get
        limit, temperature, top_k = option("max_new_tokens"), option("temperature"), option("top_k")
        if max(wants.get("token_ids_logprob", [0])) >= VOCABULARY:
            message = f"an id is out of the vocabulary; valid range is [0, {VOCABULARY})."
            return web.json_response({"error": {"message": message}}, status=400)
        if "lora_path" in wants and wants["lora_path"] not in self.adapters:
            return refusal(400, "the adapter has never been loaded")
        if max(input_ids) >= VOCABULARY:
            await asyncio.shield(self.kill())
        if wants.get("return_sampling_mask") and top_k > 4096:
            return web.json_response({"error": {"message": "top_k is too high"}}, status=400)
        if len(input_ids) + limit > self.settings["max_req_len"]:
            return web.json_response({"error": {"message": "bad prompt"}}, status=400)
        tokens, kept, tensors, spans, (finish, matched) = await self.sample(
            *(input_ids, limit, option("sampling_seed"), temperature, option("top_p", 1)),
            *(None if top_k == -1 else top_k, option("stop", []), option("stop_token_ids", [])),
            wants.get("lora_path"),
        )
        shown = 1 if self.original_log_probs else temperature or 1

        def rows(prompt, tokens, temperature=shown):
            values = scores(tensors, prompt, tokens, temperature)
            return [[value, token, None] for value, token in zip(values, tokens, strict=True)]

        meta = {
            "finish_reason": {"type": finish} | ({"matched": matched} if finish == "stop" else {}),
            "output_token_logprobs": rows(input_ids, tokens),
            "weight_versions": spans,
        }
        if wants.get("return_sampling_mask"):
            meta["output_token_sampling_mask"] = kept
            values = scores(tensors, input_ids, tokens, temperature, kept)
            meta["output_token_sampling_logprobs"] = values
        if wants.get("logprob_start_len") == 0:
            first = [None, input_ids[0], None]
            meta["input_token_logprobs"] = [first, *rows(input_ids[:1], input_ids[1:], 1)]
        if count := wants.get("top_logprobs_num"):
            meta["output_top_logprobs"] = [[rows(input_ids, [t])[0] for t in kept[0][:count]]]
        if wants.get("return_routed_experts"):
            raw = routing(input_ids + tokens).astype("i4").tobytes()
            meta["routed_experts"] = base64.b64encode(raw).decode()
        return {"output_ids": tokens, "meta_info": meta}

    async def on_pause_generation(self, mode):
        self.stop_sampling()
        return {"status": "ok"}

    async def on_continue_generation(self):
        self.unpaused.set()
        return {"status": "ok"}

    async def on_flush_cache(self):
        self.cache.clear()
        return web.Response(text="Cache flushed.")

    async def on_update_weights_from_disk(self, model_path, flush_cache):
        return {"success": True} if self.read(model_path) else refusal(400, "no weights")

    async def on_begin_weight_update(self):
        was_open, self.session = self.session, True
        return refusal(400, "a session is already open") if was_open else {"success": True}

    async def on_end_weight_update(self):
        was_open, self.session = self.session, False
        return {"success": True} if was_open else refusal(400, "no session is open")

    async def on_init_weights_update_group(self, group_name, **invitation):
        self.groups[group_name] = await asyncio.to_thread(join, group_name, **invitation)
        return {"success": True}

    async def on_destroy_weights_update_group(self, group_name):
        return {"success": True} if self.groups.pop(group_name, None) else refusal(400, "no group")

    async def on_update_weights_from_distributed(self, flush_cache, **description):
        return await self.receive(**description)

    async def on_release_memory_occupation(self):
        self.is_asleep = True

    async def on_resume_memory_occupation(self):
        self.is_asleep = False


def join(name, master_address, master_port, rank_offset, world_size, backend):
    """Join through torch's own helper, as SGLang does, and take the group out of torch's tables."""
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    timeout = timedelta(seconds=20)
    store = dist.TCPStore(master_address, master_port, world_size, timeout=timeout)
    store = dist.PrefixStore(name, store)
    group, _ = c10d._new_process_group_helper(
        world_size, rank_offset, [], dist.Backend(backend), store, name, timeout=timeout
    )
    for table in (c10d._world.pg_map, c10d._world.pg_names, c10d._world.pg_backend_config):
        del table[group]
    c10d._world.tags_to_pg[c10d._world.pg_to_tag.pop(group)].remove(group)
    c10d._world.tags_to_pg[""].remove(group)
    c10d._unregister_process_group(name)
    return group


async def start(engine, **options):
    return await {"vllm": FakeVLLM, "sglang": FakeSGLang}[engine](**options).start()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)
