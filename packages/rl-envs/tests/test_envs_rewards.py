import asyncio
import functools
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from envs_models import Script, ids, make_tokenizer, play
from envs_models import row as prompt

from rl_envs import InputError, Prompt, Task, read_prompts, summarize


def load(spec, pattern=None, base=Path()):
    task = Task(spec, pattern=pattern, base=base)
    return lambda prompt, response: task.score(prompt, [response])[0]


@pytest.mark.parametrize(
    ("label", "response", "score"),
    [
        (" 007", "007\n", 1),
        ("007", "7", 0),
        ("Paris", "paris", 0),
        ("4", "It is 4", 0),
        (0, "0", 1),
        (7, "007", 0),
        (7.0, "7", 1),
        (2.5, "2.50", 1),
        (2.5, "two", 0),
        (False, "false", 1),
        (True, "1", 0),
    ],
)
def test_exact(label, response, score):
    result = load("exact")(prompt(label), response)
    assert (result, type(result)) == (score, float)


@pytest.mark.parametrize(
    ("pattern", "label", "response", "score"),
    [
        (r"\d+", "4", "2 and 2 make 4.", 1),
        (r"\d+", "4", "4, or maybe 5", 0),
        (r"\d*", "4", "4.", 1),
        (r"(Answer|Result): (.+)", "4", "Result: 4 ", 1),
        (r"<a>(\d)</a>|= (\d)", "4", "<a>4</a>", 1),
        (r"\d+", "4", "four", 0),
        *((r"\d+", "5", part, 0) for part in ("-5", "2.5", "It is .5", "\u22125")),
        *((r"Answer: (\d+)", "5", f"Answer: {part}", 0) for part in ("5.5", "5,000")),
        *((r"Answer: (\d+)", "5", f"Answer: {whole}", 1) for whole in ("5.00", "5.", "5, I say")),
        *((r"\d+", "5", part, 0) for part in ("1/5", "2^5", "1e5")),
        (r"(\d+)/10", "5", "I give it 5/10.", 1),
        (r"\d+", "5", "room-5", 1),
        (r"\d+", "4", "<think>4", 0),
        (r"\d+", "4", "<think>4</think> I cannot tell.", 0),
        (r"<think>.*</think>(\d)", "4", "<think>3</think>4", 1),
        (r"^<think>", None, "<think>", 1),
        (r"^<think>", None, "4", 0),
    ],
)
def test_regex(pattern, label, response, score):
    assert load("regex", pattern)(prompt(label), response) == score


def test_a_function_gets_the_keywords_that_it_takes():
    calls = []

    def some(response, /, level, *, scale=2):
        return len(response) * level * scale

    row = prompt(Level=3, response="a column of that name")
    assert load(some)(row, "ab") == 12
    assert load(functools.partial(some, scale=1))(row, "ab") == 6
    load(lambda **keywords: calls.append(keywords) or 0)(row, "ab")
    assert calls == [{"prompt": "2+2?", "response": "ab", "label": "4", "level": 3, "Level": 3}]


def test_verls_form():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        right = data_source == "sums" and solution_str == ground_truth
        return {"score": right + extra_info.get("bonus", 0), "pred": solution_str}

    reward = load(compute_score)
    assert reward(prompt(data_source="sums", extra_info={"bonus": 2}), "4") == 3
    assert reward(prompt(data_source="sums", extra_info=None), "4") == 1
    assert reward(prompt(data_source="sums"), "5") == 0


def test_trls_form(tmp_path):
    calls = []

    def accuracy(prompts, completions, solution, **_):
        calls.append((prompts, completions, solution))
        return [0.25 for _ in completions]

    (tmp_path / "p.csv").write_text("Prompt,Solution\n2+2?,004\n")
    chat = [{"role": "user", "content": "2+2?"}]
    for row in (*read_prompts(tmp_path / "p.csv"), prompt(content=chat, solution="4")):
        assert load(accuracy)(row, "four") == 0.25
    assert calls == [
        (["2+2?"], ["four"], ["004"]),
        ([chat], [[{"role": "assistant", "content": "four"}]], ["4"]),
    ]


def test_a_coroutine_and_a_numpy_result():
    async def judge(response):
        return np.float32(0.5)

    assert load(judge)(prompt(), "") == 0.5
    assert load(lambda response: asyncio.run(judge(response)))(prompt(), "") == 0.5


def test_a_function_cannot_change_the_prompt():
    reward, row = load(lambda response, cases: cases.pop()), prompt(cases=[1, 2])
    assert [reward(row, ""), reward(row, "")] == [2, 2]


