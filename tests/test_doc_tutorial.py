"""The tutorial, followed from top to bottom."""

import json
import os
import re
import shutil

import pytest
from doc_pages import TUTORIAL, blocks, commands
from workspace import ROOT

from rl_testing import run_ranks

EXAMPLE = ROOT / "examples/tutorial"
PRELOAD = ("rl_megatron._commands.preload", "transformers.models.llama.modeling_llama")


def shown(language):
    found = [block.text for block in blocks(language) if block.page == TUTORIAL]
    assert found
    return found


def test_the_page_shows_the_example_s_files():
    assert shown("toml") == [(EXAMPLE / "run.toml").read_text()]
    assert shown("python")[0] == "# reward.py\n" + (EXAMPLE / "reward.py").read_text()
    (rows,) = shown("json")
    assert set(rows.splitlines()) <= set((EXAMPLE / "train.jsonl").read_text().splitlines())


def follow_the_page(folder, is_tiny):
    from tiny_inputs import write_model

    from rl_megatron.cli import main

    os.chdir(folder)
    if is_tiny:
        template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        words = ("?", "<s>", "</s>", *"0123")
        write_model("tiny", words=words, chat_template=template, num_hidden_layers=1)
        settings = (folder / "run.toml").read_text()
        settings = re.sub(r"(?m)^model = .*", 'model = "tiny"', settings)
        (folder / "run.toml").write_text(re.sub(r"(?m)^steps = .*", "steps = 1", settings))
    for script in shown("sh"):
        for name, *arguments in commands(script):
            if name == "rl-megatron":
                assert main(arguments) == 0, arguments
    exec(shown("python")[1], {})


def test_its_commands_run_on_a_tiny_model(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run_ranks(follow_the_page, 1, args=(tmp_path, True), preload=PRELOAD, timeout=300)
    answers = (tmp_path / "runs/orders-eval/eval_samples.jsonl").read_text().splitlines()
    assert len(answers) == 32 * 8
    assert {json.loads(row)["file"].rpartition("/")[2] for row in answers} == {"held_out.jsonl"}
    assert (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_the_real_model_prints_what_the_page_shows(tmp_path, capfd):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run_ranks(follow_the_page, 1, args=(tmp_path, False), preload=PRELOAD, timeout=1800)
    printed = capfd.readouterr().out
    # The page leaves out lines, and the memory and times at the end of a line, as "...".
    lines = [line.removesuffix("...") for text in shown("text") for line in text.splitlines()]
    assert [line for line in lines if line not in printed] == []
