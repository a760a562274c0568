"""What the ranks tell each other after a round, without leaving their event loops."""

import asyncio
from collections.abc import Sequence

import torch
import torch.distributed as dist

from rl_megatron._dist.quiet import without_stdout
from rl_megatron._dist.world import group_timeout

_POLL_SECONDS = 0.001


class RoundExchange:
    """All ranks make it together, on their main threads."""

    def __init__(self) -> None:
        # With servers the rounds go on beside training, so they cannot share its groups.
        self._group = None
        if dist.get_world_size() > 1:
            with without_stdout():
                self._group = dist.new_group(backend="gloo", timeout=group_timeout())
        self._is_waiting = False

    async def summed(self, values: Sequence[int]) -> tuple[list[int], bool]:
        """Each value's sum over the ranks, and whether the caller was cancelled meanwhile.

        A cancellation does not end the wait. The others may begin another round on what this rank
        has sent, so it must hear that, and then tell them that it has stopped.
        """
        if self._group is None:
            return list(values), False
        totals = torch.tensor(values, dtype=torch.int32, device="cpu")
        # A blocking call could deadlock: another rank's round may still need this one's engine.
        work = dist.all_reduce(totals, group=self._group, async_op=True)
        self._is_waiting = True
        was_cancelled = False
        while not work.is_completed():
            try:
                await asyncio.sleep(_POLL_SECONDS)
            except asyncio.CancelledError:
                was_cancelled = True
        self._is_waiting = False
        work.wait()  # raises if a rank has gone
        return totals.tolist(), was_cancelled

    def close(self) -> None:
        if self._group is not None and not self._is_waiting:
            dist.destroy_process_group(self._group)
            self._group = None
