"""Other projects' tools, tasks and graders, through rl-envs and by themselves.

Three parts need libraries that clash with the workspace's, and run only if they are named:

    python bench_adapters.py --only openenv     # uv installs its server
    uv run --no-config --no-project --isolated --with '..[verifiers]' --with math-verify \
        python bench_adapters.py --only verifiers math
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from envs_timing import compare, main, play

from rl_envs import Prompt, Task, read_prompts

MCP_SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums", log_level="ERROR")

@server.tool()
async def add(a: int, b: int) -> int:
    return a + b

server.run()
"""
TASKSET = """
import aiohttp
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult

class Search(vf.Toolset[vf.SharedToolsetConfig]):
    @vf.tool
    def search(self, words: str) -> str:
        return words

class Sum(vf.Task[vf.TaskData]):
    @vf.reward
    async def right(self, trace):
        return float(trace.last_reply == "4")

class Sums(vf.Taskset[Sum]):
    def load(self):
        return [Sum(vf.TaskData(prompt="2 + 2?"), self.config.task)]

    @classmethod
    def toolsets(cls, config):
        return [Search(vf.SharedToolsetConfig())]

class Ask(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False
    SUPPORTS_MCP = True

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        body = {"model": ctx.model, "messages": [{"role": "user", "content": data.prompt}]}
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}) as session:
            await session.post(f"{endpoint}/chat/completions", json=body, raise_for_status=True)
        return ProgramResult(0, "", "")

__all__ = ["Ask", "Sums"]
if __name__ == "__main__":
    Search.run()
"""


def mcp():
    """Beside mcp's own client. Our time includes the turn that makes the call."""
    from anyio.from_thread import start_blocking_portal
    from mcp import Client, StdioServerParameters, stdio_client

    task = Task(tools=[sys.executable, "-c", MCP_SERVER])
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    server = StdioServerParameters(command=sys.executable, args=["-c", MCP_SERVER])

    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(stdio_client(server))) as client,
    ):

        async def episode(calls):
            for _ in range(calls):
                await client.call_tool("add", {"a": 1, "b": 2})

        async def alone(episodes, calls):
            await asyncio.gather(*(episode(calls) for _ in range(episodes)))

        for episodes, calls in (1, 50), (20, 3), (200, 1):
            compare(
                f"an MCP call, {episodes} episodes at once",
                partial(play, task, call, episodes, calls + 1),
                partial(portal.call, alone, episodes, calls),
                per=episodes * calls,
                repeats=2,
            )


def reasoning_gym():
    """Beside the task's own `score_answer`, in groups of 8."""
    from reasoning_gym import create_dataset
    from reasoning_gym.utils import extract_answer

    from rl_envs.reasoning_gym import write_prompts

    task = Task("rl_envs.reasoning_gym:Score")

    def ours(prompts, answers):
        return [task.score(*pair) for pair in zip(prompts, answers, strict=True)]

    def alone(dataset, entries, answers):
        for entry, texts in zip(entries, answers, strict=True):
            for text in texts:
                dataset.score_answer(extract_answer(text), entry)

    for name in "basic_arithmetic", "sudoku", "rearc":
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            write_prompts(file.name, name, size=20, seed=0)
            prompts = read_prompts(file.name)
        dataset = create_dataset(name, size=20, seed=0)
        entries = list(dataset)
        answers = [[f"So <answer>{entry['answer']}</answer>"] * 8 for entry in entries]
        sides = partial(ours, prompts, answers), partial(alone, dataset, entries, answers)
        compare(f"a score of {name}", *sides, per=160)


def math():
    """Beside Math-Verify. Every answer is new, since both remember some work."""
    from math_verify import parse, verify

    task = Task("math")
    numbers = iter(range(2, 10**6))

    def ours(label, texts):
        return task.score(Prompt("Solve it.", label), texts)

    def theirs(label, texts):
        expected = parse(f"${label}$")
        return [verify(expected, parse(text)) for text in texts]

    def groups(score, label, answer, sentences):
        for _, n in zip(range(4), numbers, strict=False):
            working = "We add 12 and 30, so $x = 42$. " * sentences
            texts = [f"{working}Try {k}: \\boxed{{{answer}}}" for k in range(8)]
            if not all(score(label.replace("N", str(n)), [t.replace("N", str(n)) for t in texts])):
                raise RuntimeError("a right answer was refused")

    for kind, *case in (
        ("a number", "N", "N.0", 30),
        ("a number, after 100,000 characters", "N", "N.0", 3200),
        ("an expression", r"\frac{\sqrt{3}}{2}x+N", r"N+x\sin(\pi/3)", 30),
    ):
        sides = (partial(groups, score, *case) for score in (ours, theirs))
        compare(f"grading {kind}", *sides, per=32, repeats=2)


