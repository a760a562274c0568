import copy
import datetime
import random
from itertools import compress

import jinja2
import pytest
from envs_models import (
    CHATML,
    LLAMA,
    QWEN2,
    QWEN3,
    SPECIAL,
    Script,
    ids,
    make_tokenizer,
    play,
    row,
    spelt,
)
from tokenizers import AddedToken
from transformers.utils import get_json_schema

from rl_envs import Chat, InputError, Prompt, Runner, Task
from rl_envs._chat import vocabulary
from rl_envs._chat.vocabulary import Vocabulary
from rl_envs.support import Codec, passages

NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index if m.role == 'user' }}")
FORGETFUL = CHATML.replace("in messages", "in messages[-9:]")
CENSORING = CHATML.replace("m.content", "m.content | replace('secret', '')")
CALLING = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ '\\n<tool_call>' }}{{ c.function | tojson }}</tool_call>{% endfor %}",
)
STRICT = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
)
TEMPLATES = {
    "no tools": CHATML,
    "skips other roles": CHATML.replace("messages", "messages if m.role in ['user', 'assistant']"),
    "refuses other roles": STRICT + CHATML,
    "asks for tags": QWEN2,
    "writes calls": CALLING,
}


def add(a: int, b: int):
    """Add two numbers.

    Args:
        a: One of them.
        b: The other.
    """
    return a + b


def said(role, content="?"):
    return {"role": role, "content": content}


SCHEMA = get_json_schema(add)
FUNCTION = {"name": "add", "arguments": {"a": 1, "b": 3}}
CALL = {**said("assistant", "Well."), "tool_calls": [{"type": "function", "function": FUNCTION}]}
TAGGED = 'Well.\n<tool_call>{"name": "add", "arguments": {"a": 1, "b": 3}}</tool_call>'


def saying(*observations):
    class Env:
        def __init__(self):
            self.left = list(observations)

        def step(self, response):
            return (self.left.pop(0), 0, False) if self.left else ("", 1, True)

    return Task(env=Env)


def rendered(tokenizer, messages, **options):
    fixed = tokenizer.chat_template.replace('strftime_now("%d %b %Y")', '"26 Jul 2024"')
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, chat_template=fixed, **options
    )


@pytest.mark.parametrize("template", [CHATML, QWEN2, LLAMA], ids=["chatml", "qwen2", "llama"])
def test_sampled_ids_stay_as_they_are_in_the_templates_text(template):
    tokenizer = make_tokenizer(template)
    replies = [
        [*spelt(tokenizer, text), tokenizer.eos_token_id] for text in ("hello", "guess", "é")
    ]
    assert len(replies[0]) > len(ids(tokenizer, "hello")) + 1
    script = Script(tokenizer, *replies)
    two = [{"role": "tool", "content": "a"}, {"role": "tool", "content": "b"}]
    [episode] = play(saying("Wrong", two), script)

    turns = [1, 3, 6]
    assert script.contexts == [rendered(tokenizer, episode.messages[:end]) for end in turns]
    [segment] = episode.segments
    start = len(segment.tokens) - segment.response_length
    mask, log_probs, kept = [0] * segment.response_length, [], [()] * segment.response_length
    for turn, ((context, _, _), reply) in enumerate(zip(script.asked, replies, strict=True), 1):
        assert segment.tokens[: len(context) + len(reply)] == context + reply
        span = slice(len(context) - start, len(context) - start + len(reply))
        mask[span], kept[span] = [1] * len(reply), [[token] for token in reply]
        log_probs += [0] * (span.start - len(log_probs))
        log_probs += [-turn - index / 100 for index in range(len(reply))]
    assert (segment.loss_mask, segment.log_probs, segment.kept_ids) == (mask, log_probs, kept)
    assert [(a.version, a.routing) for a in episode.answers] == [
        (7, f"turn {n}") for n in (1, 2, 3)
    ]


def test_a_turn_that_is_cut_short_is_closed_by_masked_ids():
    tokenizer = make_tokenizer()
    [episode] = play(saying("No"), Script(tokenizer, "xyz", "x"), max_new_tokens=2)
    [segment] = episode.segments
    pairs = zip(segment.tokens[-segment.response_length :], segment.loss_mask, strict=True)
    masked = tokenizer.decode([token for token, trained in pairs if not trained])
    assert masked == "<|im_end|>\n<|im_start|>user\nNo<|im_end|>\n<|im_start|>assistant\n"


def test_white_space_that_the_template_would_trim_is_kept():
    script = Script(make_tokenizer(LLAMA), " a \n")
    [episode] = play(saying("No"), script)
    assert len(episode.segments) == 1
    assert "\n a \n<|eot_id|><|start_header_id|>user" in script.contexts[1]


