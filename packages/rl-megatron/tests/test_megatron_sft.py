"""`train` and `step` with sft and distill, and how conversations become samples."""

import json

import pytest
import torch
from megatron_fixtures import add_tokenizer, command, make_model, model_bytes, read_metrics
from megatron_server import WORDS, read_lines, settings, write_run
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

from rl_envs import Chat, Prompt
from rl_megatron import InputError
from rl_megatron._episodes.conversations import Conversations

# The user's turns open with w3 and the assistant's with w4. After each end comes a w5.
TURN = "{{ 'w4' if m.role == 'assistant' else 'w3' }} CONTENT </s> w5 "
TEMPLATE = "{% for m in messages %}" + TURN + "{% endfor %}{{ 'w4 ' * add_generation_prompt }}"
PLAIN = TEMPLATE.replace("CONTENT", "{{ m.content }}")
# As Qwen3's, it keeps only the last turn's reasoning: here all but the last word.
FORGETFUL = TEMPLATE.replace("CONTENT", "{{ m.content if loop.last else m.content.split()[-1] }}")
# As DeepSeek-R1's, it opens the reasoning with a tag, which it leaves out of past turns.
OPENING = PLAIN.replace("'w4 ' *", "'w4 <s> ' *").replace("content", "content.split('<s>')[-1]")


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(contents)]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("sft"))
    (path.parent / "model/chat_template.jinja").write_text(PLAIN)
    rows = [{"messages": chat(f"w{n}", f"w{n} w6", "w7", "w8")} for n in range(6, WORDS)]
    path.with_name("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    path.with_name("bare.csv").write_text("prompt\nw6\nw7 w8\nw9\n")
    text = path.read_text().replace(', reward = "rewards.py:echoes"', "")
    path.write_text(text.replace("temperature = 0.7", ""))
    return path


def marked(config, template, prompt):
    """Each sample's words, with the trained ones in brackets."""
    tokenizer = AutoTokenizer.from_pretrained(config.parent / "model", chat_template=template)
    tokenizer.chat_template = template
    texts = []
    for sample in Conversations(Chat(tokenizer, max_length=99), frozenset({2})).samples(prompt):
        mask = [0] * (len(sample.tokens) - sample.response_length) + list(sample.loss_mask)
        words = zip(tokenizer.convert_ids_to_tokens(sample.tokens), mask, strict=True)
        texts.append(" ".join(f"[{word}]" if trained else word for word, trained in words))
    return texts


def marking(key, value=0):
    """Of three turns of the assistant, the first and the last have this mark."""
    messages = chat("w6", "w7", "w9", "w10", "w11", "w8")
    return [one | {key: value if at in (1, 5) else 1} for at, one in enumerate(messages)]


FIRST = "w3 w6 </s> w5 w4"


@pytest.mark.parametrize(
    ("template", "prompt", "expected"),
    [
        (
            PLAIN,
            Prompt(chat("w6", "w7 w8", "w9", "w10", "w11")),
            [f"{FIRST} [w7] [w8] [</s>] w5 w3 w9 </s> w5 w4 [w10] [</s>]"],
        ),
        (
            FORGETFUL,
            Prompt(chat("w6", "w7 w8", "w9", "w10 w11")),
            [
                f"{FIRST} [w7] [w8] [</s>]",
                f"{FIRST} w8 </s> w5 w3 w9 </s> w5 w4 [w10] [w11] [</s>]",
            ],
        ),
        (OPENING, Prompt(chat("w6", "<s> w7 w8")), [f"{FIRST} <s> [w7] [w8] [</s>]"]),
        (PLAIN, Prompt("w6", label="w7"), [f"{FIRST} [w7] [</s>]"]),
        (PLAIN, Prompt("w6", extra={"completion": chat("", "w7")[1:]}), [f"{FIRST} [w7] [</s>]"]),
        (None, Prompt("w6 w7", extra={"completion": " w8"}), ["w6 w7 [w8] [</s>]"]),
        *(
            (PLAIN, Prompt(marking(key)), [f"{FIRST} w7 </s> w5 w3 w9 </s> w5 w4 [w10] [</s>]"])
            for key in ("weight", "step_loss_mask")
        ),
        (
            PLAIN,
            Prompt(chat("w6", "w7", "w9"), extra={"completion": "w10"}),
            [f"{FIRST} w7 </s> w5 w3 w9 </s> w5 w4 [w10] [</s>]"],
        ),
        (PLAIN, Prompt(chat("w6", "w7"), extra={"completion": " w8"}), [f"{FIRST} w7 [w8] [</s>]"]),
        (PLAIN, Prompt(chat("w6", "w7"), extra={"completion": "w7"}), [f"{FIRST} [w7] [</s>]"]),
        (PLAIN, Prompt("w6", label=chat("w6", "w7")), [f"{FIRST} [w7] [</s>]"]),
        (PLAIN, Prompt("w6", label="w7 </s>"), [f"{FIRST} [w7] [</s>]"]),
    ],
    ids=[
        *("turns", "rewritten", "opened", "label", "completion", "no template", "weight", "mask"),
        *("after turns", "continued", "copied", "prompt repeated", "ended already"),
    ],
)
def test_only_the_assistants_turns_and_their_ends_are_trained(config, template, prompt, expected):
    assert marked(config, template, prompt) == expected


def test_a_row_with_no_answer_is_refused(config):
    with pytest.raises(InputError, match=r"f\.csv:3: sft has nothing to learn"):
        marked(config, PLAIN, Prompt("w6", source="f.csv:3"))


def test_messages_without_a_template_are_refused(config):
    with pytest.raises(InputError, match="chat messages need a chat template"):
        marked(config, None, Prompt(chat("w6", "w7")))


def test_a_mark_that_cannot_be_honoured_is_refused(config):
    with pytest.raises(InputError, match=r"message 2 has the weight 0\.5"):
        marked(config, PLAIN, Prompt(marking("weight", 0.5)))
    with pytest.raises(InputError, match="nothing to learn"):
        marked(config, PLAIN, Prompt(marking("weight")[:2]))


def test_a_call_is_trained_with_the_tools_of_a_file(tmp_path):
    (tmp_path / "tools.py").write_text("def double(n: int):\n    return 2 * n\n")
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    call = {"function": {"name": "double", "arguments": '{"n": 2}'}}
    completion = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    conversations = Conversations(
        Chat(tokenizer, max_length=999), frozenset({1}), tools=str(tmp_path / "tools.py")
    )
    [sample] = conversations.samples(Prompt("Twice 2?", extra={"completion": completion}))
    assert 'tools:\n{"name": "double"' in tokenizer.decode(sample.tokens)
    assert tokenizer.decode(sample.tokens[-sample.response_length :]) == (
        '<tool_call>{"name": "double", "arguments": {"n": 2}}</tool_call></s>'
    )


def train(config, out, *flags, **options):
    status, printed, error = command("train", config, "--out", out, "--exact", *flags, **options)
    assert status == 0, error
    return printed


def test_sft_trains_on_conversations_and_resumes_at_another_layout(config, tmp_path):
    chats = str(config.with_name("chats.jsonl"))
    flags = settings(data__prompts=chats, data__eval_prompts=chats, sampling__prompts_per_step=6)
    flags += ["--algorithm", "sft", *settings(eval_every=1)]
    printed = train(config, tmp_path / "whole", *flags)
    tokens = torch.tensor([[3, n, 2, 5, 4, n, 6, 2, 5, 3, 7, 2, 5, 4, 8, 2] for n in range(6, 12)])
    labels = torch.full_like(tokens, -100)
    labels[:, [5, 6, 7, 14, 15]] = tokens[:, [5, 6, 7, 14, 15]]
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=labels).loss.item()
        for folder in (config.parent / "model", tmp_path / "whole/hf")
    )
    first, _, last = metrics = read_metrics(tmp_path / "whole")
    found = first["loss"], first["eval_loss_before"], last["eval_loss"]
    assert found == pytest.approx((before, before, after), rel=1e-5)
    assert after < 0.8 * before
    assert f"step 1: loss {before:.4f}" in printed
    assert "reward" not in printed
    assert "so it ignores sampling.group_size, sampling.max_new_tokens\n" in printed
    train(config, broken := tmp_path / "broken", *flags, "--steps", 1, "--dp", 2, ranks=2)
    train(broken / "resolved.toml", broken, "--resume", "--dp", 1, "--steps", 3)
    assert (read_metrics(broken), model_bytes(broken)) == (metrics, model_bytes(tmp_path / "whole"))


