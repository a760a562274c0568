"""A whole batch of samples, as every rank holds it before any cut."""

import copy
import itertools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import rl_cp
from rl_megatron._data.sample import Sample, check_samples, plain
from rl_megatron._dist.agree import from_all, together
from rl_megatron._errors import InputError
from rl_megatron._families.spec import ModelSpec


class TokenBatch(Sequence[Sample]):
    """Checked samples. A *column* has one value for each response token, sample after sample.

    Attributes:
        lengths: Each sample's lengths, and the column of loss masks.
        trained: The samples to compute. One with no trained token would change no result.
        plans: Where learners of one shape keep the micro-batches that they share.
    """

    def __init__(self, samples: Sequence[Sample], names: Sequence[str] | None = None) -> None:
        self._samples, self._names = samples, names
        self._starts = [0, *itertools.accumulate(sample.response_length for sample in samples)]
        self.lengths = lengths_of(samples)
        counts = self.lengths.trained_counts.tolist()
        self.trained = [index for index, count in enumerate(counts) if count]
        self.has_top_p = self._all_or_none("rollout_top_p_token_ids")
        self.plans: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

    @property
    def trained_tokens(self) -> int:
        return int(self.lengths.trained_counts[self.trained].sum())

    def only(self, indices: Iterable[int]) -> "TokenBatch":
        """The same batch and columns, of which only these samples are computed."""
        chosen = sorted(set(indices).intersection(self.trained))
        if chosen == self.trained:
            return self
        part = copy.copy(self)
        part.trained, part.plans = chosen, {}
        return part

    def name(self, index: int) -> str:
        return f"samples[{index}]" if self._names is None else self._names[index]

    def places(self, indices: Sequence[int]) -> Tensor:
        """Where these samples' response tokens lie in a column."""
        spans = [torch.arange(self._starts[index], self._starts[index + 1]) for index in indices]
        return torch.cat([torch.zeros(0, dtype=torch.int64), *spans])

    def new_column(self) -> Tensor:
        return torch.zeros(self._starts[-1], dtype=torch.float32)

    def sampler_log_probs(self) -> Tensor | None:
        """The column of `rollout_log_probs`, if every trained sample has them."""
        if any(self[index].rollout_log_probs is None for index in self.trained):
            return None
        column = self.new_column()
        for index in self.trained:
            given = self[index].rollout_log_probs
            column[self._starts[index] : self._starts[index + 1]] = torch.as_tensor(given)
        return column

    def fingerprint(self) -> int:
        """Differs, almost surely, between batches with other tokens, masks or rewards."""
        scores = [(float(plain(sample.reward)), str(sample.rollout_id)) for sample in self]
        checksum = zlib.crc32(repr((scores, self._starts)).encode())
        for part in (self.lengths.loss_mask, *(sample.tokens for sample in self)):
            checksum = zlib.crc32(torch.as_tensor(part).cpu().long().numpy().tobytes(), checksum)
        return checksum

    def _all_or_none(self, field: str) -> bool:
        given = [getattr(self[index], field) is not None for index in self.trained]
        if any(given) and not all(given):
            without, having = (self.name(self.trained[given.index(x)]) for x in (False, True))
            raise InputError(
                f"{without}: there are no {field}, but {having} has them; give them for all or "
                "for none"
            )
        return any(given)


def accept(samples: Sequence[Sample], spec: ModelSpec) -> TokenBatch:
    """The batch, once every rank has found its samples valid and the same as the others'."""
    if isinstance(samples, TokenBatch):
        return samples

    def check() -> TokenBatch:
        check_samples(samples, vocab_size=spec.vocab_size, max_length=spec.context_length)
        return TokenBatch(samples)

    batch = together(check)
    if len(set(from_all(batch.fingerprint()))) > 1:
        raise InputError("the ranks passed different samples; each must pass the whole batch")
    return batch


def lengths_of(samples: Sequence[Sample]) -> rl_cp.Batch:
    return rl_cp.Batch(
        [len(sample.tokens) for sample in samples],
        [sample.response_length for sample in samples],
        [sample.loss_mask for sample in samples],
    )
