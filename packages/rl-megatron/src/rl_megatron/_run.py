"""What `step` and `train` share on every rank: starting, reporting and saving."""

import sys
from collections.abc import Mapping
from pathlib import Path

import torch.distributed as dist
from tqdm import tqdm

import rl_ppo_fused
from rl_megatron._config import TrainerConfig
from rl_megatron._loss import CustomLoss
from rl_megatron._ranks import on_first_rank
from rl_megatron._run_folder import RunFolder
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


class Run:
    def __init__(
        self, config: TrainerConfig, out: Path, checkpoint: Path | None, loss: CustomLoss | None
    ) -> None:
        self.trainer, self.folder = Trainer(config, loss=loss), RunFolder(out)
        self.device, layout = self.trainer._ranks.device, config.layout
        say(
            f"{config.algorithm.name} on {config.model}: {self.device.type}, {config.dtype}, "
            f"dp {layout.dp} tp {layout.tp} cp {layout.cp} pp {layout.pp}"
            + (", exact" if config.exact else "")
        )
        say(f"log-probability kernel: {rl_ppo_fused.kernel_name(self.device)}")
        if checkpoint is not None:
            self.trainer.load_checkpoint(checkpoint)
            say(f"resumed from {checkpoint}")
        on_first_rank(lambda: self.folder.begin(config, checkpoint, self.trainer.step))

    def report(self, metrics: Mapping[str, float]) -> None:
        on_first_rank(lambda: self.folder.log(metrics))
        shown = [f"{k} {form.format(metrics[k])}" for k, form in _SHOWN.items() if k in metrics]
        say(f"step {metrics['step']}: " + ", ".join(shown))
        if metrics["skipped"]:
            say(f"step {metrics['step']}: the gradient was not finite, so its update was skipped")

    def save(self) -> None:
        # The checkpoint comes last: a run cut short here repeats the step and writes both again.
        on_first_rank(self.folder.before_saving)
        self.trainer.save_model(self.folder.model)
        self.trainer.save_checkpoint(self.folder.checkpoint(self.trainer.step))
        on_first_rank(self.folder.drop_old_checkpoints)