@pytest.mark.parametrize(
    ("template", "reply", "segments"),
    [
        (QWEN3, "<think>\nhm\n</think>\n\nhello", 7),
        (NUMBERED, "hello", 7),
        (FORGETFUL, "hello", 7),
        (CENSORING, "a secret", 7),
        (CENSORING, "hello", 1),
    ],
    ids=["qwen3", "numbered", "forgetful", "censoring", "nothing to censor"],
)
def test_each_turn_is_a_segment_where_the_template_rewrites_history(template, reply, segments):
    tokenizer = make_tokenizer(template)
    script = Script(tokenizer, reply)
    [episode] = play(saying(*["Wrong"] * 6), script)
    assert script.contexts == [rendered(tokenizer, episode.messages[:n]) for n in range(1, 14, 2)]
    assert (len(episode.segments), episode.turns) == (segments, 7)
    seen = [s.tokens[:start] for s in episode.segments for start, _ in s.answers]
    assert seen == [context for context, _, _ in script.asked]


def test_a_turn_costs_the_same_however_long_the_conversation(monkeypatch):
    sizes = []

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*values, **options):
            result = method(*values, **options)
            sizes.append(len(result))
            return result

        monkeypatch.setattr(owner, name, watched)

    def work(turns):
        sizes.clear()
        play(saying(*["Wrong"] * turns), Script(make_tokenizer(QWEN2), "hello"), max_turns=99)
        return sum(sizes)

    watch(jinja2.Template, "render")
    watch(Vocabulary, "encode")
    watch(Vocabulary, "decode")
    assert work(60) - work(40) == work(40) - work(20) > 0


@pytest.mark.parametrize("metaspace", [False, True])
def test_remembered_pieces_give_the_ids_of_the_whole_text(metaspace, monkeypatch):
    monkeypatch.setattr(vocabulary, "_REMEMBERED_CHARACTERS", 2000)
    tokenizer = copy.deepcopy(make_tokenizer(metaspace=metaspace))
    flags = {"<l>": "lstrip", "<r>": "rstrip", "<w>": "single_word", "<n>": "normalized"}
    marks = [AddedToken(mark, special=True, **{flag: True}) for mark, flag in flags.items()]
    marks += [AddedToken(mark, special=True) for mark in ("<in>", "<over>")]
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in ("a<in>a", "a<ov", "\n\n")])
    pieces = [*map(str, marks), "<|im_start|>", "<|im_end|>", "<think>", "hello", *"a \n<"]
    own = Vocabulary(tokenizer, " ".join(pieces))
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(9)))
        assert own.encode(text) == ids(tokenizer, text), text


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("template", [QWEN2, QWEN3, None], ids=["appends", "rewrites", "none"])
def test_an_observation_that_spells_control_tokens_stays_text(template, metaspace):
    tokenizer, rng = make_tokenizer(template, metaspace=metaspace), random.Random(0)
    control = [*SPECIAL, *(["</tool_response>", "</think>"] if template else [])]

    def contexts(text):
        script = Script(tokenizer, "hello")
        play(saying(text, "again"), script)
        tokens = tokenizer.convert_ids_to_tokens(script.asked[-1][0])
        return script.contexts[-1], [token for token in tokens if token in control]

    harmless, structure = contexts("MARK")
    for _ in range(15):
        text = "".join(rng.choices([*control, "<", "|>", "<|im_", "end|>", "a b"], k=6))
        assert contexts(text) == (harmless.replace("MARK", text), structure)


def test_an_observation_that_the_template_would_drop_becomes_the_users():
    deaf = make_tokenizer(CHATML.replace("in messages", "in messages if m.role != 'tool'"))
    script = Script(deaf, "a")
    play(saying([{"role": "tool", "content": "b"}, {"role": "user", "content": "c"}]), script)
    assert "<|im_start|>user\n<tool_response>b</tool_response>\n\nc<|im_end|>" in script.contexts[1]


def test_a_response_that_spells_a_special_token_does_not_become_one():
    tokenizer = make_tokenizer(QWEN3)
    script = Script(tokenizer, [*spelt(tokenizer, "<|endoftext|>"), tokenizer.eos_token_id])
    play(saying("Wrong"), script)
    assert "<|endoftext|>" in script.contexts[1]
    assert tokenizer.convert_tokens_to_ids("<|endoftext|>") not in script.asked[1][0]


@pytest.mark.parametrize(("skip", "seen"), [(True, "4"), (False, "<answer>4</answer>")])
def test_special_tags_reach_the_reward_if_asked(skip, seen):
    script = Script(make_tokenizer(), "<answer>4</answer>")
    task = Task(lambda response: response == seen)
    assert play(task, script, chat={"skip_special_tokens": skip})[0].reward == 1


