"""The context-parallel functions that slime's users call, over this package's own API.

The CP size and rank come from `megatron.core.mpu`, which is looked up at each call.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._batch import Batch, checked_lengths, joined_masks
from ._collective import on_group_device
from ._inputs import Integers, Ragged, integer, is_placeholder
from ._layout import Layout, scored_responses, scored_spans
from ._ranges import ranges
from ._segments import Segments
from ._shard import Shard
from ._weights import weighted_sum

__all__ = [
    "all_gather_with_cp",
    "gather_and_reduce_log_dict",
    "get_logits_and_tokens_offset_with_cp",
    "get_sum_of_sample_mean",
    "reduce_train_step_metrics",
    "rollout_log_metric_contribution",
    "slice_log_prob_with_cp",
    "slice_with_cp",
]

_Spans = tuple[tuple[int, int], ...]
_Values = TypeVar("_Values", bound=Tensor | list[float])


def _mpu() -> Any:
    try:
        from megatron.core import mpu
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"rl_cp.compat reads the CP size and rank from megatron.core.mpu ({error}). "
            "Install megatron-core, or use rl_cp's own API, which takes a Layout.",
            name=error.name,
        ) from error
    return mpu


def _layout() -> Layout:
    mpu = _mpu()
    # Before its groups exist, Megatron reports a size of 0.
    size = mpu.get_context_parallel_world_size()
    if size == 0:
        raise RuntimeError("Megatron's context-parallel group is not initialised")
    return Layout(size, mpu.get_context_parallel_rank() if size > 1 else 0)


def get_logits_and_tokens_offset_with_cp(
    total_length: int, response_length: int
) -> tuple[int, _Spans, _Spans, _Spans]:
    """The chunk size, and this rank's two chunks, spans of logits and spans of scored tokens.

    Spans are `(start, end)`, counted from the start of the prompt; an empty one is `(0, 0)`.
    """
    layout = _layout()
    totals, responses = checked_lengths([total_length], [response_length])
    size = layout.chunk_size(int(totals))
    firsts, lengths = (row[0].tolist() for row in scored_spans(layout, totals, responses))

    def scored(shift: int) -> _Spans:
        spans = zip(firsts, lengths, strict=True)
        return tuple((at + shift, at + shift + n) if n else (0, 0) for at, n in spans)

    return size, tuple((i * size, (i + 1) * size) for i in layout.chunks), scored(0), scored(1)


def get_sum_of_sample_mean(
    total_lengths: Integers,
    response_lengths: Integers,
    loss_masks: Ragged,
    sample_denoms: Sequence[float | Tensor] | Tensor | None = None,
    calculate_per_token_loss: bool = False,
) -> Callable[[Tensor], Tensor]:
    """A function from this rank's response values to the sum of masked sum / max(denominator, 1).

    Masks are whole, not sharded. A sample's denominator defaults to the sum of its mask. With
    `calculate_per_token_loss` there is none.
    """
    totals, responses = checked_lengths(total_lengths, response_lengths)
    layout = _layout()
    mask = joined_masks(loss_masks, responses)
    starts, lengths = scored_responses(layout, totals, responses)
    if calculate_per_token_loss:
        divisors = mask.new_ones(len(totals), dtype=torch.float64)
    elif sample_denoms is None:
        divisors = Segments(responses, mask.device).local_sum(_widened(mask))
    else:
        divisors = _denominators(sample_denoms, len(totals)).to(mask.device, torch.float64)
    if layout.cp_size > 1:
        mask = mask.index_select(0, ranges(starts, lengths).to(mask.device))

    @functools.cache
    @torch.inference_mode(False)  # a later call may need them for a backward pass
    def weights(device: torch.device, dtype: torch.dtype) -> Tensor:
        factors = divisors.clamp(min=1).reciprocal().to(device, dtype)
        return Segments(lengths.sum(1), device).spread(factors).mul_(mask.to(device))

    def sum_of_sample_mean(values: Tensor) -> Tensor:
        if values.shape != mask.shape:
            raise ValueError(
                f"values has shape {list(values.shape)}, "
                f"but this CP rank scores {len(mask)} response tokens"
            )
        values = _widened(values.to(mask.device) if is_placeholder(values) else values)
        factors = weights(values.device, values.dtype)
        total = weighted_sum(values, factors)
        # slime's users also log with this, so it starts no graph of its own.
        return total if values.requires_grad or factors.requires_grad else total.detach()

    return sum_of_sample_mean


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _denominators(given: Sequence[float | Tensor] | Tensor, samples: int) -> Tensor:
    if not isinstance(given, Tensor):
        tensors = [entry for entry in given if isinstance(entry, Tensor)]
        if tensors and len(tensors) == len(given):
            given = torch.stack(tensors)  # as_tensor would wait for the device once per entry
        else:
            given = torch.as_tensor(given, dtype=torch.float64)
    if given.numel() != samples:
        raise ValueError(f"sample_denoms has {given.numel()} entries for {samples} samples")
    return given.flatten()


def reduce_train_step_metrics(
    losses_reduced: Sequence[Mapping[str, Any]],
    *,
    calculate_per_token_loss: bool,
    step_global_batch_size: int,
    cp_size: int,
    dp_with_cp_group: dist.ProcessGroup | None,
) -> dict[str, float]:
    """Merge each micro-batch's `{"keys": names, "values": tensor([token_count, *sums])}`.

    Sums are divided by the batch size, or per token by `token_count / cp_size` (0.0 if there are
    no tokens). It is one `all_reduce`, so every rank must report the same names in the same order.
    A rank with no micro-batch passes one entry with those names and zeros.
    """
    if not losses_reduced:
        # Without the names this rank cannot size the message, so it cannot tell the others.
        raise ValueError(
            "losses_reduced has no micro-batch, so there are no names to reduce; "
            "pass one entry with the other ranks' keys and zeros as its values"
        )
    names = list(dict.fromkeys(name for entry in losses_reduced for name in entry["keys"]))
    columns = {name: column for column, name in enumerate(names, start=1)}
    values = losses_reduced[0]["values"].new_zeros(len(names) + 1, dtype=torch.float64)
    problem = None
    for number, entry in enumerate(losses_reduced):
        keys = list(entry["keys"])
        row = entry["values"].detach().to(values)
        if row.shape != (len(keys) + 1,):
            problem = (
                f"micro-batch {number}: values has shape {list(row.shape)}, "
                f"but should hold a token count and {len(keys)} sums"
            )
            values.fill_(math.nan)
        elif keys == names:
            values += row
        else:
            values.index_add_(0, torch.tensor([0, *map(columns.get, keys)], device=row.device), row)
    dist.all_reduce(values, group=dp_with_cp_group)
    count, *sums = values.tolist()
    # Raised only after the all-reduce, which carried the NaN to every rank.
    if problem or math.isnan(count):
        raise ValueError(problem or "a rank of the group reported bad values or a NaN token count")
    if calculate_per_token_loss:  # every CP rank reported the whole sample's count
        divisor = count / integer("cp_size", cp_size, 1)
    elif (divisor := step_global_batch_size) <= 0:
        raise ValueError(f"step_global_batch_size must be positive, not {divisor}")
    return {name: x / divisor if divisor else 0.0 for name, x in zip(names, sums, strict=True)}


def rollout_log_metric_contribution(
    per_rank_reducer_sum: float, *, cp_size: int, num_rollouts_in_rollout: int, dp_size: int
) -> tuple[float, float]:
    """This rank's `(sum, count)` for `gather_and_reduce_log_dict` over the DP × CP group."""
    return (
        integer("cp_size", cp_size, 1) * per_rank_reducer_sum,
        num_rollouts_in_rollout / integer("dp_size", dp_size, 1),
    )


