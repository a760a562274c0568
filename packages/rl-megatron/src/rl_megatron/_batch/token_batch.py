"""A whole batch of samples, as every rank holds it before any cut."""

import bisect
import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

import rl_cp
from rl_megatron._batch.fetching import fetched
from rl_megatron._data.arrays import in_arrays
from rl_megatron._data.checks import checked, no_samples, numbered
from rl_megatron._data.images import images_by_digest
from rl_megatron._data.rank_local import ROUTING, RankLocal
from rl_megatron._data.routing import checked_routing, routing_keys
from rl_megatron._data.sample import Sample, plain
from rl_megatron._dist.agree import from_all, together
from rl_megatron._dist.large_values import from_all_large
from rl_megatron._errors import InputError, RunError, naming
from rl_megatron._families.spec import ModelSpec


class TokenBatch(Sequence[Sample]):
    """Checked samples, in arrays. A *column* has one value for each response token, in order.

    Attributes:
        lengths: Each sample's lengths, and the column of loss masks.
        trained: The samples to compute. One with no trained token would change no result.
        routing_shape: The layers with experts and the top k, if the samples carry their routing.
        plans: Where learners of one shape keep the micro-batches that they share.
        groups: Samples that must lie in one micro-batch, if any must.
        images: The samples' distinct ones, by digest. Another rank may have their pixels.
    """

    def __init__(self, samples: Sequence[Sample], names: Sequence[str] | None = None) -> None:
        samples = list(map(in_arrays, samples))
        self._samples = samples
        self._names = names
        self._starts = [0, *itertools.accumulate(sample.response_length for sample in samples)]
        self.lengths = lengths_of(samples)
        counts = self.lengths.trained_counts.tolist()
        self.trained = [index for index, count in enumerate(counts) if count]
        self.has_top_p = self._all_or_none("rollout_top_p_token_ids")
        self._is_routed = self._all_or_none(ROUTING)
        self.images = images_by_digest(samples)
        self._keys: dict[int, np.ndarray] = {}
        self.routing_shape: tuple[int, int] | None = None
        self.plans: dict[object, Any] = {}
        self.groups: list[list[int]] | None = None
        self._columns: dict[object, Tensor] = {}  # shared with the copies that `only` makes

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
        part.trained = chosen
        part.groups = None
        part.plans = {}
        return part

    def with_held(self, indices: Sequence[int]) -> "TokenBatch":
        """The batch in which these samples have their large fields. All ranks call it together."""
        whole = copy.copy(self)
        whole._samples = fetched(self._samples, indices)  # noqa: SLF001 (this class)
        return whole

    def in_groups(self, groups: Sequence[Sequence[int]]) -> "TokenBatch":
        """Like `only`, for these groups' samples. No micro-batch will have a part of a group."""
        indices = [index for group in groups for index in group]
        if len(set(indices)) < len(indices) or not set(indices) <= set(range(len(self))):
            raise InputError(f"groups must hold indices below {len(self)}, and none twice")
        part = copy.copy(self.only(indices))
        trained = set(part.trained)
        part.groups = list(filter(None, ([at for at in some if at in trained] for some in groups)))
        part.plans = {}
        return part

    def at_last_tokens(self, pad: int | None) -> "TokenBatch":
        """The batch whose column has a classifier's output at each sample's last token.

        As in `transformers`, that is the last one that is not `pad`. A column has the output
        before each response token, so the response here is one token that nothing reads.
        """
        samples = []
        for sample in self:
            last = int(np.flatnonzero(np.asarray(sample.tokens) != pad).max(initial=0))
            tokens: Any = np.append(sample.tokens[: last + 1], sample.tokens[last])
            samples.append(Sample.unscored(tokens, 1, images=sample.images))
        return TokenBatch(samples, self._names)

    def replay_routing(self, spec: ModelSpec) -> None:
        """Let micro-batches carry the samples' routing, if any. All ranks call it together."""
        if not self._is_routed:
            return
        self.routing_shape = len(spec.expert_layers), spec.top_k
        given = {index: self[index].rollout_routed_experts for index in self.trained}
        held = {at: ids.values for at, ids in given.items() if isinstance(ids, RankLocal)}
        self._keys = {at: routing_keys(ids) for at, ids in given.items() if at not in held}
        mine = {at: routing_keys(ids) for at, ids in held.items() if ids is not None}
        for keys in from_all_large(mine) if held else ():
            self._keys |= keys

    def token_keys(self, spec: ModelSpec | None) -> list[np.ndarray] | None:
        """For each of `trained`, a key for every token, equal where its routing and image are."""
        routing = [self._keys[index] for index in self.trained] if self._keys else None
        if not self.images:
            return routing
        processor = cast(ModelSpec, spec).processor
        # Not the digests: the order of a tree's branches would then follow how a file was packed.
        numbers = {digest: at for at, digest in enumerate(self.images, 1)}
        keys = []
        for index in self.trained:
            sample = self[index]
            keys.append(np.zeros(len(sample.tokens), np.int32))
            if sample.images:
                with naming(self.name(index)):
                    placement = processor.place(sample.tokens, sample.images)
                own = [*(numbers[image.digest] for image in sample.images), 0]
                keys[-1][:] = np.array(own)[placement.numbers]
        return list(map(np.column_stack, zip(routing, keys, strict=True))) if routing else keys

    def check_finite(self, column: Tensor, subject: str) -> None:
        """Stop at log-probabilities that are not finite. Every rank has the same column."""
        if not column.isfinite().all():
            place = int(column.isfinite().logical_not().nonzero()[0])
            index = bisect.bisect_right(self._starts, place) - 1
            raise RunError(
                f"{self.name(index)}: {subject} gives token {place - self._starts[index]} of the "
                f"response the log-probability {column[place].item()}, which is not finite"
            )

    def name(self, index: int) -> str:
        return f"samples[{index}]" if self._names is None else self._names[index]

    def places(self, indices: Sequence[int]) -> Tensor:
        """Where these samples' response tokens lie in a column."""
        spans = [torch.arange(self._starts[index], self._starts[index + 1]) for index in indices]
        return torch.cat([torch.zeros(0, dtype=torch.int64), *spans])

    def spans(self, tokens: int) -> Iterator[tuple[slice, slice]]:
        """Runs of whole samples with about this many response tokens, and their places."""
        first = 0
        while first < len(self):
            end = min(len(self), bisect.bisect_left(self._starts, self._starts[first] + tokens))
            yield slice(first, end), slice(self._starts[first], self._starts[end])
            first = end

    def by_sample(self, column: Tensor) -> list[np.ndarray]:
        """Each sample's view of a column on the host."""
        return np.split(column.numpy(), self._starts[1:-1])

    def new_column(self) -> Tensor:
        return torch.zeros(self._starts[-1], dtype=torch.float32)

    def masked(self, column: Tensor) -> Tensor:
        """A copy on the host, with 0 for each token that is not trained."""
        return column.cpu().where(self.lengths.loss_mask.bool(), 0)

    def column(self, values_of: "SampleValues", device: torch.device, *args: str) -> Tensor:
        """The column of `values_of(batch, index, *args)`. It is made when it is first asked for."""
        key = values_of, device, args
        if key not in self._columns:
            parts = [
                np.broadcast_to(values_of(self, index, *args), sample.response_length)
                for index, sample in enumerate(self)
            ]
            self._columns[key] = torch.from_numpy(np.concatenate(parts)).to(device)
        return self._columns[key]

    def sampler_log_probs(self) -> Tensor | None:
        """The column of `rollout_log_probs`, if every trained sample has them."""
        if any(self[index].rollout_log_probs is None for index in self.trained):
            return None
        column = np.zeros(self._starts[-1], np.float32)
        for index in self.trained:
            column[self._starts[index] : self._starts[index + 1]] = self[index].rollout_log_probs
        return torch.from_numpy(column)

    def fingerprint(self) -> int:
        """Differs, almost surely, between batches with other tokens, masks or rewards."""
        scores = [(float(plain(sample.reward)), str(sample.rollout_id)) for sample in self]
        images = [image.digest for sample in self for image in sample.images or ()]
        checksum = zlib.crc32(repr((scores, self._starts, images)).encode())
        for part in (self.lengths.loss_mask.numpy(), *(sample.tokens for sample in self)):
            checksum = zlib.crc32(np.ascontiguousarray(part).data, checksum)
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


