"""An `ExactSum`'s integers: keeping them from overflowing, and merging those of several ranks."""

import contextlib
import importlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._bins import formats
from .._bins.formats import COMPACT, BinFormat, Bins
from .._bins.reference import to_float
from .._collectives.api import DeterministicCollective
from .._tree.api import uses_triton

# Two arrays at the same offset in their pages contend for the cache, which halves the speed.
_STAGGER = 1088
# Up to this size, a sum on a GPU would rather take memory for carries than make the host wait.
_SMALL = 1 << 20
# Elements that a reduce-scatter copies at a time: for a CPU's cache, and for a GPU's network.
_SCATTER_BLOCK, _NATIVE_SCATTER_BLOCK = 1 << 18, 1 << 24


def _kernels(device: torch.device) -> ModuleType:
    # Imported at first use, as numba and Triton are slow to import and the tree needs neither.
    name = "cpu" if device.type == "cpu" else "cuda" if uses_triton(device) else "reference"
    return importlib.import_module(f".._bins.{name}", __package__)


def _empty_bins(
    size: int, device: torch.device, form: BinFormat, high: Tensor | None = None
) -> Bins:
    def counts(skipped: int) -> Tensor:
        if device.type != "cpu" or size <= _STAGGER:
            return torch.zeros(size, dtype=form.dtype, device=device)
        # NumPy asks for huge pages, which are faster to touch for the first time.
        length = size * form.dtype.itemsize
        memory = np.zeros(length + skipped + 64, np.uint8)
        first = skipped + -memory.ctypes.data % 64  # a vector must not straddle two lines
        return torch.from_numpy(memory[first : first + length].view(f"i{form.dtype.itemsize}"))

    # Later calls may come from threads that are not in inference mode.
    with torch.inference_mode(False):
        window = torch.zeros(size, dtype=torch.uint8, device=device)
        return Bins(window, counts(0) if high is None else high, counts(_STAGGER))


def _largest(bins: Bins) -> int:
    counts = bins[1:] if bins.window.numel() else ()
    return max((abs(int(end)) for count in counts for end in count.aminmax()), default=0)


def native_group(collective: DeterministicCollective) -> dist.ProcessGroup | None:
    """The group whose own integer collectives beat ours: they are order-free as they are."""
    return collective._group if collective.device.type != "cpu" else None


