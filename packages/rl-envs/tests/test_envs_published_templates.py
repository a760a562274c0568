"""Tool calls in each family's own format, on its published chat template as TRL ships it.

The expected contexts are what `transformers` renders from the structured conversation.
"""

import functools
import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
from envs_models import Script, ids, play
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_envs import Chat, Task, read_reply
from rl_envs._chat.call_forms import with_structured_calls
from rl_envs.support import Codec, passages, tool_schemas

if (_TRL := importlib.util.find_spec("trl")) is None:
    pytest.skip("the published templates come with trl", allow_module_level=True)

EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Each template, with the tokens that end a call and an answer.
ENDS = {
    "gptoss": ("<|call|>", "<|return|>"),
    "gemma4": ("<|tool_response>", "<turn|>"),
    "gemma4_v10": ("<|tool_response>", "<turn|>"),
    "qwen3_5_think": ("<|im_end|>", "<|im_end|>"),
    "nemotron_3_nano": ("<|im_end|>", "<|im_end|>"),
    "glm4moe": ("<|observation|>", "<|user|>"),
    "glm4_7": ("<|observation|>", "<|user|>"),
    "mistral_medium_3_5": ("</s>", "</s>"),
    "deepseekv3_v4": (EOS, EOS),
    "deepseekv3_v5": (EOS, EOS),
}
LIMITS = {"chat": {"max_length": 9000}, "max_new_tokens": 900}
QUESTION = {"role": "user", "content": "2+2?"}


def note(text: str, count: int = 1, more: dict | None = None):
    """Take a note."""
    return f"noted {count}"


@functools.cache
def tokenizer_of(name):
    source = (Path(_TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    control = r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]"
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", *ENDS[name], *re.findall(control, source)}))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=ENDS[name][1], chat_template=source
    )


def rendered(name, messages, reply):
    tools = None if "deepseek" in name else tool_schemas([note])
    return tokenizer_of(name).apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=reply
    )


def calling(name, *arguments):
    if "deepseek" in name:  # its template takes them only as text
        arguments = [json.dumps(each, ensure_ascii=False) for each in arguments]
    calls = [
        {"type": "function", "id": f"call0000{at}", "function": {"name": "note", "arguments": each}}
        for at, each in enumerate(arguments, 1)
    ]
    thought = {"thinking" if name == "gptoss" else "reasoning_content": "Hm."}
    thought = {} if "deepseek" in name else thought
    return {"role": "assistant", "content": "", "tool_calls": calls, **thought}


def reply_to(number, text):
    return {"role": "tool", "name": "note", "tool_call_id": f"call0000{number}", "content": text}


def as_written(name, message):
    """What the model writes for this turn, by its template, with the token that stops it."""
    prompt = rendered(name, [QUESTION], True)
    whole = rendered(name, [QUESTION, message], False)
    opening = re.sub(r"(<\|channel>thought\n<channel\|>|\n|<think>)$", "", prompt)
    text = whole.removeprefix(prompt if whole.startswith(prompt) else opening)
    end = ENDS[name]["tool_calls" not in message]
    return text.rstrip("\n").removesuffix(end) + end


@pytest.mark.parametrize("name", ENDS)
def test_an_episode_sees_its_tools_replies_as_the_template_writes_them(name):
    tokenizer = tokenizer_of(name)
    count = 1 if name == "gptoss" else 2  # Harmony has one call a turn
    turn = calling(name, *({"text": "a b", "count": n + 5} for n in range(count)))
    replies = [reply_to(n + 1, f"noted {n + 5}") for n in range(count)]
    answer = {"role": "assistant", "content": "4"}
    written = as_written(name, turn)
    script = Script(tokenizer, ids(tokenizer, written), ids(tokenizer, as_written(name, answer)))

    (episode,) = play(Task(tools=[note], reward="math"), script, **LIMITS)

    assert (episode.tool_calls, episode.tool_errors, episode.reward) == (count, 0, 1)
    first, second = script.contexts
    assert "note" in first
    assert second.startswith(first + written)
    expected = rendered(name, [QUESTION, turn, *replies], True)
    after = ENDS[name][0] + second.removeprefix(first + written)
    assert expected.endswith(after)
    assert all(reply["content"] in after for reply in replies)


