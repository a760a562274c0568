"""Taking back an update that fails halfway, so that the step before it can still be saved."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from rl_megatron._config.run import needs_undo_copy
from rl_megatron._dist.agree import merge_disjoint
from rl_megatron._learner.optimizer import STATE, Shard
from rl_megatron._run.trainer import Trainer, trained_networks


class _Copy:
    """Flat tensors as they are now: on the host, or for a CPU's, in a file without a name."""

    def __init__(self, tensors: Sequence[Tensor], folder: Path | None) -> None:
        self._sizes = [len(x) for x in tensors]
        self._file = None
        if all(x.is_cpu for x in tensors):
            # A full disk is no reason to stop: it then takes memory after all.
            with suppress(OSError), ExitStack() as stack:
                file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                for x in tensors:
                    file.write(x.numpy().data)
                file.seek(0)
                self._file = file
                stack.pop_all()
        self._tensors = [] if self._file else [x.to("cpu", copy=True) for x in tensors]

    def __iter__(self) -> Iterator[Tensor]:
        if self._file is None:
            yield from self._tensors
            return
        self._file.seek(0)
        for size in self._sizes:
            x = torch.empty(size, dtype=torch.float32, device="cpu")
            self._file.readinto(x.numpy().data)
            yield x

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class Undo:
    """Brings a trainer back to its last finished step.

    An update that fails before its first optimizer step has changed nothing. So where a policy and
    its critic make one step each, the policy's is held back until the critic's. If an update goes
    on with weights that it has changed, the state is copied beforehand, since Adam cannot be run
    backwards. Replicas share that copy, so it takes no more room than a save does.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        networks = trained_networks(trainer)
        self._optimizers = [network.optimizer for network in networks.values()]
        self.needs_copy = needs_undo_copy(trainer.config)
        if "critic" in networks and not self.needs_copy:
            networks["policy"].optimizer.holds_back = True
            networks["critic"].optimizer.follower = networks["policy"].optimizer
        self._copy: _Copy | None = None
        self._counts: list[int] | None = None  # of optimizer steps, before an unfinished update

    @contextmanager
    def on_failure(self, *, has_unsaved_work: bool) -> Iterator[None]:
        """Surrounds an update."""
        step = self._trainer.step
        algorithm_state = self._trainer.algorithm_state
        if self.needs_copy and has_unsaved_work:
            parts = self._own_parts()
            state = [getattr(shard, name)[part] for shard, part in parts for name in STATE]
            self._copy = _Copy(state, getattr(self._trainer.config, "out", None))
        self._counts = self._present_counts()
        try:
            yield
        except BaseException:
            self._trainer.step = step
            self._trainer.algorithm_state = algorithm_state
            for optimizer in self._optimizers:
                optimizer.drop_held_step()
            raise
        self._forget()  # a save may need the room

    @property
    def is_possible(self) -> bool:
        return self._copy is not None or self._counts in (None, self._present_counts())

    def restore(self) -> None:
        """All ranks call it, once they know that all have failed alike."""
        if self._counts is None or self._copy is None:
            return
        copies = iter(self._copy)
        for shard, part in self._own_parts():
            param = shard.weight.param
            for name in STATE:
                # Each replica copied only a part, so they put the whole together again.
                whole = shard.master.new_zeros(param.numel())
                whole[shard.span][part] = next(copies).to(whole.device)
                merge_disjoint(whole, shard.weight.replicas)
                getattr(shard, name).copy_(whole[shard.span])
                if name == "master":
                    param.detach().copy_(whole.view(param.shape))
        for optimizer, count in zip(self._optimizers, self._counts, strict=True):
            optimizer.steps = count
        self._forget()

    def _forget(self) -> None:
        if self._copy is not None:
            self._copy.close()
        self._counts = None
        self._copy = None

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