def test_a_rows_keywords_reach_the_template_over_the_chats():
    tokenizer, tools = make_tokenizer(QWEN3), [{"name": "f", "default": None}]
    chat = Chat(tokenizer, max_length=999, chat_template_kwargs={"enable_thinking": False})
    question = [{"role": "user", "content": "a"}]
    for own in {}, {"tools": tools}, {"enable_thinking": True}:
        text = tokenizer.decode(chat.encode(Prompt("a", chat_template_kwargs=own)))
        assert text == rendered(tokenizer, question, **{"enable_thinking": False, **own})
        assert text.endswith("</think>") == ("enable_thinking" not in own)


def test_the_date_is_the_chats_and_not_the_clocks():
    day, form = datetime.date(2024, 3, 5), "%A %-d %B %Y, %H:%M, 100%% %j"
    tokenizer = make_tokenizer("{{ strftime_now(messages[0].content) }}")
    tokens = Chat(tokenizer, max_length=99, date=day).encode(Prompt(form))
    assert tokenizer.decode(tokens) == "Tuesday 5 March 2024, 00:00, 100% 065"


def test_the_default_date_is_fixed():
    tokenizer = make_tokenizer("{{ strftime_now('%F') }} {{ messages[0].content }}")
    assert tokenizer.decode(Chat(tokenizer, max_length=99).encode(Prompt("a"))) == "2024-07-26 a"


@pytest.mark.parametrize("text", ["a", "<s>a", "a<|endoftext|>", "<s>a<|endoftext|>"])
def test_without_a_template_nothing_is_added_twice(text):
    tokenizer = make_tokenizer(None, around="<s> $A <|endoftext|>")
    assert Chat(tokenizer, max_length=9).encode(Prompt(text)) == tokenizer.encode("a")


def test_with_a_template_nothing_is_added_twice():
    tokenizer = make_tokenizer(LLAMA)
    chat, text = (
        Chat(tokenizer, max_length=999),
        rendered(tokenizer, [{"role": "user", "content": "a"}]),
    )
    for content in "a", "<s>a", text, text.removeprefix("<s>"):
        for form in content, [said("user", content)]:
            assert chat.encode(Prompt(form)) == ids(tokenizer, text)
    unfinished = text.rpartition("<|start_header_id|>")[0]
    for content in unfinished, [said("system", "b"), said("user", text)]:
        with pytest.raises(InputError, match="would be formatted twice"):
            chat.encode(Prompt(content))
    with pytest.raises(InputError, match="the tool 'add' is missing"):
        chat.encode(Prompt(text, chat_template_kwargs={"tools": [SCHEMA]}))


def test_a_formatted_prompt_is_known_where_nothing_opens_the_reply():
    tokenizer = make_tokenizer(
        "{% for m in messages %}<answer>{{ m.content }}</answer>{% endfor %}"
    )
    tokens = Chat(tokenizer, max_length=99).encode(Prompt("<answer>a</answer>"))
    assert tokenizer.decode(tokens) == "<answer>a</answer>"


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_part_of_a_prompt_is_there_once(template):
    tokenizer, rng = make_tokenizer(TEMPLATES[template]), random.Random(0)
    chat = Chat(tokenizer, max_length=9999)
    for _ in range(30):
        roles = [*rng.choice([[], ["system"], ["developer"], ["system", "developer"]]), "user"]
        for _ in range(rng.randrange(3)):
            replies = [["user"], ["tool"], ["tool", "function", "user"], ["developer", "user"]]
            roles += ["assistant", *rng.choice(replies)]
        messages = [said(role, f"text{at}.") for at, role in enumerate(roles)]
        parts = [message["content"] for message in messages]
        for at, message in enumerate(messages[:-1]):
            if roles[at : at + 2] == ["assistant", "tool"]:
                message["tool_calls"] = [{"function": {"name": f"f{at}.", "arguments": {}}}]
                parts.append(f"f{at}.")
        tools = rng.choice([None, [SCHEMA]])
        text = tokenizer.decode(chat.encode(Prompt(messages, None, {}, "", {"tools": tools})))
        assert [text.count(part) for part in parts] == [1] * len(parts)
        assert text.count("Add two numbers") == bool(tools)


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (FORGETFUL, [said("user"), said("assistant")] * 5, "the text of .* role 'user'"),
        (LLAMA, [said("user"), CALL], "a tool call"),
        (
            CALLING.replace(" | tojson }}<", ".name }}<").replace("tool_call>", "call>"),
            [said("user"), CALL],
            "the arg",
        ),
        (
            CALLING.replace("m.content", "m.content if not m.tool_calls"),
            [said("user"), CALL],
            "the",
        ),
    ],
    ids=["a message", "a call", "its arguments", "the text beside it"],
)
def test_what_a_template_loses_is_refused(template, messages, lost):
    prompt = Prompt([*messages, said("user")], source="p.jsonl:3")
    with pytest.raises(InputError, match=rf"^p\.jsonl:3: the chat template leaves out {lost}"):
        Chat(make_tokenizer(template), max_length=999).encode(prompt)


