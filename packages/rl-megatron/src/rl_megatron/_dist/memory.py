"""How much memory a rank has used, and what to do when there is too little."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from rl_megatron._config import TrainerConfig
from rl_megatron._dist.agree import RankError

# torch's CPU allocator and CUDA's libraries raise plain RuntimeErrors.
_SIGNS = ("MemoryError", "allocate memory", "out of memory", "ALLOC_FAILED", "bad_alloc")
ESTIMATE = "`rl-megatron estimate` shows what takes the memory, and which layouts fit"


def peak_gib(device: torch.device) -> float:
    """The most that this rank has held so far: tensors on a GPU, the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


@contextmanager
def memory_explained(config: TrainerConfig, *, sampling: bool = False) -> Iterator[None]:
    """Turn a failed allocation into a message that names the settings which would help."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if ESTIMATE in str(error) or not any(sign in repr(error) for sign in _SIGNS):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise RankError(
            f"rank {dist.get_rank()} ran out of memory ({cause})\n"
            f"These would help: {'; '.join(_remedies(config, sampling))}. {ESTIMATE}"
        ) from None


def _remedies(config: TrainerConfig, sampling: bool) -> list[str]:
    layout = config.layout
    tokens = layout.max_tokens
    fewer_tokens = f"--max-tokens below {tokens}" if tokens else "a low --max-tokens, such as 256"
    helps = {
        "a lower sampling.batch_size or sampling.cache_gib": sampling,
        fewer_tokens: not sampling,
        "--recompute": not (sampling or layout.recompute),
        "--distributed-optimizer": layout.dp * layout.cp > 1 and not layout.distributed_optimizer,
        "--dtype bfloat16": config.dtype == "float32",
        "a higher --tp or --pp, or --ep for experts": True,
        "a higher --cp, for long samples": not sampling,
        "lora.rank, to train an adapter alone": not config.lora.is_on,
    }
    return [remedy for remedy, applies in helps.items() if applies]
