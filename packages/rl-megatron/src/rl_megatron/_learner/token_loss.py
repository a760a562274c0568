"""A token-wise loss on the last stage's outputs, and the sums that it reports."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rl_ppo_fused
from rl_detcollective import ExactSum
from rl_megatron._batch.micro_batch import MicroBatch
from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._batch.token_info import TokenInfo
from rl_megatron._dist.agree import from_all, together
from rl_megatron._errors import InputError
from rl_megatron._learner.network import TrainedNetwork


@dataclass(frozen=True)
class Outputs(TokenInfo):
    """What the model gave for some trained tokens, from any samples: a loss's argument.

    It also has each token's `ids`, `positions` and `samples`, and `extra(name)`.

    Attributes:
        scores: Each token's log-probability, or a critic's value of the state before it.
        entropy: The entropy of each token's distribution; zeros from a critic.
        places: Each token's index among all response tokens of the batch, sample after sample.
            Use it to look up your own weights or targets.
        sample_sums: With `sample_terms`, their sum over the whole of each token's sample.
    """

    scores: Tensor
    entropy: Tensor
    sample_sums: Tensor | None = None


Loss = Callable[[Outputs], Tensor | Mapping[str, Tensor]]
SampleTerms = Callable[[Outputs], Tensor]


class TokenLoss:
    """Finishes each micro-batch of one pass, and fills in `column` with this rank's scores.

    A user's loss may raise on one rank alone, while the others wait for it in a collective. So the
    pass goes on with a loss of zero, and `sums` then raises on all ranks.
    """

    def __init__(
        self,
        network: TrainedNetwork,
        batch: TokenBatch,
        loss: Loss,
        sample_terms: SampleTerms | None,
    ) -> None:
        self.column = batch.new_column().to(network.ranks.device)
        self._network = network
        self._batch = batch
        self._loss = loss
        self._sample_terms = sample_terms
        self._names: list[str] = []
        self._totals: ExactSum | None = None
        self._error: Exception | None = None

    def __call__(self, batch: MicroBatch, hidden: Tensor) -> Tensor:
        if self._network.gives_values:
            values = hidden.flatten()
            return self._in_chunks(batch, values, torch.zeros_like(values))
        arguments: dict[str, Any] = self._network.head_arguments(batch) | {"entropy": True}
        if self._sample_terms is not None:  # then all log-probabilities must come first
            scored: Any = rl_ppo_fused.linear_log_probs(hidden, **arguments)
            return self._in_chunks(batch, scored.log_probs, scored.entropy)

        def tile(rows: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
            places = batch.places[rows]
            return self._losses(Outputs(log_probs, entropy, places=places, batch=self._batch))

        return rl_ppo_fused.linear_loss(hidden, loss_fn=tile, grad_scale=1.0, **arguments).loss

    def sums(self) -> dict[str, float]:
        """Each reported value's sum over all tokens of all ranks. They call this together."""
        everyone = from_all((self._names, self._error is not None))
        if any(has_failed for _, has_failed in everyone):
            together(self._raise_own_error)
        # A rank that had no token has never seen the loss's names.
        names = max((names for names, _ in everyone), key=len) or ["loss"]
        totals = self._totals or ExactSum(len(names), self._network.ranks.device)
        return dict(zip(names, totals.all_reduce().value().tolist(), strict=True))

    def _raise_own_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _in_chunks(self, batch: MicroBatch, scores: Tensor, entropy: Tensor) -> Tensor:
        sums = self._sample_sums(batch, scores.detach(), entropy.detach())
        total = scores[:0].sum()  # keeps a rank with no tokens in the backward pass
        # A chunk at a time: an element-wise kernel may round by a value's place in its tensor.
        for rows in itertools.starmap(slice, itertools.pairwise(batch.trained_bounds)):
            own_sums = None if sums is None else sums[rows]
            places = batch.places[rows]
            outputs = Outputs(
                scores[rows], entropy[rows], own_sums, places=places, batch=self._batch
            )
            total = total + self._losses(outputs).sum()
        return total

    def _sample_sums(self, batch: MicroBatch, scores: Tensor, entropy: Tensor) -> Tensor | None:
        if self._sample_terms is None:
            return None
        outputs = Outputs(scores, entropy, places=batch.places, batch=self._batch)
        terms = None
        try:
            terms = self._sample_terms(outputs)
            if terms.shape[:1] != scores.shape:
                raise InputError("sample_terms must return a row for each token")
        except Exception as error:
            self._error = self._error or error
            terms = None
        # The sums are reduced over CP, so its ranks take part all together or not at all.
        if any(from_all(terms is None, self._network.ranks.cp)) or terms is None:
            return None
        return batch.sample_sums(terms)

    def _losses(self, outputs: Outputs) -> Tensor:
        lacks_sums = self._sample_terms is not None and outputs.sample_sums is None
        if self._error is None and not lacks_sums:
            try:
                return self._recorded(outputs, self._loss(outputs))
            except Exception as error:
                self._error = error
        return outputs.scores * 0

    def _recorded(self, outputs: Outputs, result: Tensor | Mapping[str, Tensor]) -> Tensor:
        named = named_losses(result, outputs.scores, "the loss function")
        if self._network.ranks.holds_results:
            if self._totals is None:
                self._names = list(named)
                self._totals = ExactSum(len(named), outputs.scores.device)
            if named.keys() != set(self._names):
                raise InputError(
                    f"the loss function must always return the same names, and has returned "
                    f"both {self._names} and {list(named)}"
                )
            values = [named[name].detach().float() for name in self._names]
            self._totals.add_stacked(torch.stack(values, 1))
            self.column[outputs.places] = outputs.scores.detach()
            self._network.on_losses(outputs, named["loss"].detach())
        return named["loss"]


def named_losses(result: Any, like: Tensor, subject: str) -> dict[str, Tensor]:
    """What a loss returned, as a dict with `"loss"` in it, and one value per token in each."""
    named = dict(result) if isinstance(result, Mapping) else {"loss": result}
    for name in ("loss", *named):
        values = named.get(name)
        if not isinstance(values, Tensor) or values.shape != like.shape:
            found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"{subject}'s {name!r} must have one value per token, {list(like.shape)}, and is "
                f"{found}"
            )
    return named
