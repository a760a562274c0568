"""Load the policy for a command that only samples from it."""

from pathlib import Path

from rl_megatron._algorithm.learner import learner_for
from rl_megatron._config import RunConfig
from rl_megatron._dist.agree import together
from rl_megatron._dist.ranks import join
from rl_megatron._families.find import find_policy
from rl_megatron._learner.learner import ShardedModel
from rl_megatron._logs.console import say
from rl_megatron._run.trainer import Trainer, trained_networks
from rl_megatron._store.checkpoint import restore
from rl_megatron._store.dependencies import record


def load_policy(config: RunConfig, checkpoint: Path | None) -> tuple[ShardedModel, int]:
    """The settings' model or the checkpoint's, and its step. Every rank calls it."""
    join(config.layout)
    if checkpoint is None:
        return learner_for(together(lambda: find_policy(config)), config, frozen=True), 0
    trainer = Trainer(config)
    networks = trained_networks(trainer)
    manifest, changes = restore(checkpoint, networks, record(networks["policy"], {}))
    if changes:
        say("inputs that have changed since the checkpoint: " + "; ".join(changes))
    return trainer.policy, manifest.step
