"""Checks on the values in the per-token arguments, which fail on every rank or on none."""

import torch
from torch import Tensor

from ._group import Group, gather, size_of
from ._rows import RowArguments

UNKNOWN_WIDTH = -1
_HEADER = 3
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

        checksum = self.targets.sum() + len(self.targets)
        messages = _meet(group, payload, bool(self.fault), self.local_vocab, checksum)
        faults, widths, checksums = messages[:, :_HEADER].T.long().tolist()
        _check_widths(widths)
        if any(faults):
            raise ValueError(
                self.fault
                or f"rank {faults.index(1)} of the group has a bad argument; its error says which"
            )
        if len(set(checksums)) > 1:
            raise ValueError("targets differ between ranks; is this the tensor-parallel group?")
        return messages[:, _HEADER:].view(len(messages), *payload.shape)


def _meet(group: Group, payload: Tensor, fault: bool, width: int, checksum: Tensor | int) -> Tensor:
    """A row from each rank: its fault flag, shard width and checksum, then its payload."""
    header = payload.new_tensor([fault, width, 0])
    header[2] = checksum % _EXACT_IN_FLOAT32
    return gather(torch.cat([header, payload.flatten()])[None], group)


def _check_widths(widths: list[int]) -> None:
    if len(set(widths) - {UNKNOWN_WIDTH}) > 1:
        raise ValueError(f"vocabulary shards must be equal, so pad them; they have {widths} ids")


def refuse(group: Group, device: torch.device, payload_size: int, local_vocab: int) -> None:
    """Stands in for `Verdict.share` on a rank whose arguments are too bad to make a verdict of.

    It raises only for unequal shards, which are then the likely cause of this rank's fault.
    """
    payload = torch.zeros(payload_size, dtype=torch.float32, device=device)
    _check_widths(_meet(group, payload, True, local_vocab, 0)[:, 1].long().tolist())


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
