"""SGLang's routes."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_clients._engine import ADAPTER, UNCHECKED, Engine, unless_refused
from rl_clients._errors import ServerError
from rl_clients._messages import Answer, Request

if TYPE_CHECKING:
    from rl_clients._stream import Action

_GROUP_ROUTES = {
    "join": "/init_weights_update_group",
    "receive": "/update_weights_from_distributed",
    "leave": "/destroy_weights_update_group",
}


class SGLang(Engine):
    needs = "SGLang 1.0, at its own address and not a router's"
    context_flags = "--context-length or --max-total-tokens"

    _vocabulary = 0
    _seeds_top_k = True

    async def label(self) -> str | None:
        label = (await self.http.ping("/model_info"))["weight_version"]
        if label != UNCHECKED:  # Else it may be paused, which it reports as not ready.
            await self.http.ping("/ready")
        return label

    async def read_settings(self) -> None:
        info = await self.http.call("/server_info", method="GET")
        speculates = info["speculative_algorithm"] is not None
        thresholds = (info[f"speculative_accept_threshold_{kind}"] for kind in ("single", "acc"))
        self.refuse(
            {
                "--preferred-sampling-params changes requests": info["preferred_sampling_params"],
                "--allow-auto-truncate cuts prompts short": info["allow_auto_truncate"],
                "--enable-watermark changes the distribution": info["enable_watermark"],
                "an acceptance threshold below 1 changes the distribution": speculates
                and min(thresholds) < 1,
                "speculative decoding ignores seeds without --enable-deterministic-inference": (
                    speculates and not info["enable_deterministic_inference"]
                ),
                "routed experts need --enable-return-routed-experts": (
                    self.required.experts_per_token and not info["enable_return_routed_experts"]
                ),
            }
        )
        # A seed moves top-k from FlashInfer's kernel to a sort of the whole vocabulary. That buys
        # nothing unless the logits repeat too, and on a GPU they depend on the rest of the batch.
        has_fast_top_k = info.get("sampling_backend") == "flashinfer"
        self._seeds_top_k = info["enable_deterministic_inference"] or not has_fast_top_k
        self.takes_adapters = bool(info.get("enable_lora"))
        # The lesser of its context and its KV cache. Its dtype "auto" never means float32.
        self.check_model(info["max_req_len"], info.get("dtype"))
        self._stream_ranks = info["tp_size"]
        is_plain = info["dp_size"] == info["pp_size"] == 1
        self._why_no_stream = (
            None if is_plain else "it has data-parallel replicas or pipeline stages"
        )

    async def check_sampling(self) -> None:
        self._vocabulary = await self._find_vocabulary()
        # The variable is not among the settings that it reports. Halving the temperature
        # doubles the distance between two log-probabilities, unless they ignore it.
        plain, halved = [await self._spread(temperature) for temperature in (1.0, 0.5)]
        self.refuse(
            {
                "its log-probabilities ignore the temperature, so start it without "
                "SGLANG_RETURN_ORIGINAL_LOGPROB": halved < 1.5 * plain
            }
        )

    async def _find_vocabulary(self) -> int:
        """SGLang states its size only when it refuses to score an id beyond it."""
        body = {"input_ids": [0], "return_logprob": True, "token_ids_logprob": [2**31 - 1]}
        try:
            await self.http.call("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
        except ServerError as error:
            if found := re.search(r"valid range is \[0, (\d+)\)", str(error)):
                return int(found[1])
            raise
        raise ValueError("it scored an id beyond any vocabulary")

    async def _spread(self, temperature: float) -> float:
        sampling = {"max_new_tokens": 1, "temperature": temperature}
        reply = await self._generate([0], sampling, top_logprobs_num=8)
        (best,) = reply["meta_info"]["output_top_logprobs"]
        values = [entry[0] for entry in best if entry[0] is not None]
        return max(values) - min(values)

    async def generate(self, request: Request) -> Answer:
        sampling = {
            "max_new_tokens": self.token_limit(request),
            "sampling_seed": request.seed if self._seeds_top_k or not request.top_k else None,
            "temperature": request.temperature,
            "top_p": request.top_p,
            # It refuses a top_k above --sampling-mask-max-tokens, however small the vocabulary.
            "top_k": min(request.top_k, self._vocabulary) if request.top_k else -1,
            "stop": request.stop,
            "stop_token_ids": request.end_ids,
            "skip_special_tokens": False,
        }
        reply = await self._generate(
            request.prompt,
            sampling,
            return_sampling_mask=bool(request.top_k),
            return_routed_experts=bool(self.required.experts_per_token),
        )
        tokens = reply["output_ids"]
        meta = reply["meta_info"]
        finish = meta["finish_reason"]
        stop_reason = self.stop_reason(finish["type"], finish.get("matched"))
        log_probs = [row[0] for row in meta["output_token_logprobs"]]
        kept_ids = experts = None
        if request.top_k:  # The usual ones are from before top-k and top-p.
            log_probs = meta["output_token_sampling_logprobs"]
            kept_ids = meta["output_token_sampling_mask"]
        if self.required.experts_per_token:
            rows = len(request.prompt) + len(tokens) - 1
            experts = _experts(meta["routed_experts"], rows, self.required.experts_per_token)
        version = self.one_version(meta["weight_versions"])
        return Answer(tokens, log_probs, kept_ids, stop_reason, version, experts)

    async def score(self, tokens: Sequence[int]) -> list[float]:
        sampling = {"max_new_tokens": 1, "temperature": 1.0}
        reply = await self._generate(tokens, sampling, logprob_start_len=0)
        return [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]

    async def _generate(self, tokens: Sequence[int], sampling: dict[str, Any], **more: Any) -> Any:
        if max(tokens) >= self._vocabulary:  # It would crash, and so would each server tried next.
            raise ServerError(
                f"{self.url} has a model with {self._vocabulary} tokens, so no id {max(tokens)}"
            )
        body = {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True}
        if self.uses_adapter:
            body["lora_path"] = ADAPTER
        return await self.http.call("/generate", body | more)

    async def set_label(self, label: str) -> None:
        body = {"new_version": label, "abort_all_requests": False}
        await self.http.control("/update_weight_version", body)

    async def pause(self) -> None:
        await self.http.control("/pause_generation", {"mode": "abort"})
        self._is_receiving = False
        with unless_refused():  # A trainer that died in mid-update has left one open.
            await self.http.control("/end_weight_update", {})

    async def load(self, folder: Path) -> None:
        body = {"model_path": str(folder), "flush_cache": False}
        await self.http.control("/update_weights_from_disk", body)

    async def load_adapter(self, folder: Path) -> None:
        name = {"lora_name": ADAPTER}
        with unless_refused():
            await self.http.control("/unload_lora_adapter", name)
        await self.http.control("/load_lora_adapter", name | {"lora_path": str(folder)})

    async def nccl_settings(self) -> Mapping[str, Any]:
        info = await self.http.call("/server_info", method="GET")
        return info.get("extra_metric_labels") or {}  # See `rl_clients_sglang`.

    async def _begin_receiving(self) -> None:
        await self.http.control("/begin_weight_update", {})

    async def _ask_group(self, action: "Action", body: dict[str, Any], seconds: float) -> None:
        more = {"flush_cache": False} if action == "receive" else {}
        await self.http.control(_GROUP_ROUTES[action], body | more, seconds)

    async def resume(self) -> None:
        if self._is_receiving:
            await self.http.control("/end_weight_update", {})
        await self.http.control("/flush_cache")
        await self.http.control("/continue_generation", {})

    async def sleep(self) -> None:
        await self.pause()  # A request that came meanwhile would crash it.
        await self.http.control("/release_memory_occupation", {})

    async def wake(self) -> None:
        await self.http.control("/resume_memory_occupation", {})
        await self.http.control("/continue_generation", {})


def _experts(encoded: str, rows: int, per_token: int) -> Any:
    import numpy as np

    return np.frombuffer(bytearray(base64.b64decode(encoded)), np.int32).reshape(
        rows, -1, per_token
    )
