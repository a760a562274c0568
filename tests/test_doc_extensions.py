"""The files and settings of the page on extending, used together in a real run."""

import re

import pytest
from doc_pages import blocks

from rl_testing import run_ranks


def train_with_the_page_s_files(folder):
    from tiny_inputs import write_model

    from rl_megatron import load_config, train

    write_model(model := folder / "ministral", "ministral", head_dim=8)
    (folder / "prompts.jsonl").write_text('{"prompt": "5 6"}\n')
    settings = {"model": str(model), "out": str(folder / "out"), "steps": 2}
    settings |= {"data.prompts": str(folder / "prompts.jsonl"), "sampling.max_new_tokens": 2}
    config = load_config(folder / "run.toml", settings)
    return train(config, reward=lambda response: sum(response.encode()) % 2)


def test_a_loss_a_family_and_a_logger_are_each_one_file(tmp_path):
    page = [block for block in blocks("python") + blocks("toml") if block.page.stem == "extending"]
    for block in page:
        if named := re.match(r"# (\w+\.py)\n", block.text):
            (tmp_path / named[1]).write_text(block.text)
    (tmp_path / "run.toml").write_text(page[-1].text)
    preload = ("rl_megatron._commands.preload", "transformers.models.llama.modeling_llama")
    (history,) = run_ranks(train_with_the_page_s_files, 1, args=(tmp_path,), preload=preload)
    # The clipped loss would be 0 here: every ratio is 1, and a group's advantages add up to 0.
    assert history[0]["loss"] != pytest.approx(0, abs=1e-4)
    rows = (tmp_path / "out/rewards.csv").read_text().splitlines()
    assert rows == [f"{row['step']},{row['reward']},64" for row in history]