class Counts:
    """The bins of one sum, with a bound on how full they are."""

    def __init__(
        self, size: int, device: torch.device, form: BinFormat, high: Tensor | None = None
    ) -> None:
        self.size = size
        self.device = device
        self.format = form
        self.kernels = _kernels(device)
        self.bins = _empty_bins(size, device, form, high)
        # The upper bits of counts that would have overflowed; few sums ever need them.
        self.carries: Bins | None = None
        # No count exceeds this many of the largest digit.
        self._load = 0
        self._adders = 0
        self._idle = threading.Condition()

    def clear(self) -> None:
        self.bins.window.fill_(formats.EMPTY)
        self.carries = None
        self._load = 0

    def value(self, out: Tensor) -> None:
        if self.carries is None:
            self.kernels.value(self.bins, out)
            return
        carries = self.carry()
        shift = 2.0**self.format.carry_bits
        for block in formats.blocks(self.size):
            own = self.bins.select(block)
            carried = carries.select(block)
            # Both parts are exact in float64, so this rounds as the whole count would.
            high = carried.high.double() * shift + own.high.double()
            low = carried.low.double() * shift + own.low.double()
            out[block] = to_float(self.format, own.window, high, low, out.dtype)

    @contextlib.contextmanager
    def room_for(self, terms: int) -> Iterator[None]:
        with self._idle:
            while self._load + terms > self.format.capacity:
                # Carrying rewrites every count, so no thread may be adding meanwhile.
                if self._adders:
                    self._idle.wait()
                else:
                    self._limit_load(self.format.capacity // 2)
                    if self.format is COMPACT and self.carries is not None:
                        self._check_carries(_largest(self.carries))
            self._load += terms
            self._adders += 1
        try:
            yield
        finally:
            with self._idle:
                self._adders -= 1
                self._idle.notify_all()

    def carry(self) -> Bins:
        if self.carries is None:
            self.carries = _empty_bins(self.size, self.device, self.format)
        window = self.bins.window.clone()
        for bins in self._parts():
            self.kernels.move_up(bins, window)
        for count, carry in zip(self.bins[1:], self.carries[1:], strict=True):
            for block in formats.blocks(len(count)):
                carry[block].add_(count[block] >> self.format.carry_bits)
            count &= (1 << self.format.carry_bits) - 1
        self._load = 1
        return self.carries

    def prepare_to_merge(
        self,
        collective: DeterministicCollective,
        label: str,
        most_terms: int | None,
        repeated: bool,
    ) -> int:
        """Make the ranks' counts safe to add up, and return the load of their total."""
        ranks = collective.world_size
        # With the caller's promise the ranks need not ask each other, so the host does not wait.
        # Each merge leaves every rank the bound of the total, on top of which it adds its own.
        extra = ranks if repeated else 0
        if most_terms is not None and most_terms * (ranks + repeated) <= self.format.capacity:
            if self._load > most_terms * (1 + extra) or self.carries is not None:
                raise ValueError(f"this rank's sum holds more terms than most_terms={most_terms}")
            return most_terms * ranks
        self._limit_load(self.format.capacity // ranks)
        carried = -1 if self.carries is None else _largest(self.carry())
        status = torch.tensor([self._load, carried], device=self.device)
        load, carried = collective._all_max(status, label).tolist()
        self._check_carries(carried * ranks)
        # If any rank has carries then all need them, so that all send the same tensors.
        if carried >= 0:
            self.carry()
        return load * ranks

    def merge(
        self, collective: DeterministicCollective, load: int, sizes: Sequence[int] | None = None
    ) -> None:
        """Add up all ranks' counts. With `sizes`, each keeps only its own consecutive share."""
        group = native_group(collective)
        # Counts can be added only in the same unit, so each element moves to its highest window.
        window = self._highest_windows(collective)
        counts = []
        for bins in self._parts():
            self.kernels.move_up(bins, window)
            counts += [bins.high, bins.low]
        if group is None:
            collective.all_reduce(counts, out=counts)
        elif sizes is None:
            for count in counts:
                dist.all_reduce(count, group=group)
        else:
            for count in counts:
                for rank, share in enumerate(count.split(list(sizes))):
                    if len(share):
                        dist.reduce(share, group=group, group_dst=rank)
        if sizes is not None:
            first, end = [0, *itertools.accumulate(sizes)][collective.rank : collective.rank + 2]
            for bins in self._parts():
                # The other shares now count on their owners, and must not be added a second time.
                bins.window[:first] = bins.window[end:] = formats.EMPTY
        self._load = load

    def scatter(self, collective: DeterministicCollective, load: int, share: "Counts") -> None:
        """Fill `share` with this rank's part of all ranks' counts, and change none of them."""
        ranks = collective.world_size
        size = share.size
        group = native_group(collective)
        share._load = load
        if self.carries is not None:
            share.carry()
        step = max(1, (_SCATTER_BLOCK if group is None else _NATIVE_SCATTER_BLOCK) // ranks)
        window = self._highest_windows(collective).view(ranks, size)
        # Moving a window up drops bits that this sum still needs, so blocks move in a copy.
        scratch = _empty_bins(ranks * min(size, step), self.device, self.format)
        for first in range(0, size, step):
            block = slice(first, first + step)
            target = window[:, block].contiguous().view(-1)
            copy = scratch.select(slice(len(target)))
            for whole, part in zip(self._parts(), share._parts(), strict=True):
                for copied, source in zip(copy, whole, strict=True):
                    copied.view(ranks, -1).copy_(source.view(ranks, size)[:, block])
                self.kernels.move_up(copy, target)
                part.window[block] = copy.window.view(ranks, -1)[collective.rank]
                for count, out in zip(copy[1:], part.select(block)[1:], strict=True):
                    if group is None:
                        collective.reduce_scatter(count, out=out)
                    else:
                        dist.reduce_scatter_tensor(out, count, group=group)

    def _highest_windows(self, collective: DeterministicCollective) -> Tensor:
        if (group := native_group(collective)) is None:
            return collective._all_max(self.bins.window)
        window = self.bins.window.clone()
        dist.all_reduce(window, dist.ReduceOp.MAX, group)
        return window

    def _parts(self) -> list[Bins]:
        return [self.bins] if self.carries is None else [self.bins, self.carries]

    def _limit_load(self, limit: int) -> None:
        if self._load > limit and (self.device.type == "cpu" or self.size > _SMALL):
            # The load assumes the worst of every term, so look before paying for carries.
            self.kernels.move_up(self.bins, self.bins.window.clone())
            self._load = _largest(self.bins) // self.format.largest_digit + 1
        if self._load > limit:
            self.carry()

    def _check_carries(self, largest: int) -> None:
        bits = 2 * self.format.carry_bits - 2
        if largest >= 1 << bits:
            terms = bits + self.format.carry_bits - (self.format.bin_bits - 1)
            raise OverflowError(
                f"the sum would hold more than 2**{terms} terms, which is its limit"
            )