def test_distill_needs_no_reward_and_draws_the_policy_to_its_teacher(config, tmp_path):
    teacher = make_model(tmp_path / "teacher", "qwen3", vocab_size=WORDS + 4, num_hidden_layers=1)
    add_tokenizer(teacher, WORDS)
    flags = settings(teacher_model=str(teacher), data__prompts=str(config.with_name("bare.csv")))
    flags += settings(sampling__group_size=1, sampling__prompts_per_step=48, exact_chunk=64)
    flags += ["--algorithm", "distill", "--lr", 3e-3, *settings(sampling__max_new_tokens=1)]
    printed = train(config, out := tmp_path / "out", *flags, "--steps", 8)
    prompts = [[3, *words, 2, 5, 4] for words in ([6], [7, 8], [9])]

    def distributions(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        logits = [model(torch.tensor([prompt])).logits[0, -1, :WORDS] for prompt in prompts]
        return torch.distributions.Categorical(logits=torch.stack(logits))

    before, after = (
        torch.distributions.kl_divergence(distributions(folder), distributions(teacher)).mean()
        for folder in (config.parent / "model", out / "hf")
    )
    assert after < 0.5 * before
    assert "teacher_kl" in printed
    assert "reward" not in read_metrics(out)[0]
    assert {row["reward"] for row in read_lines(out / "samples.jsonl")} == {None}
    assert "reward =" not in (out / "resolved.toml").read_text().replace("_reward =", "")


def test_step_says_when_every_token_is_masked(config, tmp_path):
    row = {"tokens": [3, 4], "response_length": 1, "loss_mask": [0], "reward": 1, "group_index": 0}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    flags = ["--config", config, "--rollouts", tmp_path / "rows.jsonl", "--out", tmp_path / "out"]
    status, printed, _ = command("step", *flags, "--set", "optimizer.weight_decay=0.5")
    assert (status, "step 1: every token is masked" in printed) == (0, True)
    before, after = (
        load_file(x / "model.safetensors") for x in (config.parent / "model", tmp_path / "out/hf")
    )
    assert all(after[name].equal(tensor) for name, tensor in before.items())


def test_step_needs_no_reward_or_group_for_sft(config, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"tokens": [3, 4, 5], "response_length": 2}\n')
    flags = ["--config", config, "--rollouts", tmp_path / "rows.jsonl", "--out", tmp_path / "out"]
    status, _, error = command("step", *flags)
    assert (status, "lacks 'reward', 'group_index'" in error) == (2, True)
    assert command("step", *flags, "--algorithm", "sft")[0] == 0
    tokens, model = torch.tensor([[3, 4, 5]]), config.parent / "model"
    loss = AutoModelForCausalLM.from_pretrained(model)(tokens, labels=tokens).loss.item()
    assert read_metrics(tmp_path / "out")[0]["loss"] == pytest.approx(loss, rel=1e-5)
