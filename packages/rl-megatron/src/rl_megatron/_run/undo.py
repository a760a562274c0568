"""Taking back an update that fails halfway, so that the step before it can still be saved."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from rl_megatron._config.run import needs_undo_copy
from rl_megatron._dist.agree import merge_disjoint
from rl_megatron._learner.optimizer import STATE, Shard
from rl_megatron._run.trainer import Trainer, trained_networks


class Undo:
    """Brings a trainer back to its last finished step.

    An update that fails before its first optimizer step has changed nothing. If more follows that
    step, the state is copied to the host beforehand, since Adam cannot be run backwards. Replicas
    share that copy, so it takes no more room than a save does.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._optimizers = [network.optimizer for network in trained_networks(trainer).values()]
        self.needs_copy = needs_undo_copy(trainer.config)
        self._copies: list[Tensor] = []
        self._counts: list[int] | None = None  # of optimizer steps, before an unfinished update

    @contextmanager
    def on_failure(self, *, has_unsaved_work: bool) -> Iterator[None]:
        """Surrounds an update."""
        step = self._trainer.step
        algorithm_state = self._trainer.algorithm_state
        if self.needs_copy and has_unsaved_work:
            self._copies = [
                getattr(shard, name)[part].to("cpu", copy=True)
                for shard, part in self._own_parts()
                for name in STATE
            ]
        self._counts = self._present_counts()
        try:
            yield
        except BaseException:
            self._trainer.step = step
            self._trainer.algorithm_state = algorithm_state
            raise
        self._counts = None
        self._copies = []  # a save may need the room

    @property
    def is_possible(self) -> bool:
        return bool(self._copies) or self._counts in (None, self._present_counts())

    def restore(self) -> None:
        """All ranks call it, once they know that all have failed alike."""
        if self._counts is None or not self._copies:
            return
        copies = iter(self._copies)
        for shard, part in self._own_parts():
            param = shard.weight.param
            for name in STATE:
                whole = shard.master.new_zeros(param.numel())
                whole[shard.span][part] = next(copies).to(whole.device)
                merge_disjoint(whole, shard.weight.replicas)
                getattr(shard, name).copy_(whole[shard.span])
                if name == "master":
                    param.detach().copy_(whole.view(param.shape))
        for optimizer, count in zip(self._optimizers, self._counts, strict=True):
            optimizer.steps = count
        self._counts = None
        self._copies = []

    def _present_counts(self) -> list[int]:
        return [optimizer.steps for optimizer in self._optimizers]

    def _own_parts(self) -> Iterator[tuple[Shard, slice]]:
        """Each shard, and the part of it that no other replica copies."""
        for optimizer in self._optimizers:
            for shard in optimizer.shards:
                size = len(shard.master)
                replicas = shard.weight.replicas
                at, parts = (0, 1) if optimizer.is_sharded else (replicas.rank(), replicas.size())
                yield shard, slice(size * at // parts, size * (at + 1) // parts)