@pytest.mark.parametrize("result", [math.nan, math.inf, 1e39, "1", [1.0], {"acc": 1}, 1j])
def test_a_result_that_is_no_finite_number(result):
    with pytest.raises(InputError, match=r"^p\.jsonl:12: .* not a finite number, .* 'four'"):
        load(lambda response: result)(prompt(), "four")


@pytest.mark.parametrize(
    ("spec", "pattern", "row", "message"),
    [
        ("exact", None, prompt(None, gold="4"), "needs a label.*'gold'.*label_key"),
        ("math", None, prompt(None), "needs a label"),
        ("exact", None, prompt(["4", "four"]), "text or a number"),
        ("regex", r"\d", prompt(None), "no label but others do"),
        (lambda response, label: 1 / 0, None, prompt(None), "needs a label"),
        (lambda response, level: 1 / 0, None, prompt(levels=1), "'level' .did you mean 'levels'"),
    ],
)
def test_check_refuses_what_could_not_be_scored(spec, pattern, row, message):
    reward, good = Task(spec, pattern=pattern), Prompt("1+1?", "2", {"level": 1}, "p.jsonl:1")
    reward.check([good])
    with pytest.raises(InputError, match=rf"^p\.jsonl:12: .*{message}"):
        reward.check([good, row])


def test_a_regex_without_labels_is_refused_if_a_column_may_hold_them():
    Task("regex", pattern=r"^<think>").check([prompt(None, source="sums")])
    for pattern in (r"\d", r"Answer: (.*)"):
        with pytest.raises(InputError, match=r"any match as 1.*'result'.*label_key"):
            Task("regex", pattern=pattern).check([prompt(None, result="2")])


