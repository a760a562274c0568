"""`train` on files of preferences, and against a reward model."""

import json
import shutil

import pytest
import torch
import transformers
from megatron_fixtures import add_tokenizer, command, make_model, model_bytes, read_metrics, train
from megatron_server import read_lines, settings, write_run
from PIL import Image

from rl_envs import Chat, read_prompts
from rl_megatron import InputError, load_config
from rl_megatron._episodes.preferences import Labelled, Pairs, ScoredPairs, usable
from rl_megatron._episodes.prompt_files import read_places
from rl_megatron.cli import main

# The user's turns open with w3 and the assistant's with w4. After each end comes a w5.
TEMPLATE = (
    "{% for m in messages %}{{ 'w4' if m.role == 'assistant' else 'w3' }} {{ m.content }} </s> w5 "
    "{% endfor %}{{ 'w4 ' * add_generation_prompt }}"
)
RUN = """
model = "model"
out = "unused"
steps = 4
exact = true
optimizer = { lr = 1e-2 }
algorithm = { name = "dpo" }
data = { prompts = "pairs.jsonl", eval_prompts = "pairs.jsonl" }
sampling = { prompts_per_step = 2 }
"""


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(contents)]


def reply(content):
    return chat("", content)[1:]


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("preferences")).parent
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    pairs = [{"prompt": f"w{n}", "chosen": "w6 w7", "rejected": "w8"} for n in (9, 10, 11)]
    equal = {"prompt": "w9", "chosen": "w6", "rejected": "w6 "}
    write_rows(folder / "pairs.jsonl", *pairs, equal, equal | {"rejected": ""})
    (folder / "dpo.toml").write_text(RUN)
    return folder / "dpo.toml"


def read(config, path):
    return read_places(load_config(config), path)


