"""The adapter, on the real library. That pins an older openai, so it needs its own environment."""

import pytest
from envs_models import Script, make_tokenizer, play

from rl_envs import InputError, Task, read_prompts
from rl_envs.verifiers import Verifiers

pytestmark = pytest.mark.usefixtures("offline")

# The built-in harnesses download their programs, so this taskset brings a harness of its own.
DOUBLES = """
import openai
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult

class Double(vf.Task[vf.TaskData]):
    @vf.reward
    async def right(self, trace):
        return float(trace.last_reply == str(2 * int(self.data.prompt)))

class Doubles(vf.Taskset[Double]):
    def load(self):
        return [Double(vf.TaskData(prompt=str(n)), self.config.task) for n in (1, 2, 3)]

class AskTwice(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        assert endpoint.startswith("http://127.0.0.1:")
        messages = [{"role": "user", "content": data.prompt}]
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for _ in range(2):
                result = await client.chat.completions.create(model=ctx.model, messages=messages)
                messages += [result.choices[0].message, {"role": "user", "content": "Sure?"}]
        return ProgramResult(0, "", "")

__all__ = ["AskTwice", "Doubles"]
"""


def test_an_environment_plays_and_scores_its_own_tasks(code, monkeypatch):
    base = code(doubles=DOUBLES)
    monkeypatch.setenv("HOME", str(base))
    monkeypatch.syspath_prepend(base)
    pytest.importorskip("verifiers.v1")
    config = {"taskset": {"id": "doubles"}}
    with pytest.raises(InputError, match="remote sandbox"):
        Verifiers(config)

    run = Verifiers(config | {"agent": {"runtime": {"type": "subprocess"}}})
    run.write_prompts(base / "train.jsonl")
    prompts = read_prompts(base / "train.jsonl")
    for prompt, reward in zip(prompts, [0, 1, 0], strict=True):
        for episode in play(Task(agent=run), Script(make_tokenizer(), "4"), prompt, group_size=2):
            assert (episode.reward, episode.turns, len(episode.segments)) == (reward, 2, 1)

    text = (base / "train.jsonl").read_text().replace('"task_index": 0', '"task_index": 1')
    (base / "train.jsonl").write_text(text)
    with pytest.raises(InputError, match="taskset has changed"):
        play(Task(agent=run), Script(make_tokenizer(), "4"), read_prompts(base / "train.jsonl")[0])
