"""Agents as a way to play episodes: results, repeatability, retries, faults, commands and MCP."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time

import aiohttp
import openai
import pytest
from envs_models import QWEN2, Script, make_tokenizer, play, row, spelt

from rl_envs import Answer, Chat, InputError, Runner, Task

pytestmark = pytest.mark.usefixtures("offline")

TOKENIZER = make_tokenizer(QWEN2)
HELLO = [{"role": "user", "content": "hello"}]


async def ask(base_url, api_key, messages=HELLO, **options):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        result = await client.chat.completions.create(model="m", messages=messages, **options)
    return result.choices[0].message.content


async def post(base_url, api_key, messages=HELLO):
    """The same for tests of many calls, since making a vendor's client is slow."""
    async with aiohttp.ClientSession(headers={"x-api-key": api_key}) as session:
        result = await session.post(f"{base_url}/chat/completions", json={"messages": messages})
        return (await result.json())["choices"][0]["message"]["content"]


def play_with(agent, generate, group_size=1, **options):
    runner = Runner(Task(agent=agent), Chat(TOKENIZER, max_length=999), **options)
    return asyncio.run(runner.play(row(), generate, count=0, group_size=group_size))


def says(text):
    return Answer([*spelt(TOKENIZER, text), TOKENIZER.eos_token_id], stop_reason="end")


@pytest.mark.parametrize(
    ("result", "reward", "rewards", "total"),
    [
        (0.5, None, {"agent": 0.5}, 0.5),
        (None, None, {"agent": None}, None),
        ("4", None, {"exact": 1}, 1),
        ("The answer is 4", "math", {"math": 1}, 1),
        (0.5, "exact", {"agent": 0.5, "exact": 0}, 0.5),
    ],
)
def test_an_agent_returns_a_reward_or_a_text_to_score(result, reward, rewards, total):
    def agent(prompt, label, level, base_url, api_key, model):
        assert (prompt, label, level) == ("2+2?", "4", 3)
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            client.responses.create(model=model, input=prompt)
        return result

    [episode] = play(Task(reward, agent=agent), Script(TOKENIZER, "5"), row(level=3))
    assert (episode.rewards, episode.reward) == (rewards, total)
    assert episode.response == (result if isinstance(result, str) else "5")
    assert [message["content"] for message in episode.messages] == ["2+2?", "5"]


def test_an_agent_that_never_calls_has_nothing_to_train():
    [episode] = play(Task(agent=lambda base_url, api_key: 1.0), Script(TOKENIZER, "4"))
    assert (episode.reward, episode.segments) == (None, [])


def test_the_order_in_which_parallel_calls_arrive_changes_nothing():
    def outcome(timing):
        clock = random.Random(timing)

        async def generate(tokens, seed, limit):
            await asyncio.sleep(clock.random() / 100)
            return says(str(seed % 10**6))

        async def agent(base_url, api_key):
            async def branch(text):
                messages = [{"role": "user", "content": text}]
                for _ in range(2):
                    await asyncio.sleep(clock.random() / 100)
                    reply = await post(base_url, api_key, messages)
                    messages += [{"role": "assistant", "content": reply}, *HELLO]
                return int(reply)

            return sum(await asyncio.gather(*map(branch, "aabcc")))

        return play_with(agent, generate, group_size=2)

    first, second = outcome(0)
    assert [len(segment.answers) for segment in first.segments] == [2] * 5
    assert len({tuple(answer.tokens) for answer in first.answers + second.answers}) == 20
    assert outcome(1) == outcome(2) == [first, second]


@pytest.mark.parametrize("known_by", ["the client's retry", "its header", "no delivery"])
def test_a_retry_gets_the_same_answer_which_is_trained_once(known_by):
    seeds = []
    replies = []
    asked = asyncio.Event()

    async def generate(tokens, seed, limit):
        seeds.append(seed)
        asked.set()
        await asyncio.sleep(0.1)
        return says(str(seed))

    async def agent(base_url, api_key):
        if known_by == "its header":
            await ask(base_url, api_key)
            headers = {"x-stainless-retry-count": "1"}
            replies.append(await ask(base_url, api_key, extra_headers=headers))
        elif known_by == "no delivery":
            lost = asyncio.create_task(post(base_url, api_key))
            await asked.wait()
            lost.cancel()
            await asyncio.sleep(0.02)
            replies.append(await post(base_url, api_key))
        else:
            async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
                hasty = client.with_options(timeout=0.08, max_retries=8)
                result = await hasty.chat.completions.create(model="m", messages=HELLO)
                replies.append(result.choices[0].message.content)
        replies.append(await ask(base_url, api_key))  # An equal request, and no retry.
        return 1

    [episode] = play_with(agent, generate)
    assert replies == [str(seed) for seed in seeds]
    assert len(set(seeds)) == episode.turns == 2