def marked(config, kind, prompt, **options):
    """Each sample's words, with the trained ones in brackets."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.parent / "model")
    texts = []
    for x in kind(Chat(tokenizer, max_length=99, **options), frozenset({2}), None).samples(prompt):
        mask = [0] * (len(x.tokens) - x.response_length) + list(x.loss_mask or [0] * 99)
        words = zip(tokenizer.convert_ids_to_tokens(x.tokens), mask, strict=False)
        texts.append(" ".join(f"[{word}]" if trained else word for word, trained in words))
    return texts


HH = "\n\nHuman: w6\n\nAssistant: w7\n\nHuman: w8\n\nAssistant:"
OPENING = chat("w6", "w7", "w8")
WHOLE = {"chosen": OPENING + reply("w9 w10"), "rejected": OPENING + reply("w9")}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": OPENING, "chosen": "w9 w10", "rejected": "w9"},
        {"prompt": OPENING, "chosen": reply("w9 w10"), "rejected": reply("w9")},
        {"conversations": OPENING, "chosen": {"from": "gpt", "value": "w9 w10"}, "rejected": "w9"},
        WHOLE,
        {"prompt": "w6", "messages": WHOLE["chosen"], "score_chosen": 8.0, **WHOLE},
        {"prompt": OPENING[:2], **{side: turns[2:] for side, turns in WHOLE.items()}},
        {"messages": WHOLE["chosen"], "chosen": "w9 w10", "rejected": "w9"},
        {"chosen": HH + " w9 w10", "rejected": HH + " w9"},
        {"prompt": HH, "chosen": " w9 w10", "rejected": " w9"},
    ],
    ids=[
        *("text", "replies", "sharegpt", "whole", "ultrafeedback", "earlier turns"),
        *("messages with the answer", "hh", "hh with a prompt"),
    ],
)
def test_every_way_to_store_a_pair_gives_the_same_samples(config, tmp_path, row):
    (pair,) = read(config, write_rows(tmp_path / "pairs.jsonl", row))
    start = "w3 w6 </s> w5 w4 w7 </s> w5 w3 w8 </s> w5 w4"
    assert marked(config, Pairs, pair) == [f"{start} [w9] [w10] [</s>]", f"{start} [w9] [</s>]"]
    # A reward model reads all that the template writes, as it does in `transformers`.
    assert marked(config, ScoredPairs, pair) == [f"{start} w9 w10 </s> w5", f"{start} w9 </s> w5"]


@pytest.mark.parametrize("question", [[], chat("w6"), chat("w6 "), OPENING])
def test_a_system_message_that_only_the_prompt_has_is_kept(config, tmp_path, question):
    system = [{"role": "system", "content": "w11"}]
    (pair,) = read(config, write_rows(tmp_path / "p.jsonl", {"prompt": system + question, **WHOLE}))
    assert pair.content == system + OPENING


def test_two_turns_of_the_assistant_in_a_transcript_keep_their_words_apart(config, tmp_path):
    start = "\n\nHuman: w6\n\nAssistant: w7\n\nAssistant:"
    row = {"chosen": start + " w8", "rejected": start + " w9"}
    (pair,) = read(config, write_rows(tmp_path / "pairs.jsonl", row))
    assert marked(config, Pairs, pair) == [f"w3 w6 </s> w5 w4 w7 [w{n}] [</s>]" for n in (8, 9)]


def test_texts_that_start_alike_are_cut_between_words_and_get_no_template(config, tmp_path):
    row = {"chosen": "w6 w7 w10", "rejected": "w6 w7 w11 w8"}
    (pair,) = read(config, write_rows(tmp_path / "pairs.jsonl", row))
    assert marked(config, Pairs, pair) == ["w6 w7 [w10] [</s>]", "w6 w7 [w11] [w8] [</s>]"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "w6", "chosen": "w7"}, "needs the columns 'chosen' and 'rejected'"),
        ({"chosen": "w6", "rejected": "x7"}, "do not start alike"),
        ({"chosen": reply("w6"), "rejected": reply("w7")}, "two answers and no prompt"),
        ({"chosen": chat("w6", "w7"), "rejected": chat("w8", "w7")}, "part at message 1"),
        ({"prompt": "w6", "chosen": [3], "rejected": "w7"}, "chosen must be text or a list"),
        ({"videos": ["a.mp4"], **WHOLE}, "'videos' holds media"),
        ({"instruction": "w6", "question": "w7", "chosen": "w8", "rejected": "w9"}, "prompt_key"),
    ],
)
def test_a_row_that_is_no_pair_is_named(config, tmp_path, row, message):
    with pytest.raises(InputError, match=f"pairs.jsonl:1: .*{message}"):
        read(config, write_rows(tmp_path / "pairs.jsonl", row))


def test_a_text_model_refuses_a_pair_with_an_image(config, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    pairs = write_rows(tmp_path / "pairs.jsonl", {"images": ["a.png"], **WHOLE})
    flags = "--set", f"data.prompts={pairs}", "--out", tmp_path / "out"
    status, _, error = command("train", config, *flags)
    assert status == 2
    assert "pairs.jsonl:1: it has an image, and the model takes only text" in error


def test_equal_and_empty_sides_are_counted_in_every_form(config, tmp_path):
    rows = [
        {"chosen": chat("w6", "w7"), "rejected": chat("w6", "w7")},
        {"chosen": HH + " w9", "rejected": HH + " w9"},
        {"chosen": "w6 w7", "rejected": "w6 w7"},
        {"chosen": chat("w6", "w7"), "rejected": chat("w6")},
        {"chosen": chat("w6", " "), "rejected": chat("w6", "w7")},
        {"chosen": HH, "rejected": HH + " w9"},
        {"chosen": None, "rejected": "w6 w7"},
        WHOLE,
        {
            "prompt": "w6",
            "chosen": [reply("w7")[0] | {"reasoning_content": "w8"}],
            "rejected": [reply("w7")[0] | {"reasoning_content": "w9"}],
        },
    ]
    kept, note = usable(read(config, write_rows(tmp_path / "p.jsonl", *rows)), load_config(config))
    assert list(kept) == [7, 8]
    assert "7 of 9 pairs: 3 with equal sides" in note
    assert f"4 with an empty side ({tmp_path}/p.jsonl:4, " in note


def test_a_label_is_a_yes_or_a_no(config, tmp_path):
    (path := tmp_path / "rows.csv").write_text(
        "prompt,completion,label\nw6,w7,TRUE\nw6,w8,no\nw6,w9,0\nw6,w9,maybe\n"
    )
    *rows, unclear = read_prompts(path, whole=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.parent / "model")
    reader = Labelled(Chat(tokenizer, max_length=99), frozenset({2}), None)
    assert [reader.samples(row)[0].reward for row in rows] == [1, 0, 0]
    assert marked(config, Labelled, rows[1]) == ["w3 w6 </s> w5 w4 [w8] [</s>]"]
    with pytest.raises(InputError, match=r"rows\.csv:5: the label must be .* 'maybe'"):
        reader.samples(unclear)


def test_kto_takes_no_rollout_without_a_reward_for_a_no(config, tmp_path, capsys):
    row = {"tokens": [3, 6, 7], "response_length": 1}
    path = write_rows(tmp_path / "rows.jsonl", row | {"reward": 1}, row | {"label": True})
    flags = ["--model", config.parent / "model", "--algorithm", "kto", "--out", tmp_path / "out"]
    assert main(["step", "--rollouts", *map(str, [path, *flags])]) == 2
    assert "rows.jsonl:2: the row lacks 'reward'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["dpo", *(pytest.param(x, marks=pytest.mark.slow) for x in ("kto", "reward_model"))]
)
def test_a_run_learns_its_pairs_and_resumes_to_the_bit(config, tmp_path, name):
    flags = ["--algorithm", name]
    if name == "kto":
        rows = [
            {"prompt": f"w{n}", "completion": f"w{6 + n % 2}", "label": n % 2} for n in range(6, 11)
        ]
        path = str(write_rows(tmp_path / "rows.jsonl", *rows))
        flags += settings(data__prompts=path, data__eval_prompts=path, lora__rank=2)
    printed = train(config, tmp_path / "whole", *flags)
    train(config, tmp_path / "cut", *flags, "--steps", 2)
    train(config, tmp_path / "cut", *flags, "--resume", "--dp", 2, ranks=2)
    assert model_bytes(tmp_path / "cut") == model_bytes(tmp_path / "whole")
    first, *_, last = read_metrics(tmp_path / "whole")
    assert last == read_metrics(tmp_path / "cut")[-1]
    assert first["eval_accuracy_before"] == 0.5
    assert last["eval_accuracy"] == 1
    assert last["eval_margin"] > 0
    if name != "kto":
        assert "left out 2 of 5 pairs: 1 with equal sides" in printed
        assert read_lines(tmp_path / "whole/samples.jsonl")[0]["rejected"] == "w8"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A classifier with its own size, ids and template."""
    folder = tmp_path_factory.mktemp("judge")
    base = make_model(tmp_path_factory.mktemp("base"), "llama", vocab_size=40, num_hidden_layers=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    model.save_pretrained(folder)
    add_tokenizer(folder, 40)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}w30 {{ m.content }} w31 </s> {% endfor %}"
    )
    return folder


