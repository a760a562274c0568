"""Checks on the values in the per-token arguments, which fail on every rank or on none."""

import torch
from torch import Tensor

from ._arguments import ALL_IDS, RowArguments
from ._group import Group, gather, size_of
from ._settings import Settings

UNKNOWN_WIDTH = -1
_HEADER = 3
_PRIME = (1 << 24) - 3  # numbers below it are exact in float32


class Verdict:
    """What this rank found. It is raised once the ranks have met, so none is left waiting."""

    def __init__(self, fault: str | None, settings: Settings, name: str, shared: Tensor) -> None:
        """`shared` holds integers that must be the same on every rank."""
        self.fault, self.settings, self.name, self.shared = fault, settings, name, shared

    @classmethod
    def on(cls, arguments: RowArguments, settings: Settings) -> "Verdict":
        fault = _find_fault(arguments, settings.vocab_size) if settings.validate else None
        return cls(fault, settings, "targets", arguments.targets)

    def share(self, payload: Tensor | None = None) -> Tensor:
        """Raises any rank's fault, or returns each rank's float32 `payload`. One collective."""
        group = self.settings.group
        if payload is None:
            payload = self.shared.new_empty(0, dtype=torch.float32)
        if not self.settings.validate:
            return gather(payload[None], group)
        if size_of(group) == 1:
            if self.fault:
                raise ValueError(self.fault)
            return payload[None]

        places = torch.arange(1, len(self.shared) + 1, device=self.shared.device)
        checksum = ((self.shared.long() % _PRIME + 1) * places).sum()
        messages = _meet(group, payload, bool(self.fault), self.settings.local_vocab, checksum)
        faults, widths, checksums = messages[:, :_HEADER].T.long().tolist()
        _check_widths(widths)
        if any(faults):
            raise ValueError(
                self.fault
                or f"rank {faults.index(1)} of the group has a bad argument; its error says which"
            )
        if len(set(checksums)) > 1:
            raise ValueError(
                f"{self.name} differ between ranks; is this the tensor-parallel group? "
                "For a weight that FSDP has sharded, use model_log_probs"
            )
        return messages[:, _HEADER:].view(len(messages), *payload.shape)


def _meet(group: Group, payload: Tensor, fault: bool, width: int, checksum: Tensor | int) -> Tensor:
    """A row from each rank: its fault flag, shard width and checksum, then its payload."""
    header = payload.new_tensor([fault, width, 0])
    header[2] = checksum % _PRIME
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
    targets, temperature, limits, _, ids, offsets = arguments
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
    if limits is not None:
        faults += [
            (
                limits,
                (limits < 1) | (limits > vocab_size),
                f"vocab_size[{{}}] is {{}}, but must be between 1 and {vocab_size}",
            ),
            (targets, targets >= limits, "targets[{}] is {}, not below that token's vocab_size"),
        ]
    if ids is not None and offsets is not None:
        misplaced = offsets.diff(prepend=offsets.new_zeros(1)) < 0
        misplaced[0] |= offsets[0] != 0
        misplaced[-1] |= offsets[-1] != len(ids)
        faults += [
            (
                ids,
                (ids < ALL_IDS) | (ids >= vocab_size),
                f"keep_mask.ids[{{}}] is {{}}, outside the vocabulary of {vocab_size} ids",
            ),
            (
                offsets,
                misplaced,
                f"keep_mask.offsets must run from 0 to the number of ids, {len(ids)}, "
                "and never fall, but entry {} is {}",
            ),
        ]
        if limits is not None and len(limits):
            places = torch.arange(len(ids), device=ids.device)
            owners = torch.searchsorted(offsets[1:-1].long().contiguous(), places, right=True)
            message = "keep_mask.ids[{}] is {}, not below its token's vocab_size"
            faults.append((ids, ids >= limits[owners], message))
    if not torch.cat([wrong for _, wrong, _ in faults]).any():  # one wait for the device
        return None
    values, wrong, message = next(fault for fault in faults if fault[1].any())
    index = int(wrong.nonzero()[0])
    return message.format(index, values[index].item())