def test_a_regex_refuses_one_missing_label_in_a_large_file(tmp_path):
    lines = ['{"prompt": "2+2?", "label": "4"}\n'] * 100_001
    lines[501] = '{"prompt": "2+2?"}\n'
    (tmp_path / "p.jsonl").write_text("".join(lines))
    with pytest.raises(InputError, match=r"p\.jsonl:502: this prompt has no label"):
        Task("regex", pattern=r"\d").check(read_prompts(tmp_path / "p.jsonl"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "envs_reward_neighbour.py").write_text("SCALE = 3\n")
    (tmp_path / "math.py").write_text(
        "\ufeffimport math\r\n"
        "from envs_reward_neighbour import SCALE\r\n"
        "def score(response):\r\n"
        "    return SCALE * math.sqrt(int(response))\r\n",
        encoding="utf-8",
    )
    (tmp_path / "broken.py").write_text("x = 1\ndef score(:\n")
    (tmp_path / "script.py").write_text("import sys\nsys.exit(2)\n")
    return tmp_path


def test_a_function_in_a_file(folder):
    reward = load("math.py:score", base=folder)
    assert reward(prompt(), "4") == 6
    with pytest.raises(InputError, match=r"^p\.jsonl:12: .*ValueError.*\(math\.py:4\).*'four'"):
        reward(prompt(), "four")


@pytest.mark.parametrize(
    ("spec", "pattern", "message"),
    [
        ("exakt", None, "did you mean 'exact'"),
        ("math.py", None, "file.py:function"),
        ("regex", None, "needs a pattern"),
        ("regex", "(", "is not valid"),
        ("exact", r"\d", "only for the reward 'regex'"),
        ("none.py:score", None, "No such file"),
        ("math.py:scor", None, "did you mean 'score'"),
        ("broken.py:score", None, "SyntaxError.*line 2"),
        ("script.py:score", None, "SystemExit"),
        (lambda text, label: 1, None, "must be named 'response'"),
    ],
)
def test_a_bad_reward_is_refused_on_loading(folder, spec, pattern, message):
    with pytest.raises(InputError, match=message):
        load(spec, pattern, folder)


def test_trls_form_sees_the_whole_group():
    def majority(completions, **_):
        return np.array([completions.count(one) / len(completions) for one in completions])

    assert Task(majority).score(prompt(), list("aaba")) == [0.75, 0.75, 0.25, 0.75]
    with pytest.raises(InputError, match=r"returned \[1\], not a list of 2 scores"):
        Task(lambda completions: [1]).score(prompt(), list("ab"))


def test_trls_form_gets_the_sampled_ids_and_the_files_columns():
    seen, tokenizer = {}, make_tokenizer()

    def reward(completion_ids, response, **others):
        seen.update(others, completion_ids=completion_ids, response=response)
        return [1, None]

    episodes = play(Task(reward), Script(tokenizer, "a", "b"), prompt(response="own"), group_size=2)
    assert seen["completion_ids"] == [ids(tokenizer, f"{text}<|im_end|>") for text in "ab"]
    assert (seen["response"], seen["completions"]) == (["own", "own"], ["a", "b"])
    assert [episode.reward for episode in episodes] == [1, None]


def test_several_rewards_are_weighed_and_named():
    async def brevity(response):
        return None if response == "?" else 1 / len(response)

    task = Task(["exact", brevity, brevity], reward_weights=[2, 0.5, 0])
    episodes = play(task, Script(make_tokenizer(), "4", "five", "?"), group_size=3)
    assert [episode.reward for episode in episodes] == [2.5, 0.125, None]
    assert episodes[1].rewards == {"exact": 0, "brevity": 0.25, "brevity_3": 0.25}
    wanted = {"reward/exact": 0.5, "reward/brevity": 0.625, "no_verdict": 1, "errors": 0}
    assert wanted.items() <= summarize(episodes).items()
    with pytest.raises(InputError, match="2 rewards, but 1 reward_weights"):
        Task(["exact", brevity], reward_weights=[1])


def test_math_sees_reasoning_that_the_template_opens():
    opened = make_tokenizer("{{ messages[0].content }}<think>\n")
    episodes = play(Task("math"), Script(opened, "4", "5</think>4"), group_size=2)
    assert [episode.reward for episode in episodes] == [0, 1]


def test_a_reward_in_a_module(folder):
    (folder / "envs_package").mkdir()
    (folder / "envs_package/rewards.py").write_text("def two(response):\n    return 2\n")
    sys.path.append(str(folder))
    assert load("envs_package.rewards:two")(prompt(), "") == 2


def test_escape_codes_in_an_error_are_shown_escaped():
    async def reward(response):
        await asyncio.sleep(0)
        raise ValueError(response)

    with pytest.raises(InputError, match=r"ValueError: \\x1b\[2J") as caught:
        load(reward)(prompt(), "\x1b[2J\x9b\r")
    assert str(caught.value).isprintable()


def test_in_trls_form_none_leaves_the_other_rewards_to_count():
    def sums(completions, task):
        return [1 if one == "sums" else None for one in task]

    def code(completions, task):
        return [0.5 if one == "code" else None for one in task]

    task, script = Task([sums, code], reward_weights=[1, 4]), Script(make_tokenizer(), "4")
    episodes = [play(task, script, prompt(task=name))[0] for name in ("sums", "code", "other")]
    assert [episode.reward for episode in episodes] == [1, 2, None]
    wanted = {"reward/sums": 1, "reward/code": 0.5, "no_verdict": 1}
    assert wanted.items() <= summarize(episodes).items()
    failing = Task([sums, lambda completions: 1 / 0])
    assert play(failing, script, prompt(task="sums"), on_error="skip")[0].reward is None


def test_a_column_named_conversation_does_not_stand_in_for_the_episode():
    row = prompt(conversation=[{"role": "assistant", "content": "4"}])
    task = Task(lambda conversation: conversation[-1]["content"] == "4")
    assert task.score(row, ["4", "5"]) == [1, 0]
    with pytest.raises(InputError, match="this row's column or the episode"):
        Task(lambda completions, conversation: [1]).check([row])


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_runs_once_in_a_process_unless_it_is_edited(code, capsys, order):
    name = f"envs_judge{order + 1}"
    source = "print('loaded')\ndef score(response):\n    return 1\n"
    folder = code(**{name: source}, other=f"from {name} import score")
    rewards = [f"{name}.py:score", "other.py:score"][::order]
    assert [Task(rewards, base=folder).score(prompt(), [""]) for _ in range(2)] == [[2], [2]]
    assert capsys.readouterr().out == "loaded\n"
    code(**{name: source.replace("1", "3")})
    assert load(f"{name}.py:score", base=folder)(prompt(), "") == 3


def test_a_mistake_is_placed_in_the_users_own_file(code):
    folder = code(
        envs_helper="import json\ndef read(text):\n    return json.loads(text)\n",
        judge="import contextlib, envs_helper\n"
        "@contextlib.contextmanager(lambda: (yield))()\n"
        "def score(response):\n    return envs_helper.read(response)\n",
        envs_broken="\nmissing\n",
    )
    with pytest.raises(InputError, match=r"JSONDecodeError: .* \(envs_helper\.py:3\)"):
        load("judge.py:score", base=folder)(prompt(), "{")
    with pytest.raises(InputError, match=r"NameError: .* \(envs_broken\.py:2\)$"):
        load("envs_broken.inner:score")
