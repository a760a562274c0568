"""The loop of `train`, on every rank."""

import torch.distributed as dist
from tqdm import tqdm

from rl_megatron._algorithm.ppo import Metrics
from rl_megatron._config import RunConfig
from rl_megatron._run.episodes import EpisodeSource
from rl_megatron._run.run import Run, say


def run_loop(config: RunConfig, run: Run, episodes: EpisodeSource) -> list[Metrics]:
    """Draw, update, log and save until the run has made its steps. Returns their metrics."""
    trainer, history, before = run.trainer, [], {}
    if episodes.has_held_out and trainer.step == 0:
        before = {"eval_reward_before": episodes.evaluate(0)}
        say(f"step 0: eval_reward {before['eval_reward_before']:.3f}")

    def is_due(every: int) -> bool:
        return trainer.step % every == 0 or trainer.step == config.steps

    hidden = True if dist.get_rank() else None  # None: shown on a terminal only
    with tqdm(total=config.steps, initial=trainer.step, unit="step", disable=hidden) as bar:
        while trainer.step < config.steps:
            drawn = episodes.draw(trainer.step, run.prompts_drawn)
            run.prompts_drawn += drawn.prompts
            if config.save_rollouts:
                run.save_rollouts(drawn.samples)
            metrics, before = trainer.update(drawn.samples) | drawn.metrics | before, {}
            if episodes.has_held_out and is_due(config.eval_every):
                metrics["eval_reward"] = episodes.evaluate(trainer.step)
            run.report(metrics, drawn.rows)
            history.append(metrics)
            if is_due(config.save_every):
                run.save()
            bar.update()
    if history:
        say(f"saved the model to {run.folder.model}")
    else:
        say(f"the run has made its {config.steps} steps; raise --steps to go on")
    return history
