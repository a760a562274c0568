import asyncio
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from envs_models import Script, make_tokenizer, play, row

from rl_envs import Chat, InputError, Runner, Task, read_prompts
from rl_envs.openenv import OpenEnv
from rl_envs.reasoning_gym import write_prompts

SCORE = "rl_envs.reasoning_gym:Score"


@pytest.fixture
def gym():
    return pytest.importorskip("reasoning_gym")


@pytest.mark.parametrize("name", ["basic_arithmetic", "rearc", "graph_color"])
def test_reasoning_gym_scores_as_it_does_itself(gym, tmp_path, name):
    write_prompts(tmp_path / "p.jsonl", name, size=3, seed=1)
    prompts, task = read_prompts(tmp_path / "p.jsonl"), Task(SCORE)
    task.check(prompts)
    dataset = gym.create_dataset(name, size=3, seed=1)
    for prompt, entry in zip(prompts, dataset, strict=True):
        right = entry["answer"] or str(entry["metadata"]["possible_answer"])
        right = right if entry["answer"] else re.sub(r"(\d+):", r'"\1":', right)
        texts = [right, f"So <answer>{right}</answer>", f"<think><answer>{right}</answer>", "no"]
        assert prompt.content == entry["question"]
        wrong = [dataset.score_answer(text, entry) for text in ("", "no")]
        assert task.score(prompt, texts) == [1, 1, *wrong]


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("prime_factorization", "no"),
        ("game_of_life", "{}"),
        ("boxnet", "0"),
        ("coin_flip", "1e999"),
    ],
)
def test_an_answer_that_the_task_cannot_read_scores_0(gym, tmp_path, name, answer):
    write_prompts(tmp_path / "p.jsonl", name, size=1, seed=0)
    [prompt] = read_prompts(tmp_path / "p.jsonl")
    assert Task(SCORE).score(prompt, [answer]) == [0]


def test_a_row_that_the_task_cannot_read_is_named(gym):
    with pytest.raises(InputError, match=r"p\.jsonl:12: .*ValueError"):
        Task(SCORE).score(row("two", metadata={"source_dataset": "prime_factorization"}), ["2"])


def test_every_task_whose_scoring_evaluates_the_answer_is_refused(gym):
    evaluating, refused, task = set(), set(), Task(SCORE)
    for name, (kind, _) in gym.factory.DATASETS.items():
        if re.search(r"\b(eval|parse_expr|sympify)\(answer", inspect.getsource(kind.score_answer)):
            evaluating.add(name)
        try:
            task.check([row(metadata={"source_dataset": name})])
        except InputError as error:
            refused |= {name} if "runs the model's answer as Python" in str(error) else set()
    assert refused == evaluating > {"string_insertion", "spiral_matrix", "binary_matrix"}


def test_evaluation_can_be_allowed(gym, tmp_path):
    write_prompts(tmp_path / "p.jsonl", "spiral_matrix", size=1, seed=0)
    [prompt] = read_prompts(tmp_path / "p.jsonl")
    with pytest.raises(InputError, match=r"p\.jsonl:1: .*ScoreWithEval"):
        Task(SCORE).score(prompt, [prompt.label])
    assert Task(f"{SCORE}WithEval").score(prompt, [prompt.label]) == [1]
    with pytest.raises(InputError, match="did you mean 'spiral_matrix'"):
        write_prompts(tmp_path / "p.jsonl", "spiral_matrx", size=1, seed=0)


def test_episodes_queue_for_a_full_openenv_server():
    serve = pytest.importorskip("websockets.asyncio.server").serve
    free = [1]
    refusals = []

    async def session(socket):
        if not free:
            refusals.append(1)
            await socket.send('{"type": "error", "data": {"code": "CAPACITY_REACHED"}}')
            return
        free.pop()
        async for text in socket:
            if json.loads(text)["type"] == "close":
                break
            data = {"observation": {}, "reward": 1, "done": True}
            await socket.send(json.dumps({"type": "observation", "data": data}))
        free.append(1)

    async def main():
        async with serve(session, "127.0.0.1", 0) as server:

            class Game(OpenEnv):
                url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

            runner = Runner(Task(env=Game), Chat(make_tokenizer(), max_length=999))
            return await runner.play(row(), Script(make_tokenizer(), "{}"), count=0, group_size=30)

    assert [episode.reward for episode in asyncio.run(main())] == [1] * 30
    assert 0 < len(refusals) < 30 * 8  # If all of them kept asking, there would be 30 * 29 / 2.


@pytest.mark.parametrize("value", ["NaN", '"\\ud83d"', "[" * 500 + "]" * 500], ids=range(3))
def test_an_action_that_openenv_could_not_answer_goes_back_to_the_model(value):
    class Game(OpenEnv):
        url = "http://127.0.0.1"

    observation, *rest = asyncio.run(Game("Guess.", 0).step(f'{{"number": {value}}}'))
    assert (observation[:6], rest) == ("Error:", [0, False])


@pytest.fixture(scope="module")
def game(tmp_path_factory):
    """OpenEnv's own requirements clash with transformers', so its server has its own Python."""
    pytest.importorskip("websockets")
    if (uv := shutil.which("uv")) is None:
        pytest.skip("uv is needed to install OpenEnv")
    command = [uv, "run", "-q", "--no-config", "--no-project", "--isolated", "-p", sys.executable]
    command += [
        "--with",
        "openenv==0.10.0",
        "python",
        Path(__file__).with_name("openenv_server.py"),
    ]
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": ""}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | quiet
    ) as server:

        class Game(OpenEnv):
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"

        yield Task(env=Game)


@pytest.mark.slow
def test_openenv_keeps_state_between_turns_and_tells_the_model_of_bad_actions(game):
    guesses = ["twelve", '{"number": "x"}', 'Maybe {"number": 10}', '{"number": 12}']
    prompt = row(content="Guess.", reset={"secret": 12})
    [episode] = play(game, Script(make_tokenizer(), *guesses), prompt)
    opening, not_json, invalid, hint, _ = (m["content"] for m in episode.messages[::2])
    assert (opening, hint) == ('Guess.\n\n{"hint": "near 10"}', '{"hint": "higher"}')
    assert "JSON object" in not_json
    assert "valid integer" in invalid
    assert (episode.reward, episode.ended) == (1, "done")


@pytest.mark.slow
def test_openenv_shares_a_problem_in_a_group_and_waits_for_a_free_session(game):
    def openings(count):
        script = Script(make_tokenizer(), '{"number": 1}')
        episodes = play(game, script, group_size=6, max_turns=2, count=count, timeout=60)
        return {episode.messages[0]["content"] for episode in episodes}

    assert len(openings(0)) == 1
    assert openings(0) != openings(1)


@pytest.mark.slow
def test_openenvs_own_fault_is_named(game):
    with pytest.raises(InputError, match=r"p\.jsonl:12: turn 1: .*the game broke"):
        play(game, Script(make_tokenizer(), '{"number": -1}'))
