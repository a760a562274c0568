"""Taking back an update that fails halfway, so that the step before it can still be saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rl_megatron._config.section import names_code
from rl_megatron._learner.optimizer import STATE
from rl_megatron._run.trainer import Trainer, trained_networks


class Undo:
    """Knows whether a trainer's weights are those of a finished step.

    An update that fails before its first optimizer step has changed nothing. Where the user's code
    runs after one, the state is copied to the host beforehand, since Adam cannot be run backwards.
    """

    def __init__(self, trainer: Trainer, *, has_custom_loss: bool) -> None:
        self._trainer = trainer
        self._optimizers = [network.optimizer for network in trained_networks(trainer).values()]
        algorithm = trainer.config.algorithm
        has_several_steps = algorithm.epochs * algorithm.mini_batches > 1
        has_custom_loss = has_custom_loss or names_code(algorithm.loss)
        self._needs_copy = names_code(algorithm.name) or (has_custom_loss and has_several_steps)
        self._copies: list[Tensor] = []
        self.is_between_steps = True

    @contextmanager
    def on_failure(self, *, has_unsaved_work: bool) -> Iterator[None]:
        """Surrounds an update."""
        step = self._trainer.step
        algorithm_state = self._trainer.algorithm_state
        counts = [optimizer.steps for optimizer in self._optimizers]
        if has_copy := self._needs_copy and has_unsaved_work:
            self._copies = self._copies or [
                torch.empty_like(x, device="cpu") for x in self._state()
            ]
            for copy, tensor in zip(self._copies, self._state(), strict=True):
                copy.copy_(tensor)
        try:
            yield
        except BaseException:
            self.is_between_steps = False
            self._trainer.step = step
            self._trainer.algorithm_state = algorithm_state
            if has_copy:
                for copy, tensor in zip(self._copies, self._state(), strict=True):
                    tensor.copy_(copy)
                for optimizer, count in zip(self._optimizers, counts, strict=True):
                    optimizer.steps = count
            self.is_between_steps = counts == [optimizer.steps for optimizer in self._optimizers]
            raise

    def _state(self) -> Iterator[Tensor]:
        for optimizer in self._optimizers:
            for shard in optimizer.shards:
                yield from (getattr(shard, name) for name in STATE)
                param = shard.weight.param
                # A whole float32 parameter is its own master.
                if shard.master.dtype != param.dtype or len(shard.master) != param.numel():
                    yield param.detach()
