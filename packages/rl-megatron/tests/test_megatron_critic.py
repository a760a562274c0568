"""The temperature belongs to the policy's logits, and never scales a critic's values."""

import torch
from megatron_fixtures import make_config, make_samples, on_ranks

from rl_megatron import Learner


def values_after_a_step(config):
    critic, samples = Learner(config, critic=True), make_samples()
    # The head starts at zero, which every scale would leave alone.
    critic.forward_backward(samples, lambda tokens: (tokens.scores - 1) ** 2)
    critic.optimizer_step()
    return critic.forward(samples), critic.forward(samples, temperature=2.0)


def test_a_critics_values_are_the_same_at_every_temperature(tiny):
    def run(_):
        return [x for config in configs for x in values_after_a_step(config)]

    configs = [make_config(tiny("llama"), temperature=t) for t in (1.0, 0.5)]
    ((plain, *others),) = on_ranks(run, configs[0])
    assert plain.abs().max() > 1e-3
    assert all(torch.equal(plain, values) for values in others)
