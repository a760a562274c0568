"""What a run's vLLM or SGLang servers are started with, and which models they can take."""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_megatron._config import RunConfig, Sampling, TrainerConfig
from rl_megatron._config.algorithm import needs_of
from rl_megatron._dist.server_process import ServerProcess
from rl_megatron._errors import InputError
from rl_megatron._families.find import find_policy
from rl_megatron._families.spec import ModelSpec

if TYPE_CHECKING:
    from rl_clients import ServerCommand

# How a launcher that has placed the servers tells the ranks. Agents' programs inherit no RL_*_KEY.
URLS_VARIABLE = "RL_MEGATRON_PLACED_SERVERS"
KEY_VARIABLE = "RL_MEGATRON_PLACED_SERVERS_KEY"

# Both servers have LoRA layers for these projections, in every dense model that has them.
_SERVED_TARGETS = frozenset(
    f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")
)
_HIGHEST_SERVED_RANK = 512
# A server has ranks of its own, and must not take these for theirs.
_OF_OUR_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def served_adapter(spec: ModelSpec, engine: str) -> tuple[int, list[str]] | None:
    """The rank and targets of an adapter that servers can hold alone. Any other is merged."""
    # With `lora.quantize` it belongs to other weights than those that a server starts with.
    if (adapter := spec.adapter) is None or spec.quantize_to:
        return None
    tensors = [tensor for tensor in spec.tensors.values() if tensor.module in adapter.modules]
    targets = {str(tensor.module).rpartition(".")[2] for tensor in tensors}
    rank = max(module.rank for module in adapter.modules.values())
    has_experts = any(tensor.weight.sharding == "expert" for tensor in tensors)
    # SGLang scales every projection by `lora_alpha / r`, whatever else the adapter's config says.
    is_misread = engine == "sglang" and bool(adapter.patterns or adapter.is_rank_stabilized)
    if has_experts or is_misread or rank > _HIGHEST_SERVED_RANK or not targets <= _SERVED_TARGETS:
        return None
    return rank, sorted(targets)


def may_send_adapter(spec: ModelSpec, sampling: Sampling) -> bool:
    """Whether the servers get an adapter alone, if they turn out to take one."""
    # An adapter travels as a folder, which streaming to others' servers is meant to avoid.
    takes_folders = sampling.servers > 0 or not sampling.stream_weights
    return takes_folders and served_adapter(spec, sampling.engine) is not None


def check_can_serve(config: RunConfig, spec: ModelSpec) -> None:
    """Refuse a model that the run's servers would not sample as it is trained."""
    if not may_send_adapter(spec, config.sampling):
        check_takes_whole_weights(config, spec)
    if config.sampling.engine == "sglang":
        _check_sglang_rotates_alike(spec)


def check_takes_whole_weights(config: RunConfig, spec: ModelSpec) -> None:
    """For a run whose servers get no adapter alone."""
    if spec.quantized:
        raise InputError(
            f"--model {config.model}: it is quantised, so servers that hold it can take an adapter "
            "alone, but not the plain weights that this run would send. Write a plain copy with "
            "Trainer.save_model, and start the servers and the run from that"
        )


def _check_sglang_rotates_alike(spec: ModelSpec) -> None:
    """SGLang multiplies YaRN's scale by `attn_factor`. `transformers`, vLLM and we do not."""
    rope = getattr(spec.hf, "rope_parameters", None) or {}
    factor = rope.get("attn_factor", 1)
    if rope.get("rope_type") == "yarn" and factor != 1 and rope.get("attention_factor") is None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        _, scale = ROPE_INIT_FUNCTIONS["yarn"](spec.hf)
        raise InputError(
            f"{spec.folder / 'config.json'}: SGLang applies attn_factor = {factor} and the trainer "
            "does not, so it would sample from another model than the one that is trained. In a "
            f'copy of the folder, add "attention_factor": {round(scale * factor, 9)} beside it'
        )


@dataclass(frozen=True)
class ServerPlan:
    """What every one of a run's servers is started with. It can be pickled.

    Attributes:
        gpus: For each server, on one node.
    """

    count: int
    gpus: int
    command: "ServerCommand"
    python: Path | None
    more_arguments: Sequence[str]
    out: Path

    def start(self, index: int, host: str, devices: Sequence[str] | None = None) -> ServerProcess:
        """Start one on this node, to listen on `host`. It ends with this process at the latest.

        Without `devices` it has this process's `CUDA_VISIBLE_DEVICES`.
        """
        python = self._found_python()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OF_OUR_RANKS)}
        if self.python is not None:
            inherited.pop("PYTHONPATH", None)  # the trainer's packages would shadow the server's
        # As if its environment were activated: it compiles kernels with that one's tools.
        inherited["PATH"] = os.pathsep.join([str(python.parent), os.environ.get("PATH", "")])
        if devices is not None:
            inherited["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
        if self.command.sleeps:  # the servers' allocators for sleep refuse expandable segments
            inherited.pop("PYTORCH_CUDA_ALLOC_CONF", None)
            inherited.pop("PYTORCH_ALLOC_CONF", None)
        # While this socket is bound the kernel gives the port to nobody who asks for a free one.
        # The server can still listen there, now and after each restart, since this one does not.
        port = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind((host, 0))
        words = [str(python), *self.command.arguments(host, port.getsockname()[1])]
        environment = self.command.environment(inherited)
        log = log_file(self.out, index)
        return ServerProcess([*words, *self.more_arguments], environment, port, log)

    def rank_environment(self, urls: Sequence[str]) -> dict[str, str]:
        """For ranks whose launcher has started the servers."""
        return {URLS_VARIABLE: " ".join(urls), KEY_VARIABLE: self.command.key}

    def _found_python(self) -> Path:
        if self.python is None:
            return Path(sys.executable)
        python = self.python.expanduser()
        found = shutil.which(python / "bin/python" if python.is_dir() else python.absolute())
        if found is None:
            raise InputError(
                f"sampling.server_python: {python} is neither a program nor an environment with "
                f"bin/python, on {socket.gethostname()}"
            )
        return Path(found)


def server_plan(config: RunConfig, spec: ModelSpec, *, has_gpus: bool = False) -> ServerPlan:
    """With a fresh key."""
    from rl_clients import ServerCommand  # aiohttp is slow to import

    sampling = config.sampling
    engine: Any = sampling.engine
    rank, targets = served_adapter(spec, engine) or (None, [])
    command = ServerCommand(
        engine=engine,
        model=str(spec.folder),
        key=secrets.token_hex(24),
        # Rounding merged weights would undo most of what their adapter has learnt.
        dtype="float32" if spec.adapter and rank is None else config.dtype,
        tp=sampling.server_tp,
        kept_ids=sampling.top_k is not None,
        routed_experts=bool(spec.top_k),
        adapter_rank=rank,
        adapter_targets=targets,
        sleeps=sampling.share_devices and has_gpus,
        streams=sampling.stream_weights,
    )
    more = sampling.server_python, sampling.server_args, config.out.expanduser()
    return ServerPlan(sampling.servers, sampling.server_tp, command, *more)


def servers_to_place(config: TrainerConfig) -> ServerPlan | None:
    """For a launcher that hands out devices. Servers that share the ranks' are started by those."""
    if not isinstance(config, RunConfig) or not needs_of(config.algorithm).samples:
        return None
    if not config.sampling.servers or config.sampling.share_devices:
        return None
    return server_plan(config, find_policy(config))


def log_file(out: Path, index: int) -> Path:
    return out / "server-logs" / f"server-{index + 1}.log"
