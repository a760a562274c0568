"""A guessing game on OpenEnv's own server. It prints its port, and runs until its input ends."""

import os
import random
import socket
import sys
import threading

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, secret=None):
        self.secret = secret or random.Random(seed).randrange(10**6)
        return Hint(hint=f"near {self.secret // 10 * 10}")

    def step(self, action):
        if action.number < 0:
            raise ValueError("the game broke")
        won = action.number == self.secret
        hint = "higher" if action.number < self.secret else "not higher"
        return Hint(hint=hint, reward=1.0 if won else None, done=won)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    listener = socket.create_server(("127.0.0.1", 0))
    app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=2)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
