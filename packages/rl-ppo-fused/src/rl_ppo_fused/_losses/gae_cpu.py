"""The backward recursion of generalised advantage estimation, compiled."""

import numpy as np

from .._runtime.jit import kernel


@kernel
def scan(
    final_rewards: np.ndarray,
    token_rewards: np.ndarray,
    values: np.ndarray,
    lengths: np.ndarray,
    trained: np.ndarray,
    gamma: float,
    lam: float,
    advantages: np.ndarray,
) -> None:
    start = 0
    for sample in range(lengths.size):
        # What follows a step: the final reward for the last one, else the next value, discounted.
        following = final_rewards[sample]
        advantage = 0.0
        for token in range(start + lengths[sample] - 1, start - 1, -1):
            if trained[token]:
                surprise = token_rewards[token] + following - values[token]
                advantage = surprise + gamma * lam * advantage
                advantages[token] = advantage
                following = gamma * values[token]
        start += lengths[sample]
