"""What `step` and `train` share on every rank: starting, reporting and saving."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import torch.distributed as dist

import rl_ppo_fused
from rl_megatron._algorithm.losses import CustomLoss
from rl_megatron._config import Algorithm, RunConfig, TrainerConfig
from rl_megatron._data.sample import Sample
from rl_megatron._dist.agree import on_first_rank
from rl_megatron._dist.ranks import join
from rl_megatron._dist.shared_folder import check_shared
from rl_megatron._learner.learner import network_of
from rl_megatron._run import checkpoint
from rl_megatron._run.ahead import Drawn
from rl_megatron._run.folder import RunFolder
from rl_megatron._run.loggers import Console, Episodes, JsonLines, Logger, write
from rl_megatron._run.rollout_files import save_rollouts
from rl_megatron._run.trainer import Trainer, trained_networks


def say(text: str) -> None:
    if dist.get_rank() == 0:
        write(text)


@contextmanager
def start_run(
    config: TrainerConfig,
    out: Path,
    resume: bool | str | Path,
    overwrite: bool,
    loss: CustomLoss | None,
) -> Iterator["Run"]:
    join(config.layout)
    with closing(RunFolder(out)) as folder:
        check_shared(folder.path)
        on_first_rank(folder.lock)
        # Asked again under the lock, as another run may have written here since the first check.
        origin = on_first_rank(lambda: folder.starting_point(resume, overwrite))
        with closing(Run(config, folder, origin, loss)) as run:
            yield run


class Run:
    """A trainer with its folder and loggers."""

    def __init__(
        self,
        config: TrainerConfig,
        folder: RunFolder,
        origin: Path | None,
        loss: CustomLoss | None,
    ) -> None:
        self.trainer, self.folder, self.prompts_drawn = Trainer(config, loss=loss), folder, 0
        self.ahead: list[Drawn] = []  # the coming steps, as far as they are drawn
        self._loggers: list[Logger] = [JsonLines(folder.path), Console()]
        device, layout = network_of(self.trainer.policy).ranks.device, config.layout
        preset = Algorithm(name=config.algorithm.name)
        changed = [f"{k} = {v}" for k, v in config.algorithm if v != getattr(preset, k)]
        say(
            preset.name
            + (f" ({', '.join(changed)})" if changed else "")
            + f" on {config.model}: {device.type}, {config.dtype}, "
            f"dp {layout.dp} tp {layout.tp} cp {layout.cp} pp {layout.pp}"
            + (", exact" if config.exact else "")
        )
        say(f"log-probability kernel: {rl_ppo_fused.kernel_name(device)}")
        if origin is not None:
            manifest = checkpoint.load(origin, trained_networks(self.trainer), self.ahead)
            self.trainer.step, self.prompts_drawn = manifest.step, manifest.prompts_drawn
            say(f"resumed from {origin}")
        if changes := on_first_rank(lambda: folder.begin(config, origin, self.trainer.step)):
            say("settings that differ from before: " + "; ".join(changes))
        if self.ahead:
            told = f"the checkpoint holds {len(self.ahead)} step(s) of episodes, drawn ahead"
            if any(change.startswith(("sampling.", "temperature")) for change in changes):
                told += " with the earlier settings"
            trains = isinstance(config, RunConfig)
            say(
                told
                + ("; the run trains on those first" if trains else "; they are kept for train")
            )

    def add_logger(self, make: Callable[[], Logger]) -> None:
        on_first_rank(lambda: self._loggers.append(make()))

    def report(self, metrics: Mapping[str, float], episodes: Episodes = ()) -> None:
        def log() -> None:
            for logger in self._loggers:
                logger.log(metrics, episodes)

        on_first_rank(log)

    def save_rollouts(self, samples: Sequence[Sample]) -> None:
        """Keep the samples of the coming update."""
        on_first_rank(lambda: save_rollouts(self.folder.path, self.trainer.step + 1, samples))

    def save(self) -> None:
        # The checkpoint comes last: a run cut short here repeats the step and writes both again.
        step, networks = self.trainer.step, trained_networks(self.trainer)
        self.trainer.save_model(self.folder.model)
        folder = self.folder.checkpoint(step)
        checkpoint.save(folder, networks, step, self.prompts_drawn, self.ahead)
        on_first_rank(self.folder.after_saving)

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()
