"""The code that the runs' settings name: a reward, a game, agents, a tool, and extensions."""

import asyncio
import os
import random
import signal
import time
import zlib

from rl_megatron.algorithms import PPO

__all__ = ["look"]  # the tools


def spread(response, label):
    """One prompt always gets the same reward, for dynamic sampling and `skip_solved` to find."""
    return 1.0 if label == "solved" else zlib.crc32(response.encode()) % 16 / 16


def look():
    """Look."""
    return "aaaa"


async def _dawdle():
    await asyncio.sleep(random.SystemRandom().uniform(0, 0.005))  # never the same twice


class Game:
    def __init__(self, label):
        self.label = label

    async def step(self, response):
        await _dawdle()
        return "go on", spread(response, self.label), self.label != "solved" and "b" in response


async def _ask(base_url, api_key, model, prompt, *, at_once):
    import openai

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(*messages):
            await _dawdle()
            result = await client.chat.completions.create(model=model, messages=messages)
            return result.choices[0].message

        opening = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        if at_once:
            replies = await asyncio.gather(ask(*opening), ask({"role": "user", "content": "aa"}))
        else:
            replies = [first := await ask(*opening)]
            replies.append(await ask(*opening, first, {"role": "user", "content": "more"}))
    return "".join(reply.content or "" for reply in replies)


async def ask_at_once(prompt, base_url, api_key, model):
    return await _ask(base_url, api_key, model, prompt, at_once=True)


async def ask_in_turn(prompt, base_url, api_key, model):
    return await _ask(base_url, api_key, model, prompt, at_once=False)


def reinforce(tokens):
    return -tokens.advantages * tokens.log_probs


def above_worst(rewards):
    return rewards - rewards.min()


class DieOnce:
    """A logger that kills its rank in the second step, once there is a checkpoint to go on from."""

    def __init__(self, config):
        self.out = config.out

    def log(self, metrics, episodes):
        if metrics["step"] == 2 and not (mark := self.out.with_name("died")).exists():
            while not (self.out / "checkpoints/step-000001").exists():
                time.sleep(0.01)
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class CountingPPO(PPO):
    """Has a state of its own, which a resume and a replay must carry."""

    def update(self, update):
        self.state["updates"] = self.state.get("updates", 0) + 1
        return (super().update(update) or {}) | self.state