def test_a_reward_model_gives_the_scores_of_transformers_beside_other_rewards(
    config, judge, tmp_path
):
    flags = settings(data__reward_model=str(judge), data__reward_model_weight=0.5)
    train(config.with_name("run.toml"), tmp_path, *flags, "--steps", 1, "--tp", 2, ranks=2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(judge)
    rows = read_lines(tmp_path / "samples.jsonl")
    for row in rows:
        messages = chat(row["prompt"], row["response"])
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
        score = model(ids["input_ids"]).logits.item()
        assert row["rewards"]["reward_model"] == pytest.approx(score, abs=1e-5)
        assert row["reward"] == pytest.approx(row["rewards"]["echoes"] + score / 2, abs=1e-5)
    assert len({row["rewards"]["reward_model"] for row in rows}) > 4


def test_a_reward_model_scores_the_rows_that_a_function_in_trls_form_passes_over(
    config, judge, tmp_path
):
    code = "def none(completions, **columns):\n    return [None] * len(completions)\n"
    (tmp_path / "passes.py").write_text(code)
    flags = settings(
        data__reward_model=str(judge),
        data__reward=f"{tmp_path}/passes.py:none",
        data__reward_weights=[2],
    )
    train(config.with_name("run.toml"), tmp_path / "run", *flags, "--steps", 1)
    for row in read_lines(tmp_path / "run/samples.jsonl"):
        assert isinstance(row["reward"], float)
        assert row["rewards"] == {"none": None, "reward_model": row["reward"]}


def test_an_answer_that_is_too_long_for_the_reward_model_is_never_cut(config, judge, tmp_path):
    short = shutil.copytree(judge, tmp_path / "short")
    own = json.loads((short / "config.json").read_text())
    own |= {"max_position_embeddings": 11, "rope_parameters": None}  # three words of an answer
    (short / "config.json").write_text(json.dumps(own))
    path = config.with_name("alone.toml")
    path.write_text(
        config.with_name("run.toml").read_text().replace(', reward = "rewards.py:echoes"', "")
    )
    flags = [*settings(data__reward_model=str(short)), "--steps", 1]
    status, _, error = command("train", path, "--out", tmp_path / "stops", *flags)
    assert status
    assert "12 tokens, and data.reward_model reads at most 11" in error
    train(path, tmp_path / "skips", *flags, *settings(data__on_reward_error="skip"))
    rows = read_lines(tmp_path / "skips/samples.jsonl")
    is_long = [len(row["response"].split()) > 3 for row in rows]
    assert [row["reward"] is None for row in rows] == is_long
    assert any(is_long)


@pytest.mark.slow
def test_a_run_saves_its_critic_and_another_starts_from_it(config, tmp_path):
    path = config.with_name("run.toml")
    flags = ["--algorithm", "ppo", "--steps", 1, *settings(algorithm__save_critic=True)]
    train(path, tmp_path / "first", *flags)
    saved = tmp_path / "first/critic"
    frozen = settings(critic_model=str(saved), optimizer__critic_lr=0.0)
    train(path, tmp_path / "second", *flags, *frozen)
    load = transformers.AutoModelForTokenClassification.from_pretrained
    first, second = load(saved), load(tmp_path / "second/critic")
    assert first.score.weight.any()
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)