# One number for a sample, or one for each of its response tokens.
SampleValues = Callable[..., Any]


def accept(samples: Sequence[Sample], spec: ModelSpec) -> TokenBatch:
    """The batch, once every rank has found its samples valid and the same as the others'."""
    if isinstance(samples, TokenBatch):
        return samples

    def check() -> TokenBatch:
        if not (valid := [sample for _, sample in prepared(numbered(samples), spec)]):
            raise no_samples()
        return TokenBatch(valid)

    batch = together(check)
    if len(set(from_all(batch.fingerprint()))) > 1:
        raise InputError("the ranks passed different samples; each must pass the whole batch")
    batch.replay_routing(spec)
    return batch


def prepared(named: Iterable[tuple[str, Sample]], spec: ModelSpec) -> Iterator[tuple[str, Sample]]:
    """Each sample in arrays, once it has been checked against the model."""
    for name, sample in checked(named, vocab_size=spec.vocab_size, max_length=spec.context_length):
        with naming(name):
            sample = _with_checked_images(_with_checked_routing(in_arrays(sample), spec), spec)
        yield name, sample


def _with_checked_images(sample: Sample, spec: ModelSpec) -> Sample:
    if sample.images is None or (isinstance(sample.images, list | tuple) and not sample.images):
        # Another sampler may have drawn a placeholder, which is then a token like any other.
        if spec.tower is not None:
            spec.processor.place(sample.tokens[: len(sample.tokens) - sample.response_length], ())
        return sample
    images = spec.processor.read(sample.images)
    spec.processor.place(sample.tokens, images)
    return replace(sample, images=images)


def _with_checked_routing(sample: Sample, spec: ModelSpec) -> Sample:
    given = sample.rollout_routed_experts
    if (ids := given.values if isinstance(given, RankLocal) else given) is None:
        return sample
    ids = checked_routing(
        ids,
        len(sample.tokens),
        experts=spec.experts,
        top_k=spec.top_k,
        layers=spec.layers,
        expert_layers=spec.expert_layers,
    )
    routing = RankLocal(given.rank, ids) if isinstance(given, RankLocal) else ids
    return replace(sample, rollout_routed_experts=routing)


def lengths_of(samples: Sequence[Sample]) -> rl_cp.Batch:
    masks = [sample.loss_mask for sample in samples]
    return rl_cp.Batch(
        [len(sample.tokens) for sample in samples],
        [sample.response_length for sample in samples],
        None if all(mask is None for mask in masks) else masks,
    )
