"""Code that draws from a global random generator is named."""

import random

import numpy as np
import pytest
from envs_models import Script, make_tokenizer, play

from rl_envs import Task

DRAWS = {
    "random": random.random,
    "numpy.random": lambda: np.random.rand(),
    "torch": lambda: pytest.importorskip("torch").rand(()).item(),
}


@pytest.mark.parametrize("module", DRAWS)
def test_a_reward_is_named_once(module, caplog):
    def noisy(response):
        return DRAWS[module]()

    pytest.importorskip(module)
    play(Task(noisy), Script(make_tokenizer(), "a"), group_size=3)
    (warning,) = caplog.messages
    assert "noisy" in warning
    assert f"uses the global random generator of `{module}`" in warning


@pytest.mark.parametrize("is_global", [True, False])
def test_an_environment_is_named_unless_it_has_its_own_generator(is_global, caplog):
    class Dice:
        def __init__(self, seed):
            self.random = random if is_global else random.Random(seed)

        def step(self, response):
            return "", self.random.random(), True

    play(Task(env=Dice), Script(make_tokenizer(), "a"))
    assert ["the environment's step uses" in text for text in caplog.messages] == [True] * is_global
