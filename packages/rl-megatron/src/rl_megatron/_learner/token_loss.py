"""A token-wise loss on the last stage's outputs, and the sums that it reports."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rl_ppo_fused
from rl_detcollective import ExactSum
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._dist.agree import from_all
from rl_megatron._errors import InputError
from rl_megatron._learner.network import Network


@dataclass(frozen=True)
class Outputs:
    """What the model gave for some trained tokens, from any samples: a loss's argument.

    Attributes:
        scores: Each token's log-probability, or a critic's value of the state before it.
        entropy: The entropy of each token's distribution; zeros from a critic.
        places: Each token's index among all response tokens of the batch, sample after sample.
            Use it to look up your own weights or targets.
        sample_sums: With `sample_terms`, their sum over the whole of each token's sample.
    """

    scores: Tensor
    entropy: Tensor
    places: Tensor
    sample_sums: Tensor | None = None


Loss = Callable[[Outputs], Tensor | Mapping[str, Tensor]]
SampleTerms = Callable[[Outputs], Tensor]


class TokenLoss:
    """Finishes each micro-batch of one pass, and fills in `column` with this rank's scores."""

    def __init__(
        self, network: Network, loss: Loss, sample_terms: SampleTerms | None, column: Tensor
    ) -> None:
        self._network, self._loss, self._sample_terms = network, loss, sample_terms
        self._column = column
        self._names: list[str] = []
        self._totals: ExactSum | None = None

    def __call__(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        if self._network.is_critic:
            values = hidden.flatten()
            return self._in_chunks(batch, values, torch.zeros_like(values))
        arguments: dict[str, Any] = self._network.head_arguments(batch) | {"entropy": True}
        if self._sample_terms is not None:  # then all log-probabilities must come first
            scored: Any = rl_ppo_fused.linear_log_probs(hidden, **arguments)
            return self._in_chunks(batch, scored.log_probs, scored.entropy)

        def tile(rows: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
            return self._losses(Outputs(log_probs, entropy, batch.places[rows]))

        return rl_ppo_fused.linear_loss(hidden, loss_fn=tile, grad_scale=1.0, **arguments).loss

    def sums(self) -> dict[str, float]:
        """Each reported value's sum over all tokens of all ranks. They call this together."""
        names = max(from_all(self._names), key=len) or ["loss"]
        totals = self._totals or ExactSum(len(names), self._network.ranks.device)
        return dict(zip(names, totals.all_reduce().value().tolist(), strict=True))

    def _in_chunks(self, batch: MicroBatch, scores: Tensor, entropy: Tensor) -> Tensor:
        sums = None
        if self._sample_terms is not None:
            terms = self._sample_terms(Outputs(scores.detach(), entropy.detach(), batch.places))
            sums = batch.sample_sums(terms)
        total = scores[:0].sum()  # keeps a rank with no tokens in the backward pass
        # A chunk at a time: an element-wise kernel may round by a value's place in its tensor.
        for rows in itertools.starmap(slice, itertools.pairwise(batch.trained_bounds)):
            outputs = Outputs(scores[rows], entropy[rows], batch.places[rows])
            if sums is not None:
                outputs = dataclasses.replace(outputs, sample_sums=sums[rows])
            total = total + self._losses(outputs).sum()
        return total

    def _losses(self, outputs: Outputs) -> Tensor:
        result = self._loss(outputs)
        named = dict(result) if isinstance(result, Mapping) else {"loss": result}
        for name in {"loss", *named}:
            check_per_token(named.get(name), outputs.scores, f"the loss function's {name!r}")
        if self._network.ranks.holds_results:
            if self._totals is None:
                self._names, self._totals = list(named), ExactSum(len(named), outputs.scores.device)
            values = [named[name].detach().float() for name in self._names]
            self._totals.add_stacked(torch.stack(values, 1))
            self._column[outputs.places] = outputs.scores.detach()
        return named["loss"]


def check_per_token(values: object, like: Tensor, what: str) -> None:
    if not isinstance(values, Tensor) or values.shape != like.shape:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputError(
            f"{what} must have one value per token, {list(like.shape)}, and is {found}"
        )