@pytest.mark.parametrize("name", ENDS)
def test_any_arguments_come_back_as_they_were_written(name):
    rng = random.Random(0)
    pieces = ["a", " ", "{", "}", "[", ":", ",", '"', "\\", "\u00e9", "None", "\nb", "call:x{"]
    chat = Chat(tokenizer_of(name), max_length=9000)
    for _ in range(25):
        text = "x" + "".join(rng.choices(pieces, k=8)) + "x"
        more = {"list": [rng.random(), -3, True, None, text], "a key": {}}
        arguments = {"text": text, "count": rng.randrange(99), "more": more}
        written = as_written(name, calling(name, arguments))
        reply = read_reply(chat, written.removesuffix(ENDS[name][0]), [note])
        assert [(call.name, call.arguments) for call in reply.tool_calls] == [("note", arguments)]
        assert (reply.text, reply.malformed) == ("", [])


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "deepseekv3_v5"])
def test_a_demonstration_is_the_text_of_the_same_episode(name):
    tokenizer = tokenizer_of(name)
    turn = calling(name, {"text": "a", "count": 2})
    turn["tool_calls"][0]["function"]["arguments"] = {"text": "a", "count": 2}
    messages = [QUESTION, turn, reply_to(1, "noted 2"), {"role": "assistant", "content": "4"}]
    written = [as_written(name, calling(name, {"text": "a", "count": 2}))]
    written.append(as_written(name, messages[-1]))
    script = Script(tokenizer, *(ids(tokenizer, text) for text in written))
    play(Task(tools=[note], reward="math"), script, **LIMITS)

    codec = Codec(Chat(tokenizer, max_length=9000))
    template = codec.template({"tools": tool_schemas([note])})
    ends = tokenizer.convert_tokens_to_ids(list(ENDS[name]))
    (passage,) = passages(codec, template, messages, {1: 0, 3: 0}, ends)
    assert passage.text == script.contexts[1] + written[1]


def test_harmony_is_read_as_the_model_writes_it():
    chat = Chat(tokenizer_of("gptoss"), max_length=9000)
    thought = "<|channel|>analysis<|message|>Use to=functions.note<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "a"}'
    reply = read_reply(chat, thought + call, [note])
    assert (reply.text, reply.reasoning) == ("", "Use to=functions.note")
    assert [(x.name, x.arguments) for x in reply.tool_calls] == [("note", {"text": "a"})]
    for opening in (thought, ""):
        assert read_reply(chat, opening + "<|channel|>final<|message|>4", [note]).text == "4"


def test_gemmas_reasoning_is_no_part_of_its_answer():
    chat = Chat(tokenizer_of("gemma4"), max_length=9000)
    reply = read_reply(chat, "<|channel>thought\nIs it 5?\n<channel|>4", [note])
    assert (reply.reasoning, reply.text) == ("Is it 5?", "4")


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("gptoss", '<|channel|>commentary to=functions.note<|message|>{"text": }'),
        ("gemma4", "<|tool_call>call:note{text:two words}<tool_call|>"),
        ("gemma4", "<|tool_call>note(1)<tool_call|>"),
    ],
)
def test_a_malformed_call_is_answered_in_the_tools_own_role(name, broken):
    tokenizer = tokenizer_of(name)
    answer = as_written(name, {"role": "assistant", "content": "4"})
    script = Script(tokenizer, ids(tokenizer, broken + ENDS[name][0]), ids(tokenizer, answer))
    (episode,) = play(Task(tools=[note], reward="math"), script, **LIMITS)
    assert episode.tool_errors == 1
    after = script.contexts[1].partition(broken)[2]
    assert "malformed" in after
    assert "user" not in after


@pytest.mark.parametrize(
    ("name", "response"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final"
         "<|message|>5<|return|>"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>5<turn|>"),
    ],
)  # fmt: skip
def test_an_environments_next_turn_drops_the_reasoning_as_the_template_does(name, response):
    class Twice:
        steps = 0

        def step(self, text):
            assert "".join(text.split()) == "<think>Hm.</think>5"
            self.steps += 1
            return "Again.", 0, self.steps == 2

    tokenizer = tokenizer_of(name)
    script = Script(tokenizer, ids(tokenizer, response))
    play(Task(env=Twice), script, **LIMITS)
    turns = [QUESTION, {"role": "assistant", "content": "5"}, {"role": "user", "content": "Again."}]
    expected = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert script.contexts[1].partition("2+2?")[2] == expected.partition("2+2?")[2]


def test_after_a_malformed_call_each_reply_keeps_its_own_tool():
    response = "".join(f"<|tool_call>{x}<tool_call|>" for x in ("oops", "call:a{}", "call:b{n:1}"))
    replies = [{"role": "tool", "content": "?", **x} for x in ({}, {"name": "a"}, {"name": "b"})]
    turn, *replies = with_structured_calls([{"role": "assistant", "content": response}, *replies])
    assert [reply["name"] for reply in replies] == ["unknown", "a", "b"]
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == [{}, {}, {"n": 1}]
