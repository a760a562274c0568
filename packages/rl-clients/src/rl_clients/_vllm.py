"""vLLM's routes."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_clients._engine import ADAPTER, Engine, unless_refused
from rl_clients._errors import ServerError
from rl_clients._messages import Answer, Request

if TYPE_CHECKING:
    from rl_clients._stream import Action


class VLLM(Engine):
    needs = (
        "vLLM 0.32, started with VLLM_SERVER_DEV_MODE=1 and --enable-scale-out, and for an adapter "
        "with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    )
    context_flags = "--max-model-len"

    _returns_kept_ids = False
    _has_tokenizer = False

    async def label(self) -> str | None:
        await self.http.ping("/health")
        return (await self.http.ping("/weight_info"))["weight_version"]

    async def read_settings(self) -> None:
        info = await self.http.call("/server_info?config_format=json", method="GET")
        config = info["vllm_config"]
        model = config["model_config"]
        speculation = config["speculative_config"] or {}
        self.refuse(
            {
                "its log-probabilities are not those that it samples from, so start it with "
                "--logprobs-mode processed_logprobs": model["logprobs_mode"]
                != "processed_logprobs",
                "--logits-processors changes the distribution": model["logits_processors"],
                "its watermark changes the distribution": config["watermark_config"],
                "synthetic acceptance of draft tokens changes the distribution": (
                    speculation.get("rejection_sample_method") == "synthetic"
                ),
                "routed experts need --enable-return-routed-experts": (
                    self.required.experts_per_token
                    and not config["aux_output_config"]["enable_return_routed_experts"]
                ),
            }
        )
        self.takes_adapters = config.get("lora_config") is not None
        self._read_layout(config.get("parallel_config") or {})
        self.check_model(model.get("max_model_len"), model.get("dtype"))
        self._returns_kept_ids = model["return_sampling_mask"]
        self._has_tokenizer = not model["skip_tokenizer_init"]

    def _read_layout(self, layout: dict[str, Any]) -> None:
        self._why_no_stream = None
        if not layout.get("worker_extension_cls", "").endswith(".WeightReceiver"):
            self._why_no_stream = "it lacks the --worker-extension-cls of ServerCommand"
        elif layout["data_parallel_size"] > 1:
            self._why_no_stream = "it has data-parallel replicas"
        else:
            self._stream_ranks = layout["tensor_parallel_size"] * layout["pipeline_parallel_size"]

    async def check_sampling(self) -> None:
        await self.score([0, 0])  # Shows that the route is there, and that the key opens it.

    async def generate(self, request: Request) -> Answer:
        (choice,) = (await self._generate(request.prompt, self._sampling(request)))["choices"]
        stop_reason = self.stop_reason(choice["finish_reason"], choice["stop_reason"])
        wants_experts = self.required.experts_per_token
        return Answer(
            tokens=choice["token_ids"],
            log_probs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            kept_ids=choice["sampling_mask"],
            stop_reason=stop_reason,
            version=self.one_version(choice["weight_versions"]),
            routed_experts=_experts(choice["routed_experts"]) if wants_experts else None,
        )

    def _sampling(self, request: Request) -> dict[str, Any]:
        # vLLM would accept each of these requests, and leave out what it cannot do.
        if request.top_k and not self._returns_kept_ids:
            raise ServerError(
                f"{self.url} does not return the ids that top-k and top-p keep, so training could "
                "not use the same distribution. Start it with --return-sampling-mask"
            )
        if request.stop and not self._has_tokenizer:
            raise ServerError(f"{self.url} has no tokenizer, so it cannot look for stop strings")
        sampling = {
            "max_tokens": self.token_limit(request),
            "seed": request.seed,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or 0,  # It caps this at the vocabulary itself.
            "stop": request.stop,
            "stop_token_ids": request.end_ids,
            "logprobs": 0,
            "detokenize": bool(request.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        if self._returns_kept_ids and not request.top_k:
            if request.temperature:
                raise ServerError(f"{self.url} has --return-sampling-mask, so it needs a top_k")
            sampling |= {"temperature": 1.0, "top_k": 1}  # The only greedy form that it takes.
        return sampling

    async def score(self, tokens: Sequence[int]) -> list[float]:
        sampling = {"max_tokens": 1, "top_k": 1, "prompt_logprobs": 0, "detokenize": False}
        rows = (await self._generate(tokens, sampling))["prompt_logprobs"]
        return [row[str(token)]["logprob"] for token, row in zip(tokens, rows, strict=True) if row]

    async def _generate(self, tokens: Sequence[int], sampling: dict[str, Any]) -> Any:
        body = {"token_ids": tokens, "sampling_params": sampling}
        if self.uses_adapter:
            body["model"] = ADAPTER
        return await self.http.call("/inference/v1/generate", body)

    async def set_label(self, label: str) -> None:
        await self.http.control("/update_weight_version", {"new_version": label})

    async def pause(self) -> None:
        await self.http.control("/pause?mode=abort")
        self._is_receiving = False

    async def load(self, folder: Path) -> None:
        await self._on_workers("reload_weights", {"weights_path": str(folder)})

    async def load_adapter(self, folder: Path) -> None:
        # Not `load_inplace`, with which it would read the folder again for every request.
        name = {"lora_name": ADAPTER}
        with unless_refused():  # Routes under /v1 take the key for sampling.
            await self.http.call("/v1/unload_lora_adapter", name)
        await self.http.call("/v1/load_lora_adapter", name | {"lora_path": str(folder)})

    async def nccl_settings(self) -> Mapping[str, Any]:
        return (await self._on_workers("rl_nccl", {}))["results"][0]

    async def _begin_receiving(self) -> None:
        await self._on_workers("rl_begin", {})

    async def _ask_group(self, action: "Action", body: dict[str, Any], seconds: float) -> None:
        more = {"seconds": seconds} if action == "join" else {}
        await self._on_workers(f"rl_{action}", body | more, seconds)

    async def _on_workers(
        self, method: str, arguments: dict[str, Any], seconds: float | None = None
    ) -> Any:
        body = {"method": method, "kwargs": arguments}
        return await self.http.control("/collective_rpc", body, seconds)

    async def sleep(self) -> None:
        await self.http.control("/sleep?level=1")

    async def wake(self) -> None:
        await self.http.control("/wake_up")

    async def resume(self) -> None:
        if self._is_receiving:
            await self._on_workers("rl_end", {})
        await self.http.control("/reset_prefix_cache?reset_external=true")
        await self.http.control("/resume")


def _experts(encoded: str) -> Any:
    import numpy as np

    return np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False).astype(np.int32)