def test_an_answer_that_the_agent_never_got_is_not_trained():
    asked = asyncio.Event()

    async def generate(tokens, seed, limit):
        if "slow" in TOKENIZER.decode(tokens):
            asked.set()
            await asyncio.Event().wait()
        return says("4")

    async def agent(base_url, api_key):
        slow = asyncio.create_task(post(base_url, api_key, [{"role": "user", "content": "slow"}]))
        await asked.wait()
        slow.cancel()
        return await post(base_url, api_key)

    [episode] = play_with(agent, generate)
    assert (episode.turns, episode.reward) == (1, 1)


def test_a_key_ends_with_its_episode_and_is_in_no_message():
    keys = []

    async def agent(base_url, api_key):
        assert base_url.startswith("http://127.0.0.1:")
        for earlier in keys:
            with pytest.raises(openai.AuthenticationError):
                await ask(base_url, earlier)
        keys.append(api_key)
        await ask(base_url, api_key, [{"role": "user", "content": f"KEY={api_key}"}])
        raise KeyError(api_key)

    options = {"group_size": 2, "concurrency": 1, "on_error": "skip"}
    episodes = play(Task(agent=agent), Script(TOKENIZER, "4"), **options)
    assert len(set(keys)) == 2
    for episode, key in zip(episodes, keys, strict=True):
        assert "p.jsonl:12: the agent raised KeyError: '[the key]'" in episode.error
        assert (episode.reward, episode.ended) == (None, "error")
        assert key not in repr(episode)


@pytest.mark.parametrize(("extends", "reward"), [(True, 0), (False, None)])
def test_calls_past_the_limit_are_refused(extends, reward):
    async def agent(base_url, api_key):
        messages = list(HELLO)
        with pytest.raises(openai.BadRequestError, match="3 times"):  # noqa: PT012
            while True:
                reply = await ask(base_url, api_key, messages)
                messages += [{"role": "assistant", "content": reply}, *HELLO] * extends
        return 0

    [episode] = play(Task(agent=agent), Script(TOKENIZER, "4"), max_calls=3)
    assert (episode.turns, episode.ended, episode.reward) == (3, "max_turns", reward)


async def waits(base_url, api_key):
    await asyncio.Event().wait()


async def spins(base_url, api_key):
    while True:
        pass


def sleeps(base_url, api_key):
    time.sleep(5)


@pytest.mark.parametrize("agent", [waits, spins, sleeps])
def test_an_agent_that_hangs_is_timed_out(agent):
    with pytest.raises(InputError, match=r"p\.jsonl:12: the agent did not return within 0\.2 s"):
        play(Task(agent=agent), Script(TOKENIZER, "4"), timeout=0.2)


def test_waiting_for_the_model_is_not_hanging():
    async def generate(tokens, seed, limit):
        await asyncio.sleep(1.5)
        return says("4")

    async def agent(base_url, api_key):
        return await post(base_url, api_key)

    assert play_with(agent, generate, timeout=0.8)[0].reward == 1


def test_the_generators_fault_stops_the_run_even_if_the_agent_catches_it():
    async def generate(tokens, seed, limit):
        raise MemoryError("no room")

    async def agent(base_url, api_key):
        try:
            return await ask(base_url, api_key)
        except openai.APIError:
            return 0

    with pytest.raises(MemoryError, match="no room"):
        play_with(agent, generate, on_error="skip")


def test_1024_agents_wait_for_the_model_at_once():
    barrier = asyncio.Barrier(1024)

    async def generate(tokens, seed, limit):
        await barrier.wait()
        return says("4")

    async def agent(base_url, api_key):
        return await post(base_url, api_key)

    assert [episode.reward for episode in play_with(agent, generate, 1024)] == [1] * 1024


def test_a_call_encodes_only_what_is_new(monkeypatch):
    from rl_envs._chat.vocabulary import Vocabulary

    sizes = []
    encode = Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary, "encode", lambda *a, **k: sizes.append(len(a[1])) or encode(*a, **k)
    )

    async def agent(base_url, api_key):
        messages = list(HELLO)
        for _ in range(64):
            reply = await post(base_url, api_key, messages)
            messages += [{"role": "assistant", "content": reply}, *HELLO]
        return 1

    [episode] = play(Task(agent=agent), Script(TOKENIZER, "4"))
    assert len(episode.segments) == 1
    assert sizes[1:] == [len("\n<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n")] * 63


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": lambda prompt: 1}, "needs 'base_url' and 'api_key'"),
        ({"agent": lambda base_url, api_key, level: 1}, "the agent needs 'level'"),
        ({"agent": "agent.py"}, "as in 'file.py:run'"),
        ({"agent": waits, "tools": [sleeps]}, "only one of"),
        ({"agent_command": "node agent.js"}, "a list of words"),
        ({"agent_command": ["./no-such-program"]}, "not a program"),
        ({"tools": [sys.executable, "-c", "pass"]}, "did not start"),
    ],
)
def test_bad_settings_are_refused_before_any_episode(options, message):
    with pytest.raises(InputError, match=message):
        Task(**options).check([row()])


