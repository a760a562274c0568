"""Checks that fail on every rank or on none, as a rank that raised alone would hang the rest."""

import math

import torch
from torch import Tensor

from .arguments import ALL_IDS, RowArguments, Settings
from .group import Group, check_group, gather, size_of
from .operators import outside_graph

UNKNOWN_WIDTH = -1
_HEADER = 3
_PRIME = (1 << 24) - 3  # numbers below it are exact in float32


class ValueCheck:
    """This rank's check of its tensors' values. A fault is raised once all ranks know of it."""

    def __init__(self, fault: str | None, settings: Settings, name: str, shared: Tensor) -> None:
        """`shared` holds integers that must be the same on every rank."""
        self.fault = fault
        self.settings = settings
        self.name = name
        self.shared = shared

    @classmethod
    def on(cls, arguments: RowArguments, settings: Settings) -> "ValueCheck":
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

        # Weighted by place, so that the same ids in another order differ too.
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
    # The header rides on the payload's own gather, so the check costs no further collective.
    header = payload.new_tensor([fault, width, 0])
    header[2] = checksum % _PRIME
    return gather(torch.cat([header, payload.flatten()])[None], group)


def _check_widths(widths: list[int]) -> None:
    if len(set(widths) - {UNKNOWN_WIDTH}) > 1:
        raise ValueError(f"vocabulary shards must be equal, so pad them; they have {widths} ids")


def refuse(group: Group, device: torch.device, payload_size: int, local_vocab: int) -> None:
    """Stands in for `ValueCheck.share` on a rank whose arguments are too malformed to be checked.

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


class RaiseOnAllRanks:
    """If its block raises, this rank joins the call's first collective before the error goes on.

    That collective is on the device of the first tensor among `inputs`. It carries `per_token`
    numbers for each row of that tensor. Set `local_vocab` as soon as it can be trusted.
    """

    def __init__(
        self, group: Group, *inputs: object, per_token: int = 0, validate: bool = True
    ) -> None:
        check_group(group)
        # Without `validate` the other ranks exchange no header, so there is nothing to join.
        self.group = group if validate else None
        self.inputs = inputs
        self.per_token = per_token
        self.local_vocab = UNKNOWN_WIDTH

    def __enter__(self) -> "RaiseOnAllRanks":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if kind is not None and isinstance(error, Exception):
            # A compiled graph cannot hold a collective that runs only after an error.
            outside_graph(self._tell_the_group)()

    def _tell_the_group(self) -> None:
        first = next((x for x in self.inputs if isinstance(x, Tensor)), None)
        if first is not None and size_of(self.group) > 1:
            payload_size = self.per_token * math.prod(first.shape[:-1])
            refuse(self.group, first.device, payload_size, self.local_vocab)
