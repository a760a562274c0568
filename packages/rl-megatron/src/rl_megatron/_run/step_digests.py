"""What an exact run logs for `diff` and `replay`, beside the `Trainer`'s two digests.

`samples_digest` and `weights_digest` see neither groups, nor what the sampler recorded, nor where
in a tensor a value lies.
"""

import functools
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rl_megatron._data.rank_local import LARGE_FIELDS, local_values, owner_rank
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import from_all
from rl_megatron._learner.network import TrainedNetwork
from rl_megatron._model.kernels.cpu_rows import row_kernel, row_of
from rl_megatron._run.chain import tags_of

_BITS = 48  # so that the number survives as a float, in any reader of JSON
_CHUNK = 1 << 24  # elements whose int64 products are held at once


def step_digests(
    samples: Sequence[Sample], networks: Mapping[str, TrainedNetwork]
) -> tuple[dict[str, int], dict[str, str]]:
    """The metrics, and the tags of the samples and of the tensors. All ranks call it.

    Each digest is a sum of integers, so no layout changes it.
    """
    numbers: dict[str, int] = {}  # a group's name does not matter, only who shares it
    groups = [numbers.setdefault(str(sample.group_index), len(numbers)) for sample in samples]
    parts = from_all((_sampler_part(samples), _weights_part(networks)))
    sampler = sum(part for part, _ in parts)
    tensors: Counter[str] = Counter()
    for _, sums in parts:
        tensors.update(sums)
    weights = sum(total * (zlib.crc32(name.encode()) | 1) for name, total in tensors.items())
    metrics = {
        "groups_digest": zlib.crc32(repr(groups).encode()),
        "sampler_digest": sampler % (1 << _BITS),
        "weights_order_digest": weights % (1 << 64) >> (64 - _BITS),
    }
    in_order = ((tensors[name] % (1 << 64)).to_bytes(8) for name in sorted(tensors))
    return metrics, {"samples": tags_of(map(_content, samples)), "tensors": tags_of(in_order)}


def tensor_names(networks: Mapping[str, TrainedNetwork]) -> list[str]:
    """In the order of their tags. All ranks call it."""
    own = {
        f"{role}.{piece.name}"
        for role, network in networks.items()
        for shard in network.optimizer.shards
        for piece in shard.weight.pieces
    }
    return sorted(set().union(*from_all(own)))


def _content(sample: Sample) -> bytes:
    mask = np.ones(sample.response_length) if sample.loss_mask is None else sample.loss_mask
    log_probs = () if sample.rollout_log_probs is None else sample.rollout_log_probs
    fields = [(sample.tokens, "<i4"), (mask, "u1"), (log_probs, "<f4"), (sample.reward, "<f8")]
    return b"".join(np.asarray(values, dtype).tobytes() for values, dtype in fields)


def _sampler_part(samples: Sequence[Sample]) -> int:
    """Of the sampler's log-probabilities, kept ids and routing, for this rank's samples."""
    total = 0
    for index, sample in enumerate(samples):
        owner = owner_rank(sample)
        if dist.get_rank() != (index % dist.get_world_size() if owner is None else owner):
            continue
        fields = vars(sample) | local_values(sample)
        crc = zlib.crc32(f"{index}/{sample.rollout_vocab_size}".encode())
        for name in ("rollout_log_probs", *LARGE_FIELDS):
            if fields[name] is not None:
                dtype = np.int32 if name in LARGE_FIELDS else np.float32
                crc = zlib.crc32(np.ascontiguousarray(fields[name], dtype).data, crc)
        total += crc
    return total


def _weights_part(networks: Mapping[str, TrainedNetwork]) -> dict[str, int]:
    """By tensor, each master weight's bits times a random number for each index, mod 2**64."""
    sums, names = [], []
    for role, network in networks.items():
        for shard in network.optimizer.shards:
            weight = shard.weight
            if not weight.is_counted_here(network.ranks) or weight.owned.start == weight.owned.stop:
                continue
            local = shard.master
            if len(local) < weight.param.numel():  # zeros add nothing for the other ranks' parts
                local = local.new_zeros(weight.param.numel())
                local[shard.span] = shard.master
            for piece in weight.pieces:
                if all(piece.shape):
                    values = piece.read(local.view(weight.param.shape))
                    sums.append(_weighted_sum(values.view(torch.int32), piece.box))
                    names.append(f"{role}.{piece.name}")
    totals = torch.stack(sums).tolist() if sums else []
    return dict(zip(names, totals, strict=True))


def _weighted_sum(bits: Tensor, box: Sequence[slice]) -> Tensor:
    """Sums out one dimension at a time, the last first. `bits` is left as it is."""
    for dim, side in reversed(list(enumerate(box))):
        factors = _factors(dim, side.start, side.stop, bits.device)
        rows = bits.reshape(-1, len(factors))
        # All but the first sum are small, and so not worth a second kernel.
        if rows.is_cpu and rows.dtype == torch.int32:
            bits = factors.new_empty(len(rows))
            _row_sums(len(rows), (rows, factors, bits))
        else:
            at_once = max(1, _CHUNK // len(factors))
            bits = torch.cat([some.long().mul_(factors).sum(1) for some in rows.split(at_once)])
    return bits.sum()


@row_kernel
def _row_sums(first: int, end: int, rows: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    for at in range(first, end):
        row = row_of(rows, at, len(factors))
        total = 0
        for i in range(len(factors)):
            total += row[i] * factors[i]
        out[at] = total


@functools.cache
def _factors(dim: int, start: int, stop: int, device: torch.device) -> Tensor:
    """Odd, so that no bit of a weight is lost. NumPy keeps a bit generator's stream fixed."""
    raw = np.random.PCG64(dim).advance(start).random_raw(stop - start)
    return torch.from_numpy(raw.view(np.int64) | 1).to(device)
