"""What `step` and `train` share on every rank: starting, reporting and saving."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import torch.distributed as dist
from tqdm import tqdm

import rl_ppo_fused
from rl_megatron import _checkpoint
from rl_megatron._config import Algorithm, TrainerConfig
from rl_megatron._loss import CustomLoss
from rl_megatron._ranks import join, on_first_rank
from rl_megatron._run_folder import RunFolder
from rl_megatron._shared_folder import check_shared
from rl_megatron._trainer import Trainer

_SHOWN = {
    "reward": "{:.3f}",
    "eval_reward": "{:.3f}",
    "loss": "{:.4f}",
    "value_loss": "{:.4f}",
    "grad_norm": "{:.3f}",
    "entropy": "{:.3f}",
    "tokens_per_second": "{:.0f}",
}


def say(text: str) -> None:
    if dist.get_rank() == 0:
        tqdm.write(text)
        sys.stdout.flush()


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
        checkpoint = on_first_rank(lambda: folder.starting_point(resume, overwrite))
        yield Run(config, folder, checkpoint, loss)


class Run:
    def __init__(
        self,
        config: TrainerConfig,
        folder: RunFolder,
        checkpoint: Path | None,
        loss: CustomLoss | None,
    ) -> None:
        self.trainer, self.folder, self.prompts_drawn = Trainer(config, loss=loss), folder, 0
        self.device, layout = self.trainer._ranks.device, config.layout
        preset = Algorithm(name=config.algorithm.name)
        changed = [f"{k} = {v}" for k, v in config.algorithm if v != getattr(preset, k)]
        say(
            preset.name
            + (f" ({', '.join(changed)})" if changed else "")
            + f" on {config.model}: {self.device.type}, {config.dtype}, "
            f"dp {layout.dp} tp {layout.tp} cp {layout.cp} pp {layout.pp}"
            + (", exact" if config.exact else "")
        )
        say(f"log-probability kernel: {rl_ppo_fused.kernel_name(self.device)}")
        if checkpoint is not None:
            manifest = _checkpoint.load(checkpoint, self.trainer._trained)
            self.trainer.step, self.prompts_drawn = manifest.step, manifest.prompts_drawn
            say(f"resumed from {checkpoint}")
        if changes := on_first_rank(lambda: folder.begin(config, checkpoint, self.trainer.step)):
            say("settings that differ from before: " + "; ".join(changes))

    def report(self, metrics: Mapping[str, float]) -> None:
        on_first_rank(lambda: self.folder.log(metrics))
        shown = [f"{k} {form.format(metrics[k])}" for k, form in _SHOWN.items() if k in metrics]
        say(f"step {metrics['step']}: " + ", ".join(shown))
        if metrics["skipped"]:
            say(f"step {metrics['step']}: the gradient was not finite, so its update was skipped")

    def save(self) -> None:
        # The checkpoint comes last: a run cut short here repeats the step and writes both again.
        step = self.trainer.step
        self.trainer.save_model(self.folder.model)
        _checkpoint.save(
            self.folder.checkpoint(step), self.trainer._trained, step, self.prompts_drawn
        )
        on_first_rank(self.folder.after_saving)
