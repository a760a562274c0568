"""A loss over the scores of whole samples, such as a pair's, in one forward and backward pass.

The planner keeps each group in one micro-batch. So once that has gone forward, its samples' scores
are known, and the loss's derivative by each is a weight for that sample's tokens. What is left is a
plain sum over tokens, as for any other loss.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import rl_ppo_fused
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._dist.agree import from_all, together
from rl_megatron._errors import InputError
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._learner.token_loss import Outputs

# From a group's scores, in float64 on the host, and its samples' indices, to one loss.
GroupLoss = Callable[[Tensor, Sequence[int]], Tensor]


class GroupLosses:
    """Finishes each micro-batch of one pass. Like `TokenLoss`, it keeps an error until the end."""

    def __init__(
        self,
        network: TrainedNetwork,
        batch: TokenBatch,
        groups: Sequence[Sequence[int]],
        loss: GroupLoss,
    ) -> None:
        self._network = network
        self._batch = batch
        self._loss = loss
        self._group_of = {index: tuple(group) for group in groups for index in group}
        self._found: dict[tuple[int, ...], tuple[float, list[float]]] = {}
        self._error: Exception | None = None

    def __call__(self, batch: MicroBatch, outputs: Tensor) -> Tensor:
        if self._network.gives_values:
            scores = outputs.flatten().float()
        else:
            arguments = self._network.head_arguments(batch)
            scores = rl_ppo_fused.linear_log_probs(outputs, **arguments).log_probs
        totals = dict(zip(batch.indices, batch.sample_totals(scores), strict=True))
        slopes: dict[int, float] = {}
        for group in dict.fromkeys(self._group_of[index] for index in batch.indices):
            try:
                found = self._slopes(group, [totals.get(index, 0.0) for index in group])
                slopes.update(zip(group, found, strict=True))
            except Exception as error:
                self._error = self._error or error
        weights = batch.by_token([slopes.get(at, 0.0) for at in batch.indices])
        if self._network.ranks.holds_results:
            seen = scores.detach()
            tokens = Outputs(seen, torch.zeros_like(seen), places=batch.places, batch=self._batch)
            self._network.on_slopes(tokens, weights)
        return (scores * weights).sum()

    def results(self) -> tuple[float, Tensor]:
        """The sum of all ranks' losses, and each sample's score. They call this together."""
        own = self._found if self._network.ranks.holds_results else {}
        everyone = from_all((own, self._error is not None))
        if any(has_failed for _, has_failed in everyone):
            together(self._raise_own_error)
        found = {group: result for some, _ in everyone for group, result in some.items()}
        scores = [0.0] * len(self._batch)
        for group, (_, values) in found.items():
            for index, value in zip(group, values, strict=True):
                scores[index] = value
        losses = [loss for loss, _ in found.values()]
        total = math.fsum(losses) if all(map(math.isfinite, losses)) else sum(losses)
        return total, torch.tensor(scores, dtype=torch.float64, device="cpu")

    def _slopes(self, group: tuple[int, ...], values: list[float]) -> list[float]:
        """A group at a time, so that no bit can depend on what else the micro-batch holds."""
        scores = torch.tensor(values, dtype=torch.float64, device="cpu", requires_grad=True)
        loss = self._loss(scores, list(group))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("a group's loss must be one number, computed from its scores")
        self._found[group] = loss.item(), values
        return torch.autograd.grad(loss, scores)[0].tolist()

    def _raise_own_error(self) -> None:
        if self._error is not None:
            raise self._error