def openenv():
    """On a server with two sessions, beside two bare loops. The model takes 10 ms a turn."""
    from websockets.asyncio.client import connect

    from rl_envs.openenv import OpenEnv

    async def bare(url, episodes, turns):
        for _ in range(episodes):
            async with connect(url, proxy=None) as socket:
                await socket.send('{"type": "reset", "data": {"seed": 1}}')
                await socket.recv()
                for _ in range(turns):
                    await asyncio.sleep(0.01)
                    await socket.send('{"type": "step", "data": {"number": 1}}')
                    if json.loads(await socket.recv())["type"] == "error":
                        raise RuntimeError("the server refused a step")
                await socket.send('{"type": "close"}')
                await socket.wait_closed()

    async def both(url, episodes, turns):
        await asyncio.gather(*(bare(url, episodes // 2, turns) for _ in range(2)))

    uv = shutil.which("uv") or Path(__file__).parents[3] / ".tools/uv"
    command = [uv, "run", "-q", "--no-config", "--no-project", "--isolated", "-p", sys.executable]
    command += ["--with", "openenv==0.10.0", Path(__file__).parents[1] / "tests/openenv_server.py"]
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": ""}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | quiet
    ) as server:

        class Game(OpenEnv):
            url = f"ws://127.0.0.1:{int(server.stdout.readline())}/ws"

        for episodes, turns, repeats in (2, 40, 2), (40, 4, 1):
            compare(
                f"{episodes} OpenEnv episodes of {turns} turns",
                partial(play, Task(env=Game), '{"number": 1}', episodes, turns, seconds=0.01),
                lambda sizes=(episodes, turns): asyncio.run(both(Game.url, *sizes)),
                repeats=repeats,
            )


def verifiers():
    """A taskset with a tool server, beside the library's own loop on a server that does nothing."""
    from aiohttp import web
    from verifiers.v1.clients import ModelContext
    from verifiers.v1.configs.client import EvalClientConfig
    from verifiers.v1.utils.loaders import load_environment, resolve_env_config

    from rl_envs.verifiers import Verifiers

    config = {"taskset": {"id": "sums"}, "agent": {"runtime": {"type": "subprocess"}}}

    async def complete(request):
        message = {"role": "assistant", "content": "4"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        fields = {"id": "1", "object": "chat.completion", "created": 0, "model": "m"}
        return web.json_response(fields | {"choices": [choice]})

    async def alone(episodes):
        await (server := web.ServerRunner(web.Server(complete, access_log=None))).setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{server.addresses[0][1]}/v1"
        context = ModelContext("m", EvalClientConfig(base_url=url, api_key_var=""))
        env = load_environment(resolve_env_config(config))
        [task] = env.taskset
        async with env.serving():
            played = await asyncio.gather(
                *(env.run_episode(task, context) for _ in range(episodes))
            )
        await server.cleanup()
        if not all(episode.ok for episode in played):
            raise RuntimeError("an episode failed")

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sums.py").write_text(TASKSET)
        sys.path.append(folder)
        os.environ["PYTHONPATH"] = folder  # For the tool server.
        run = Verifiers(config)
        run.write_prompts(path := Path(folder, "prompts.jsonl"))
        [prompt] = read_prompts(path)
        for episodes in 4, 40:
            compare(
                f"{episodes} episodes of verifiers",
                partial(play, Task(agent=run), "4", episodes, 1, prompt=prompt),
                lambda episodes=episodes: asyncio.run(alone(episodes)),
                repeats=1,
            )


if __name__ == "__main__":
    main(__doc__, mcp, reasoning_gym, optional=(math, openenv, verifiers))
