import dataclasses
import json
import random
import threading
import time
from collections import deque
from string import ascii_letters
from types import SimpleNamespace

import numpy
import pytest
from envs_models import CHATML, LLAMA, QWEN2, QWEN3, Script, ids, make_tokenizer, play
from transformers.utils import get_json_schema

from rl_envs import InputError, Task, summarize

TOOLS = '''
from __future__ import annotations
import functools
from os.path import join
from typing import Literal

def add(a: int, b: int = 1):
    """Add two numbers.

    Args:
        a: One of them.
        b: The other.
    """
    return a + b

async def look(word, where: Literal["here", "there"] = "here"):
    return {"found": {"x": "é"}[word]}

@functools.cache
def _hidden(): ...
'''


def add(a: int, b: int = 1):
    """Add two numbers.

    Args:
        a: One of them.
        b: The other.
    """
    return a + b


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def replies(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.fixture
def task(code):
    return Task(tools="tools.py", base=code(tools=TOOLS))


@pytest.mark.parametrize(
    ("template", "call"),
    [
        (QWEN2, "Let me see.\n" + tagged("add", a=1, b=3)),
        (QWEN3, f"<think>\n{tagged('look')}\n</think>\n\n{tagged('add', a='3')}"),
        (
            QWEN2,
            "<tool_call>\n<function=add>\n<parameter=a>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        (LLAMA, '{"name": "add", "parameters": {"a": "3"}}'),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 3}}'),
    ],
    ids=["qwen2", "qwen3", "qwen3-coder", "llama", "llama with a tag"],
)
def test_a_call_in_the_models_own_format(template, call):
    tokenizer = make_tokenizer(template)
    script = Script(tokenizer, call, "4")
    [episode] = play(Task(tools=[add]), script, chat={"skip_special_tokens": False})
    assert (replies(episode), episode.reward, episode.ended) == (["4"], 1, "done")
    assert len(episode.segments) == 1
    assert script.contexts[1] == tokenizer.apply_chat_template(
        episode.messages[:3],
        chat_template=template.replace('strftime_now("%d %b %Y")', '"26 Jul 2024"'),
        tools=[get_json_schema(add)],
        tokenize=False,
        add_generation_prompt=True,
    )


def test_llamas_end_of_message_closes_the_turn_and_json_may_be_an_answer():
    tokenizer = make_tokenizer(LLAMA)
    call = ids(tokenizer, '<|python_tag|>{"name": "add", "parameters": {"a": 3}}<|eom_id|>')
    [episode] = play(Task(tools=[add]), script := Script(tokenizer, call, '{"name": "Ada"}'))
    assert "}}<|eom_id|><|start_header_id|>ipython" in script.contexts[1]
    assert (episode.turns, episode.tool_calls) == (2, 1)


def test_a_format_that_the_tokenizer_describes(monkeypatch):
    tokenizer = make_tokenizer(QWEN2.replace("<tool_call>", "[CALL]"))
    with pytest.raises(InputError, match="format for tool calls is unknown"):
        play(Task(tools=[add]), Script(tokenizer, "4"))
    if not hasattr(tokenizer, "get_response_parser"):
        pytest.skip("this transformers has no response templates")
    calls = {"open": "[CALL]", "close": "[END]", "repeats": True, "content": "json"}
    form = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    monkeypatch.setattr(tokenizer, "response_template", form, raising=False)
    script = Script(
        tokenizer, '[CALL]{"name": "add", "arguments": {"a": 3}}[END]', "[CALL]{[END]", "4"
    )
    good, bad = replies(play(Task(tools=[add]), script)[0])
    assert (good, bad[:33]) == ("4", "Error: the tool call is malformed")


def test_a_template_without_tools_gets_them_in_a_system_message(task):
    script = Script(make_tokenizer(CHATML), tagged("look", word="x"), "4")
    assert replies(play(task, script)[0]) == ['{"found": "é"}']
    schemas = [json.loads(line) for line in script.contexts[0].split("\n") if line[:1] == "{"]
    assert [schema["name"] for schema in schemas] == ["add", "look"]
    assert schemas[1]["parameters"]["properties"]["where"]["enum"] == ["here", "there"]


def test_a_template_that_drops_a_tools_message_gets_a_users():
    deaf = CHATML.replace("in messages", "in messages if m.role != 'tool'")
    play(Task(tools=[add]), script := Script(make_tokenizer(deaf), tagged("add", a=1), "4"))
    assert "user\n<tool_response>2</tool_response><|im_end|>" in script.contexts[1]
    with pytest.raises(InputError, match="tools need a chat template"):
        play(Task(tools=[add]), Script(make_tokenizer(None), "4"))


def test_faults_go_back_to_the_model_in_the_order_of_the_calls(task, tmp_path):
    attack = f"__import__('os').mkdir('{tmp_path}/ran')"
    calls = {
        tagged("ad"): "no tool 'ad' (did you mean 'add'?)",
        tagged("join"): "no tool 'join'",
        tagged("_hidden"): "no tool '_hidden'",
        tagged("add"): "a: Missing required argument",
        tagged("add", a=attack): "a: Input should be a valid integer",
        tagged("look", word="y"): "KeyError: 'y'",
        tagged("look", word="x", how=1): "how: Unexpected keyword argument",
        f"<tool_call>{attack}</tool_call>": "malformed: it is not valid JSON",
        "<tool_call>[1]</tool_call>": 'with a "name"',
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>': "must be a JSON object",
        '<tool_call>{"name": "add", "argu': "malformed",
    }
    script = Script(make_tokenizer(QWEN2), tagged("add", a=1) + "".join(calls), "4")
    [episode] = play(task, script, max_new_tokens=2000)
    good, *bad = replies(episode)
    for reply, cause in zip(bad, calls.values(), strict=True):
        assert reply.startswith("Error: ")
        assert cause in reply
    assert (good, episode.reward) == ("2", 1)
    assert {"tool_calls": 12, "tool_errors": 11}.items() <= summarize([episode]).items()
    counts = {"tool_calls_total": 24, "tool_calls_failed": 22}
    assert counts.items() <= summarize([episode, episode]).items()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("template", [QWEN2, LLAMA], ids=["qwen", "llama"])
def test_nothing_that_a_model_writes_breaks_an_episode(task, template):
    rng = random.Random(0)
    pieces = [
        *("<tool_call>", "</tool_call>", "<|python_tag|>", "<function=add>", "</function>"),
        *("[" * 2000, "9" * 4400, "null", "[add(a=", ")]", "<parameter=a>", "</parameter>"),
        *('{"name": ', '"add"', '"\\ud83d"', ', "parameters": ', '{"a": ', "}", "}}"),
        '{"name": "look", "parameters": {"word": "\\ud83d"}}',
    ]  # fmt: skip
    texts = [rng.choice(pieces[0:3:2]) + "".join(rng.choices(pieces, k=4)) for _ in range(80)]
    options = {"group_size": 40, "max_turns": 2, "max_new_tokens": 9999}
    episodes = play(
        task, Script(make_tokenizer(template), *texts), chat={"max_length": 10**5}, **options
    )
    assert {episode.reward for episode in episodes} == {0}
    assert sum(episode.tool_errors for episode in episodes) > 10


def test_tools_run_side_by_side_and_not_after_the_last_turn():
    barrier = threading.Barrier(8, timeout=20)

    def meet():
        return barrier.wait() >= 0

    script = Script(make_tokenizer(QWEN2), tagged("meet"))
    episodes = play(Task(tools=[meet]), script, group_size=8, max_turns=3)
    assert [(replies(e), e.ended) for e in episodes] == [(["true"] * 2, "max_turns")] * 8


def test_a_tool_that_hangs_is_named():
    def wait():
        time.sleep(3)

    with pytest.raises(InputError, match=r"^p\.jsonl:12: turn 1: the tool 'wait' did not return"):
        play(Task(tools=[wait]), Script(make_tokenizer(QWEN2), tagged("wait")), timeout=0.1)


MISTRAL = """
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {{- '[AVAILABLE_TOOLS]' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' if tools }}
    {{- '[INST]' + m.content + '[/INST]' }}
  {%- elif m.role == 'tool' %}
    {{- raise_exception('Bad id') if m.tool_call_id | length != 9 }}
    {{- '[TOOL_RESULTS]' + m.tool_call_id + m.content + '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- m.content }}{{ '[TOOL_CALLS]' ~ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}
  {%- endif %}
{%- endfor %}"""
GRANITE = QWEN2.replace("<tool_call>", "<|tool_call|>")
GLM = QWEN2.replace("<tool_call>", "<tool_call>NAME<arg_key>")
OLMO = QWEN2.replace("<tool_call>", "<function_calls>")


def xml(**arguments):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function=note>\n{body}</function>\n</tool_call>"


def as_json(text, key="arguments", **others):
    return json.dumps({"name": "note", key: {"text": text}, **others})


def noted(template, response):
    """The arguments that the tool ran with, and the episode."""
    seen = []

    def note(text: str, n: int | None = None, version: int | str = 0, size: int = None):  # noqa: RUF013
        seen.append({"text": text, "n": n, "version": version, "size": size})
        return "Noted"

    script = Script(make_tokenizer(template), response, "4")
    [episode] = play(Task(tools=[note]), script, max_new_tokens=999, max_turns=2)
    assert script.contexts[-1].count("Noted") == len(seen)
    return seen, episode


FORMS = {
    "qwen": (QWEN3, lambda text: tagged("note", text=text)),
    "no tools": (CHATML, lambda text: tagged("note", text=text)),
    "qwen3-coder": (QWEN2, lambda text: xml(text=text)),
    "qwen3-coder, unopened": (QWEN2, lambda text: xml(text=text).removeprefix("<tool_call>")),
    "llama": (LLAMA, lambda text: as_json(text, "parameters")),
    "llama, python": (LLAMA, lambda text: f"[note(text={text!r}, n=null)]"),
    "llama, built in": (LLAMA, lambda text: f"<|python_tag|>note.call(text={text!r})"),
    "llama, xml": (LLAMA, lambda text: f"<function=note>{json.dumps({'text': text})}</function>"),
    "mistral": (MISTRAL, lambda text: f"[TOOL_CALLS] [{as_json(text, id='abcdefghi')}]"),
    "mistral, newer": (MISTRAL, lambda text: f"[TOOL_CALLS]note[ARGS]{json.dumps({'text': text})}"),
    "granite": (GRANITE, lambda text: f"<|tool_call|>[{as_json(text)}]"),
    "granite, untagged": (GRANITE, lambda text: f"[{as_json(text)}]"),
    "glm": (
        GLM,
        "<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>".format,
    ),
    "olmo": (OLMO, lambda text: f"<function_calls>note(text={text!r})</function_calls>"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_is_read_whatever_its_arguments_hold(form):
    template, write = FORMS[form]
    tags = ("<think>", "a</think>", "</tool_call>", "<tool_call>", "</function>", "[TOOL_CALLS]")
    for text in ("3", 'a) "b"]\n  c', *tags):
        for around in ("{}", f"<think>{form}?</think>\n{{}}", "{}\nNow I wait."):
            seen, episode = noted(template, around.format(write(text)))
            assert ([one["text"] for one in seen], episode.tool_errors) == ([text], 0)
    assert noted(template, f"<think>{write('a')}</think>4")[1].tool_calls == 0
    assert noted(template, f"<think>{write('a')}")[1].tool_calls == 0


@pytest.mark.parametrize(
    ("template", "response"),
    [
        (LLAMA, "[note(text='a'), note(text='b')]"),
        (LLAMA, f"{as_json('a')}; {as_json('b')}"),
        (MISTRAL, f"[TOOL_CALLS][{as_json('a')}, {as_json('b')}]"),
        (MISTRAL, '[TOOL_CALLS]note[ARGS]{"text": "a"}[TOOL_CALLS]note[ARGS]{"text": "b"}'),
        (QWEN2, xml(text="a") + xml(text="b")),
    ],
    ids=range(5),
)
def test_several_calls_run_in_order(template, response):
    assert [one["text"] for one in noted(template, response)[0]] == ["a", "b"]


@pytest.mark.parametrize(
    ("template", "response"),
    [
        (QWEN2, xml(text="a", n=1).replace("</parameter>", "", 1)),
        (QWEN2, xml(text="a").replace("</parameter>", "")),
        (QWEN2, xml(text="a", n=1).replace("<parameter=n>", "")),
        (QWEN2, xml(text="a").replace("<function=note>", "")),
        (QWEN2, xml(text="a", n=1).replace("=n>", "=text>")),
        (QWEN2, xml(text="a</parameter>b")),
        (QWEN2, xml(text="a</parameter></function></tool_call>b")),
        (QWEN2, '<tool_call>{"name": "note", "text": "a"}</tool_call>'),
        (QWEN2, '<tool_call>{"name": "note", "arguments": {"text": "</think>}}</tool_call>'),
        (GLM, FORMS["glm"][1]("a<arg_key>n</arg_key><arg_value>1")),
        (LLAMA, "[note('a')]"),
        (LLAMA, "[note(text=open('a'))]"),
        (LLAMA, '{"name": "note", "parameters": {"text": '),
    ],
    ids=range(13),
)
def test_a_broken_call_is_one_error_and_never_other_arguments(template, response):
    seen, episode = noted(template, response)
    assert (seen, episode.tool_calls, episode.tool_errors) == ([], 1, 1)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *((key, text, None) for key in ("n", "size") for text in ("None", "null")),
        ("n", "7", 7),
        ("version", "3.10", "3.10"),
        ("version", "007", "007"),
        ("version", "3", 3),
        *(("text", text, text) for text in ("None", "3.10", '"a"', "[1]", " a ")),
    ],
)
def test_xmls_text_takes_its_parameters_type(key, text, value):
    [seen], _ = noted(QWEN2, xml(**{"text": "a", key: text}))
    assert (seen[key], type(seen[key])) == (value, type(value))


@pytest.mark.parametrize(
    "answer",
    [
        *('{"fit": "linear", "parameters": 2}', '{"name": "GPT", "parameters": 2}', '{"a": '),
        *("[f(x), g(x)]", "[1, 2]", '[{"name": "Ada"}]', "note(text='a') would do it"),
    ],
)
def test_llamas_answer_may_look_like_a_call(answer):
    episode = noted(LLAMA, answer)[1]
    assert (episode.tool_calls, episode.turns) == (0, 1)


def test_a_result_holds_no_hash_order_and_no_address():
    @dataclasses.dataclass
    class Found:
        letters: frozenset

    def look():
        return [set(ascii_letters), {10, 9}, Found(frozenset(ascii_letters)), object(), iter([1])]

    [episode] = play(Task(tools=[look]), Script(make_tokenizer(QWEN2), tagged("look"), "4"))
    letters = sorted(ascii_letters)
    wanted = [letters, [9, 10], {"letters": letters}, "<object object>", [1]]
    assert json.loads(replies(episode)[0]) == wanted


@pytest.mark.parametrize("remark", ["[1] is my source", '{"result": 3}'])
def test_json_after_an_untagged_call_is_a_remark(remark):
    call = f'{{"name": "add", "parameters": {{"a": 3}}}}\n{remark}'
    [episode] = play(Task(tools=[add]), Script(make_tokenizer(LLAMA), call, "4"))
    assert replies(episode) == ["4"]


def test_containers_and_errors_show_no_hash_order():
    def look(fails: bool):
        if fails:
            raise KeyError(set("cab"))
        return [deque([set("cab")]), SimpleNamespace(a=set("cab")), numpy.arange(3)]

    calls = tagged("look", fails=False) + tagged("look", fails=True)
    [episode] = play(Task(tools=[look]), Script(make_tokenizer(QWEN2), calls, "4"))
    abc = '["a", "b", "c"]'
    assert replies(episode) == [f'[[{abc}], {{"a": {abc}}}, [0, 1, 2]]', f"Error: KeyError: {abc}"]
