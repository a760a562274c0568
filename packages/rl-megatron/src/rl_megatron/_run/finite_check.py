"""Naming the tensor in which a value that is not finite first appears."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rl_megatron._dist.agree import from_all
from rl_megatron._errors import RunError
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._model.weights import Weight


class FiniteCheck:
    """Watches a run's networks. All ranks make the same calls, and find the same.

    Attributes:
        skipped_in_a_row: The latest steps in which a network skipped every optimizer step.
    """

    def __init__(self, networks: Mapping[str, TrainedNetwork], skipped_in_a_row: int) -> None:
        self._networks = networks
        self.skipped_in_a_row = skipped_in_a_row
        self._steps = {name: network.optimizer.steps for name, network in networks.items()}
        self._causes: dict[str, str] = {}
        for name, network in networks.items():
            network.on_skip = functools.partial(self._find_gradient, name)

    def check_weights(self, when: str) -> None:
        """Such weights are neither trained on nor saved."""
        for name, network in self._networks.items():
            found = _not_finite([(w, slice(None), w.param.detach()) for w in network.weights])
            if faulty := _in_forward_order(network, found):
                raise RunError(f"{when}, the {name}'s weights are not finite, first in {faulty[0]}")

    def after_update(self, metrics: Mapping[str, float]) -> str | None:
        """Where a skipped gradient of this update first stopped being finite."""
        self.check_weights(f"after step {metrics['step']} (is the learning rate too high?)")
        causes, self._causes = self._causes, {}
        steps = {name: network.optimizer.steps for name, network in self._networks.items()}
        is_stuck = any(steps[name] == self._steps[name] for name in causes)
        self._steps = steps
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if is_stuck else 0
        for name, cause in causes.items():
            loss = metrics.get("value_loss" if name == "critic" else "loss", 0.0)
            return cause if math.isfinite(loss) else f"the {name}'s loss is {loss}, and so {cause}"
        return None

    def _find_gradient(self, name: str) -> None:
        network = self._networks[name]
        shards = [shard for shard in network.optimizer.shards if len(shard.master)]
        found = _not_finite([(shard.weight, shard.span, shard.grad) for shard in shards])
        faulty = _in_forward_order(network, found)  # and the backward pass goes the other way
        cause = f"is not finite, first in {faulty[-1]}" if faulty else "is too large for a norm"
        self._causes.setdefault(name, f"the {name}'s gradient {cause}")


def _in_forward_order(network: TrainedNetwork, own: list[str]) -> list[str]:
    """All ranks' tensors, in the order that the blocks declare them. A critic's head is last."""
    if not (names := {name for some in from_all(own) for name in some}):
        return []
    places = {name: at for at, name in enumerate(network.spec.shapes())}
    return sorted(names, key=lambda name: (places.get(name, len(places)), name))


def _not_finite(parts: list[tuple[Weight, slice, Tensor]]) -> list[str]:
    """The tensors at fault, given the values of a flat span of each parameter."""
    parts = [part for part in parts if part[2].numel()]
    if not parts:
        return []
    # The extremes show a NaN too, and need neither a copy nor a wait for each tensor.
    extremes = torch.stack([end.float() for *_, values in parts for end in values.aminmax()])
    names = []
    for at in extremes.isfinite().view(-1, 2).all(1).logical_not().nonzero().flatten().tolist():
        weight, span, values = parts[at]
        faults = torch.zeros_like(weight.param, dtype=torch.bool)
        faults.view(-1)[span] = ~values.isfinite().flatten()
        names += [piece.name for piece in weight.pieces if piece.read(faults).any()]
    return names
