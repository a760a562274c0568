from rl_megatron._episodes.worker import RolloutWorker

Player = RolloutWorker