def gather_and_reduce_log_dict(
    log_dict: Mapping[str, Any],
    *,
    dp_size: int,
    dp_src_rank: int,
    dp_group: dist.ProcessGroup | None,
) -> dict[str, float] | None:
    """On global rank `dp_src_rank`, each entry merged over the group; `None` on the others.

    A `(sum, count)` entry becomes total sum / total count (0.0 for no count), and a plain number
    its mean over the `dp_size` ranks. A rank that lacks a key adds nothing to its sum.
    """
    if dp_size != (size := dist.get_world_size(dp_group)):
        raise ValueError(f"dp_size is {dp_size}, but dp_group has {size} ranks")
    entries = {name: _log_entry(entry) for name, entry in log_dict.items()}
    gathered: list[Any] | None = [None] * dp_size if dist.get_rank() == dp_src_rank else None
    dist.gather_object(entries, gathered, dst=dp_src_rank, group=dp_group)
    by_name = defaultdict(list)
    for rank in gathered or [entries]:
        for name, entry in rank.items():
            if entry is None:
                raise TypeError(f"log entry {name!r} is neither a number nor a (sum, count) pair")
            by_name[name].append(entry)
    if gathered is None:
        return None
    reduced = {}
    for name, parts in by_name.items():
        if len(set(map(len, parts))) > 1:
            raise ValueError(f"log entry {name!r} is a number on some ranks and a pair on others")
        total, *counts = map(sum, zip(*parts, strict=True))
        count = counts[0] if counts else dp_size
        reduced[name] = total / count if count else 0.0
    return reduced


