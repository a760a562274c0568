"""What a loss can ask about its tokens, beside the model's outputs."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from rl_megatron._batch.token_batch import TokenBatch
from rl_megatron._errors import InputError, shown


@dataclass(frozen=True, kw_only=True)
class TokenInfo:
    """Some trained tokens of a batch. Nothing is looked up until a loss asks for it."""

    places: Tensor
    batch: TokenBatch = field(repr=False)

    @property
    def ids(self) -> Tensor:
        """Each token's id."""
        return self.batch.column(_ids, self.places.device)[self.places]

    @property
    def positions(self) -> Tensor:
        """Each token's index in its sample's `tokens`, so the prompt counts."""
        return self.batch.column(_positions, self.places.device)[self.places]

    @property
    def samples(self) -> Tensor:
        """The index of each token's sample in the whole batch."""
        return self.batch.column(_sample, self.places.device)[self.places]

    def extra(self, name: str) -> Tensor:
        """For each token, the number that its row has under this name, in float32."""
        return self.batch.column(_extra, self.places.device, name)[self.places]


def _ids(batch: TokenBatch, index: int) -> np.ndarray:
    return np.asarray(batch[index].tokens[_positions(batch, index)], np.int64)


def _positions(batch: TokenBatch, index: int) -> np.ndarray:
    end = len(batch[index].tokens)
    return np.arange(end - batch[index].response_length, end)


def _sample(batch: TokenBatch, index: int) -> int:
    return index


def _extra(batch: TokenBatch, index: int, name: str) -> np.ndarray:
    sample = batch[index]
    value = (sample.extra or {}).get(name)
    try:
        # Text too, since that is all that a CSV file holds. None becomes NaN.
        numbers = np.asarray(value, np.float32)
        if numbers.shape in ((), (sample.response_length,)) and np.isfinite(numbers).all():
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"{batch.name(index)}: the loss reads {name!r}, which must be a finite number or one for "
        f"each response token, and is {'missing' if value is None else shown(value)}"
    )
