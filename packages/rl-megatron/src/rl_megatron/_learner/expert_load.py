"""How many tokens each expert got in a pass, and the auxiliary loss that evens that out."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from rl_megatron._families.spec import ModelSpec


class ExpertLoad:
    """A token counts once for each sample that has it, so sharing prompts changes nothing."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec = spec
        self._device = device
        self._rows: list[dict[int, Tensor]] = []

    def new_row(self) -> dict[int, Tensor]:
        """For `Row.loads`."""
        self._rows.append({})
        return self._rows[-1]

    def metrics(self) -> dict[str, float]:
        """All ranks call this together, after the pass."""
        counts = self._counts().tolist()
        worst = [max(layer) * len(layer) / max(1, sum(layer)) for layer in counts]
        idle = sum(layer.count(0) for layer in counts) / (len(counts) * self._spec.experts)
        return {"expert_load": math.fsum(worst) / len(worst), "idle_experts": idle}

    def auxiliary_gradient(self, coefficient: float) -> Tensor:
        """The gradient of the balancing loss for one token's probabilities, in each layer.

        A layer's loss is the number of experts times the sum, over them, of the share of choices
        times the mean probability. It is 1 where all is even. The layers are averaged.
        """
        spec = self._spec
        counts = self._counts()
        tokens = max(1, int(counts[0].sum()) // spec.top_k)
        factor = coefficient * spec.experts / (len(counts) * spec.top_k * tokens**2)
        return (counts.double() * factor).float()

    def _counts(self) -> Tensor:
        shape = len(self._spec.expert_layers), self._spec.experts
        counts = torch.zeros(shape, dtype=torch.int64, device=self._device)
        for row in self._rows:
            for layer, load in row.items():
                counts[layer] += load
        dist.all_reduce(counts)
        return counts
