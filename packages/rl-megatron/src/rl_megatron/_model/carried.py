"""The tensors that a model's folder has beside those that we run, such as a vision tower."""

import functools
import math

import torch.distributed as dist
from torch import Tensor

from rl_megatron._families.spec import SHARD_BYTES, ModelSpec
from rl_megatron._model.stored import StoredTensors


class CarriedTensors:
    """They fill an export's first files, so each rank needs only those of the files it writes."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.file_numbers: dict[str, int] = {}
        number = used = 0
        for name, shape in spec.carried.items():
            size = 2 * math.prod(shape)  # near enough: nearly all are bfloat16
            if used and used + size > SHARD_BYTES:
                number += 1
                used = 0
            self.file_numbers[name] = number
            used += size

    @functools.cached_property
    def own(self) -> dict[str, Tensor]:
        """Copies on the host, so that the folder may be edited or removed once they are read."""
        found = {}
        spec = self._spec
        ranks = dist.get_world_size()
        rank = dist.get_rank()
        with StoredTensors(spec) as stored:
            for name in (x for x, number in self.file_numbers.items() if number % ranks == rank):
                if name in spec.quantized:  # an export has no quantization_config to explain it
                    whole = tuple(slice(0, size) for size in spec.carried[name])
                    found[name] = stored.read(name, whole).bfloat16().contiguous()
                else:
                    found[name] = stored.opened(spec.files[name]).get_tensor(name).clone()
        return found
