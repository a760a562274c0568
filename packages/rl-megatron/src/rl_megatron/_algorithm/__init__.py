"""From rewards to losses: what is particular to reinforcement learning."""