COMMAND = """
import json, os, subprocess, sys, time, urllib.request
row = json.load(sys.stdin)
assert "private" not in os.environ.values()
assert os.environ["AGENT_SEARCH_KEY"] == os.environ["TOKENIZERS_CACHE"] == "passed"
body = json.dumps({"messages": [{"role": "user", "content": row["prompt"]}]}).encode()
for url, key in (("OPENAI_BASE_URL", "/chat/completions"), ("ANTHROPIC_BASE_URL", "/v1/messages")):
    headers = {"x-api-key": os.environ[url.replace("BASE_URL", "API_KEY")]}
    urllib.request.urlopen(urllib.request.Request(os.environ[url] + key, body, headers))
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
open(row["pids"], "w").write(f"{os.getpid()} {child.pid}")
print("working", sys.argv[1:])
exec(row["then"])
"""


@pytest.mark.parametrize(
    ("then", "reward", "expected"),
    [
        ("print(0.25 * (sys.argv[1] == '$HOME; *')); print()", None, 0.25),
        ("print(json.dumps(row['label']))", None, 1),
        ("print(4)", "exact", 1),
        ("print(100)", "exact", 0),
        ("print('four')", None, "printed 'four' last, which is not a number"),
        ("print('NaN')", None, "not a finite number"),
        ("sys.exit(os.environ['OPENAI_API_KEY'])", None, "exit code 1: [the key]"),
        ("time.sleep(60)", None, "did not return within"),
    ],
)
def test_a_command_and_its_children_end_with_the_episode(code, monkeypatch, then, reward, expected):
    secrets = "RL_CLIENTS_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_CUSTOM_HEADERS", "HF_TOKEN"
    for name in (*secrets, "AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "db_password"):
        monkeypatch.setenv(name, "private")
    for name in "AGENT_SEARCH_KEY", "TOKENIZERS_CACHE":
        monkeypatch.setenv(name, "passed")
    base = code(agent=COMMAND)
    task = Task(reward, agent_command=[sys.executable, "agent.py", "$HOME; *"], base=base)
    prompt = row(then=then, pids=str(base / "pids"))
    timeout = 3 if "sleep" in then else 60
    [episode] = play(task, Script(TOKENIZER, "5"), prompt, on_error="skip", timeout=timeout)
    assert expected in episode.error if isinstance(expected, str) else episode.reward == expected
    assert episode.turns == 2
    assert not any(os.path.exists(f"/proc/{pid}") for pid in (base / "pids").read_text().split())


def test_a_command_ends_even_if_its_episode_is_given_up_while_it_starts(tmp_path, monkeypatch):
    from rl_envs._agents.programs import CommandAgent
    from rl_envs._user_code import Loader

    file = tmp_path / "pid"
    command = ["sh", "-c", 'echo $$ > "$0"; exec sleep 20', str(file)]
    agent = CommandAgent(command, Loader(tmp_path), prints_text=False)
    popen = subprocess.Popen

    async def main():
        def start_and_give_up(*args, **options):
            process = popen(*args, **options)
            while process.poll() is None and not (file.exists() and file.read_text()):
                time.sleep(0.01)
            task.cancel()
            return process

        monkeypatch.setattr(subprocess, "Popen", start_and_give_up)
        files = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        task = asyncio.create_task(agent._exit_code(dict(os.environ), files))
        await asyncio.wait([task])

    asyncio.run(main())
    assert not os.path.exists(f"/proc/{int(file.read_text())}")


MCP_SERVER = '''
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")
assert os.environ["SEARCH_API_KEY"] == "its own" and "private" not in os.environ.values()

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool()
def leave() -> None:
    os._exit(1)

server.run()
'''


def test_tools_come_from_an_mcp_server(code, monkeypatch):
    def calling(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    monkeypatch.setenv("SEARCH_API_KEY", "its own")
    for name in "HF_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_PASSWORD":
        monkeypatch.setenv(name, "private")
    task = Task(tools=[sys.executable, "sums.py"], base=code(sums=MCP_SERVER))
    script = Script(TOKENIZER, calling("add", a=1, b=3), calling("add", a="x"), calling("ad"), "4")
    [episode] = play(task, script)
    good, invalid, unknown = (m["content"] for m in episode.messages if m["role"] == "tool")
    assert "Add two numbers." in script.contexts[0]
    assert (good, episode.reward, episode.tool_calls, episode.tool_errors) == ("4", 1, 3, 2)
    assert "integer" in invalid
    assert "did you mean 'add'" in unknown
    unsendable = (calling("add", a=value, b=1) for value in ("\ud83d", float("nan")))
    [episode] = play(
        task, Script(TOKENIZER, *unsendable, calling("add", a=1, b=3), "4"), timeout=20
    )
    assert (episode.reward, episode.tool_calls, episode.tool_errors) == (1, 3, 2)
    with pytest.raises(InputError, match=r"the tool 'leave' raised .*Connection closed"):
        play(task, Script(TOKENIZER, calling("leave")))
