"""How to start a server that the client accepts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

_SERVER_SIDE = Path(__file__).with_name("_server_side")
_VLLM_ADAPTER_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The only limits that it takes.


@dataclass(frozen=True, kw_only=True)
class ServerCommand:
    """The arguments and the environment of a server for training. It starts nothing itself.

    Attributes:
        model: A folder, or a name on the hub.
        key: It guards every route but those of health, and is never among the arguments.
        kept_ids: Whether requests will have a `top_k`.
        routed_experts: Whether the client has `experts_per_token`.
        adapter_rank, adapter_targets: For `load_adapter`: the highest rank, and the last names of
            the projections.
        sleeps: Whether `sleep` must free a GPU's memory. The servers refuse that on a CPU.
        streams: Whether weights will be broadcast to it.
    """

    engine: Literal["vllm", "sglang"]
    model: str
    key: str = field(repr=False)
    dtype: str = "bfloat16"
    tp: int = 1
    kept_ids: bool = False
    routed_experts: bool = False
    adapter_rank: int | None = None
    adapter_targets: Sequence[str] = ("all",)
    sleeps: bool = False
    streams: bool = False

    def __post_init__(self) -> None:
        if self.engine not in ("vllm", "sglang"):
            raise ValueError("engine must be 'vllm' or 'sglang'")
        if not self.key:
            raise ValueError("key is empty")
        if self.engine == "vllm" and (self.adapter_rank or 0) > _VLLM_ADAPTER_RANKS[-1]:
            raise ValueError(f"vLLM takes adapters up to rank {_VLLM_ADAPTER_RANKS[-1]}")

    def arguments(self, host: str, port: int) -> list[str]:
        """What follows the Python of the server's environment. A later flag outranks these."""
        words = self._vllm() if self.engine == "vllm" else self._sglang()
        words += ["--host", host, "--port", str(port), "--dtype", self.dtype]
        words += ["--enable-return-routed-experts"] * self.routed_experts
        # -P: a file in the working folder must not stand in for one of the server's modules.
        return ["-P", "-m", *words]

    def environment(self, inherited: dict[str, str]) -> dict[str, str]:
        """`inherited`, with what the server needs. Usage statistics are off unless it says so."""
        path = os.pathsep.join(filter(None, [str(_SERVER_SIDE), inherited.get("PYTHONPATH")]))
        if self.engine == "sglang":
            # SGLang would turn this off, and NCCL's default, which the sender has, is on.
            defaults = {"NCCL_CUMEM_ENABLE": "1"} if self.streams else {}
            return defaults | inherited | {"PYTHONPATH": path, "RL_CLIENTS_API_KEY": self.key}
        own = {"PYTHONPATH": path, "VLLM_API_KEY": self.key, "VLLM_SERVER_DEV_MODE": "1"}
        if self.adapter_rank:
            own["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        return {"VLLM_NO_USAGE_STATS": "1"} | inherited | own

    def _vllm(self) -> list[str]:
        words = ["vllm.entrypoints.cli.main", "serve", self.model]
        words += ["--tensor-parallel-size", str(self.tp), "--enable-scale-out"]
        words += ["--logprobs-mode", "processed_logprobs"]
        words += ["--max-model-len", "-1"]  # As much of the model's as fits. The client checks it.
        words += ["--worker-extension-cls", "rl_clients_vllm.WeightReceiver"]
        words += ["--middleware", "rl_clients_vllm.RequireKey"]
        words += ["--return-sampling-mask"] * self.kept_ids
        if self.adapter_rank:
            rank = min(rank for rank in _VLLM_ADAPTER_RANKS if rank >= self.adapter_rank)
            words += ["--enable-lora", "--max-lora-rank", str(rank)]
        if self.sleeps:  # A trainer that has left the GPU still has its CUDA context there.
            words += ["--enable-sleep-mode", "--gpu-memory-utilization", "0.8"]
        return words

    def _sglang(self) -> list[str]:
        words = ["rl_clients_sglang", "--model-path", self.model, "--tp-size", str(self.tp)]
        if self.adapter_rank:
            words += ["--enable-lora", "--max-lora-rank", str(self.adapter_rank)]
            words += ["--lora-target-modules", *self.adapter_targets]
        if self.sleeps:
            words += ["--enable-memory-saver", "--enable-weights-cpu-backup"]
            words += ["--mem-fraction-static", "0.75"]
        return words
