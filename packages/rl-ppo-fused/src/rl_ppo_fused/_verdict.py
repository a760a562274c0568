"""Checks on the values in the per-token arguments, which fail on every rank or on none."""

import torch
from torch import Tensor

from ._group import Group, gather, size_of
from ._rows import RowArguments

_EXACT_IN_FLOAT32 = 1 << 24


class Verdict:
    """What this rank found. It is raised once the ranks have met, so none is left waiting."""

    def __init__(self, arguments: RowArguments, local_vocab: int, vocab_size: int) -> None:
        self.fault = _find_fault(arguments, vocab_size)
        self.targets, self.local_vocab = arguments.targets, local_vocab

    def share(self, group: Group, payload: Tensor | None = None) -> Tensor:
        """Raises any rank's fault, or returns each rank's float32 `payload`. One collective."""
        if payload is None:
            payload = self.targets.new_empty(0, dtype=torch.float32)
        if size_of(group) == 1:
            if self.fault:
                raise ValueError(self.fault)
            return payload[None]

        header = payload.new_tensor([bool(self.fault), self.local_vocab, 0])
        header[2] = self.targets.sum() % _EXACT_IN_FLOAT32
        messages = gather(torch.cat([header, payload.flatten()])[None], group)
        faults, widths, checksums = messages[:, :3].T.long().tolist()
        if len(set(widths)) > 1:
            raise ValueError(
                f"vocabulary shards must be equal, so pad them; they have {widths} ids"
            )
        if any(faults):
            raise ValueError(
                self.fault
                or f"rank {faults.index(1)} of the group has a bad target, temperature or kept id"
            )
        if len(set(checksums)) > 1:
            raise ValueError("targets differ between ranks; is this the tensor-parallel group?")
        return messages[:, 3:].view(len(messages), *payload.shape)


def _find_fault(arguments: RowArguments, vocab_size: int) -> str | None:
    targets, temperature, _, ids, offsets = arguments
    scale = temperature.reciprocal().float()
    faults = [
        (
            targets,
            (targets < 0) | (targets >= vocab_size),
            f"targets[{{}}] is {{}}, outside the vocabulary of {vocab_size} ids",
        ),
        (
            temperature,
            ~((scale > 0) & (scale < torch.inf)),
            "temperature must be positive and within float32's range, but token {} has {}",
        ),
    ]
    if ids is not None and offsets is not None:
        misplaced = offsets.diff(prepend=offsets.new_zeros(1)) < 0
        misplaced[0] |= offsets[0] != 0
        misplaced[-1] |= offsets[-1] != len(ids)
        faults += [
            (
                ids,
                (ids < 0) | (ids >= vocab_size),
                f"keep_mask.ids[{{}}] is {{}}, outside the vocabulary of {vocab_size} ids",
            ),
            (
                offsets,
                misplaced,
                f"keep_mask.offsets must run from 0 to the number of ids, {len(ids)}, "
                "and never fall, but entry {} is {}",
            ),
        ]
    if not torch.cat([wrong for _, wrong, _ in faults]).any():  # one wait for the device
        return None
    values, wrong, message = next(fault for fault in faults if fault[1].any())
    index = int(wrong.nonzero()[0])
    return message.format(index, values[index].item())
