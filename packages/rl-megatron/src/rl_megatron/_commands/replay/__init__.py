"""`replay`: make a step of a run again, and compare it with the log. It only reads the run."""

import functools
from pathlib import Path

from rl_megatron._commands.preflight import checked
from rl_megatron._commands.replay.plan import Configure, plan_replay
from rl_megatron._config.paths import anchored_path
from rl_megatron._run.crashes import guarding_user_code


def replay(run: Path, step: int, configure: Configure, *, redraw: bool, top: int) -> bool:
    """Print the comparison and what weighs most in the step. Returns whether all agrees.

    Args:
        configure: Lays the command's flags over the settings that the run stored.
        redraw: Draw the episodes again, although their samples were kept.
        top: How many samples and tokens to list.
    """
    with guarding_user_code():
        plan = checked(lambda: plan_replay(anchored_path(run), step, configure, redraw, top))

    from rl_megatron._commands.replay.steps import replay_steps
    from rl_megatron._dist.launch import launch

    return launch(plan.stretches[-1].config.layout, functools.partial(replay_steps, plan))