def _log_entry(entry: Any) -> tuple[float, ...] | None:
    """Plain floats, or `None` for a bad entry: raising here would leave the others waiting."""
    is_pair = isinstance(entry, tuple | list) and len(entry) == 2
    try:
        return tuple(map(float, entry if is_pair else [entry]))
    except (TypeError, ValueError, RuntimeError):
        return None


def slice_with_cp(tokens: Tensor, pad_value: float | Callable[[Tensor, int], Tensor]) -> Tensor:
    """This rank's two chunks of a whole sample, padded along dimension 0. Unchanged at CP 1.

    `pad_value` is a number, or a function from the whole sample and a count, perhaps 0, to the
    sample with that many more rows.
    """
    layout = _layout()
    if layout.cp_size == 1:
        return tokens
    size = layout.chunk_size(len(tokens))
    if callable(pad_value):
        whole = 2 * layout.cp_size * size
        tokens = pad_value(tokens, whole - len(tokens))
        if len(tokens) != whole:
            raise ValueError(f"pad_value returned {len(tokens)} rows, not {whole}")
    held = [tokens[i * size : (i + 1) * size] for i in layout.chunks]
    if not callable(pad_value):
        # Padding is at the sample's end, so a short first chunk means an empty second one.
        missing = 2 * size - sum(map(len, held))
        held.append(tokens.new_full((missing, *tokens.shape[1:]), pad_value))
    return torch.cat(held)


def slice_log_prob_with_cp(values: _Values, total_length: int, response_length: int) -> _Values:
    """This rank's part of a list or tensor with one entry per response token."""
    layout = _layout()
    spans = scored_responses(layout, *checked_lengths([total_length], [response_length]))
    if len(values) != response_length:
        raise ValueError(f"there are {len(values)} values for {response_length} response tokens")
    if layout.cp_size == 1:
        return values
    starts, lengths = (row[0].tolist() for row in spans)
    parts: list[Any] = [values[at : at + n] for at, n in zip(starts, lengths, strict=True)]
    joined: Any = torch.cat(parts) if isinstance(values, Tensor) else [*parts[0], *parts[1]]
    return joined


def all_gather_with_cp(tensor: Tensor, total_length: int, response_length: int) -> Tensor:
    """The inverse of `slice_log_prob_with_cp`. Its backward adds up every CP rank's gradient."""
    layout = _layout()
    if layout.cp_size == 1:  # nothing to move, only lengths to check
        return slice_log_prob_with_cp(tensor, total_length, response_length)
    group = _mpu().get_context_parallel_group()
    # To torch a group of None is the world, but to a Shard it is this process alone.
    group = dist.group.WORLD if group is None else group
    tensor = on_group_device(tensor, group)
    shard = Shard(Batch([total_length], [response_length]), layout, device=tensor.device)
    return shard.gather_trained(tensor, group)