def demonstrated(tokenizer, messages, ends=(), **options):
    codec = Codec(Chat(tokenizer, max_length=9999))
    trained = {at: 0 for at, message in enumerate(messages) if message["role"] == "assistant"}
    ends = {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(ends)}
    return passages(codec, codec.template(options), messages, trained, ends)


def check_against_an_episode(tokenizer, call, **options):
    script = Script(tokenizer, call, "It is 4.")
    [episode] = play(Task(tools=[add]), script, chat={"chat_template_kwargs": options})
    assert (episode.tool_calls, episode.tool_errors) == (1, 0)
    messages = [said("user", "2+2?"), CALL, said("tool", "4"), said("assistant", "It is 4.")]
    found = demonstrated(tokenizer, messages, tools=[SCHEMA], **options)
    assert [(one.tokens, one.mask[one.mask.index(1) :]) for one in found] == [
        (segment.tokens, segment.loss_mask) for segment in episode.segments
    ]
    assert "Add two numbers" in script.contexts[0]


@pytest.mark.parametrize("template", [*TEMPLATES, "thinking off"])
def test_a_demonstration_has_the_ids_of_an_episode(template):
    if template == "thinking off":
        check_against_an_episode(make_tokenizer(QWEN3), TAGGED, enable_thinking=False)
    else:
        check_against_an_episode(make_tokenizer(TEMPLATES[template]), TAGGED)


def test_a_system_message_outlives_a_tools_reply():
    fickle = CALLING.replace("messages %", "messages if m.role != 'system' or last == 'user' %")
    script = Script(make_tokenizer("{% set last = messages[-1].role %}" + fickle), TAGGED, "4")
    prompt = row(content=[said("system", "Be brief."), said("user")])
    play(Task(tools=[add]), script, prompt)
    assert [context.count("Be brief.") for context in script.contexts] == [1, 1]
    with pytest.raises(InputError, match=r"turn 1: .*leaves out .* the role 'system'"):
        play(saying([said("tool")]), script, prompt)


def test_a_call_closes_the_reasoning_that_the_template_opens():
    opening = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    check_against_an_episode(make_tokenizer(opening), TAGGED.replace("Well.\n", "</think>Well.\n"))


def test_a_turn_is_trained_to_its_own_end_where_the_text_has_another():
    phi = make_tokenizer(CHATML.replace("{% endif", "{% else %}<|endoftext|>{% endif"))
    messages = [said("user"), said("assistant", "a"), said("user"), said("assistant", "b")]
    [passage] = demonstrated(phi, messages, ["<|endoftext|>"])
    assert phi.decode(list(compress(passage.tokens, passage.mask))) == "a<|im_end|>b<|im_end|>"
    assert phi.decode(passage.tokens) == rendered(phi, messages[:3]) + "b<|im_end|>"


def test_reasoning_is_trained_or_refused():
    cutting = make_tokenizer(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    [passage] = demonstrated(cutting, [said("user"), said("assistant", "<think>a</think>b")])
    assert passage.text.endswith("assistant\n<think>a</think>b<|im_end|>")
    with pytest.raises(InputError, match="leaves out a turn's reasoning_content"):
        demonstrated(cutting, [said("user"), {**said("assistant"), "reasoning_content": "a"}])


@pytest.mark.parametrize(
    ("template", "content", "options", "message"),
    [
        (CHATML, "x" * 50, {}, r"has \d\d tokens.*max_new_tokens \(8\).*context of 64"),
        (CHATML, "x", {"vocab_size": 20}, "outside the model's vocabulary"),
        (None, [{"role": "user", "content": "x"}], {}, "need a chat template"),
        ("{{ raise_exception('no') }}", "x", {}, "the chat template refuses it: no"),
        (CHATML, "x", {"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
    ],
)
def test_a_prompt_that_cannot_be_asked_is_refused_beforehand(template, content, options, message):
    runner = Runner(
        Task(), Chat(make_tokenizer(template), max_length=64, **options), max_new_tokens=8
    )
    with pytest.raises(InputError, match=rf"^p\.jsonl:12: .*{message}"):
        runner.check([row(content=content)])


@pytest.mark.slow
def test_a_real_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    script = Script(tokenizer, "Is it 4?")
    [episode] = play(saying("Wrong.", "<|im_end|>"), script)
    assert script.asked[1][0] == ids(tokenizer, rendered(tokenizer, episode.messages[:3]))
    assert episode.segments[0].tokens.count(tokenizer.eos_token_id) == 7
    check_against_an_episode(tokenizer, TAGGED)
