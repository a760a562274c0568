"""`gae` beside the usual loop over the positions of a padded batch."""

import argparse

import torch
from ppo_bench_timing import COMMON, DEVICE, best_times, size

import rl_ppo_fused

SAMPLES, LONGEST, LAM = 256, size(64, 4096, 4096), 0.95


def padded_loop(rewards, values):
    advantage, following, columns = 0, 0, []
    for position in reversed(range(values.shape[1])):
        advantage = rewards[:, position] + following - values[:, position] + LAM * advantage
        following = values[:, position]
        columns.append(advantage)
    return torch.stack(columns[::-1], dim=1)


def main():
    argparse.ArgumentParser(description=__doc__, parents=[COMMON]).parse_args()
    lengths = torch.randint(1, LONGEST + 1, (SAMPLES,), device=DEVICE)
    real = torch.arange(LONGEST, device=DEVICE) < lengths[:, None]
    rewards = torch.randn(SAMPLES, device=DEVICE)
    padded_values = torch.randn(SAMPLES, LONGEST, device=DEVICE) * real
    padded_rewards = torch.zeros_like(padded_values).scatter(
        1, lengths[:, None] - 1, rewards[:, None]
    )
    values = padded_values[real]
    contestants = {
        "gae": lambda: rl_ppo_fused.gae(rewards, values, lengths, lam=LAM).advantages,
        "padded loop": lambda: padded_loop(padded_rewards, padded_values),
    }
    torch.testing.assert_close(contestants["gae"](), contestants["padded loop"]()[real])
    times = best_times(contestants, rounds=5)
    print(f"{SAMPLES} samples of up to {LONGEST} tokens, {DEVICE.type}")
    for name, seconds in times.items():
        print(f"  {name:<14}{seconds * 1e3:9.2f} ms{seconds / times['gae']:7.2f} x")


if __name__ == "__main__":
    main()
