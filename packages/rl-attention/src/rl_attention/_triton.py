"""The Triton back end."""

import torch

from ._batch_invariant import BatchInvariantBackend

MAX_HEAD_DIM = 512


def is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class TritonBackend(BatchInvariantBackend):
    name = "triton"
    module = "._gpu.launch"

    def refusal(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
        if dtype == torch.float64 or head_dim > MAX_HEAD_DIM:
            return f"it takes float32, bfloat16 or float16, and a head_dim up to {MAX_HEAD_DIM}"
        try:
            interpreted = self.kernels.INTERPRETED
        except ImportError as error:
            return f"Triton cannot be imported ({error})"
        if not interpreted and not is_ampere_or_later(device):
            return "it needs a GPU of sm80 or later, or TRITON_INTERPRET=1 before Triton's import"
        return None
