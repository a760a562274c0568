"""The files and settings of the page on extending, used together in a real run."""

import json
import re

import pytest
from doc_pages import blocks

from rl_testing import run_ranks

PRELOAD = ("rl_megatron._commands.preload", "transformers.models.llama.modeling_llama")


def train_with_the_page_s_files(folder):
    from tiny_inputs import write_model

    from rl_megatron import load_config, train

    write_model(model := folder / "ministral", "ministral", head_dim=8)
    (folder / "prompts.jsonl").write_text('{"prompt": "5 6"}\n')
    settings = {"model": str(model), "out": str(folder / "out"), "steps": 2}
    settings |= {"data.prompts": str(folder / "prompts.jsonl"), "sampling.max_new_tokens": 2}
    config = load_config(folder / "run.toml", settings)
    return train(config, reward=lambda response: sum(response.encode()) % 2)


def test_a_loss_an_advantage_a_family_and_a_logger_are_each_one_file(tmp_path):
    page = [block for block in blocks("python") + blocks("toml") if block.page.stem == "extending"]
    for block in page:
        if named := re.match(r"# (\w+\.py)\n", block.text):
            (tmp_path / named[1]).write_text(block.text)
    (tmp_path / "run.toml").write_text(page[-1].text)
    (history,) = run_ranks(train_with_the_page_s_files, 1, args=(tmp_path,), preload=PRELOAD)
    assert 0 < history[0]["unlikely_tokens"] <= 1
    lines = (tmp_path / "out/samples.jsonl").read_text().splitlines()
    advantages = {json.loads(line)["advantage"] for line in lines}
    assert {0} < advantages <= {-1, 0, 1}  # of rewards that are 0 or 1, less their median
    rows = (tmp_path / "out/rewards.csv").read_text().splitlines()
    assert rows == [f"{row['step']},{row['reward']},64" for row in history]


def distill_from_hints(folder):
    import torch
    from tiny_inputs import write_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from rl_megatron import load_config, train

    words = ("?", "<s>", "</s>", "is", *"0123")
    write_model(model := folder / "model", words=words, num_hidden_layers=2, initializer_range=0.3)
    rows = [{"prompt": f"{n} {n + 1}", "hint": f"{n + 2}"} for n in range(2)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(out, steps, **options):
        settings = {"out": str(folder / out), "steps": steps}
        return train(load_config(folder / "run.toml", settings), **options)

    history = run("whole", 12)
    run("broken", 5)
    resumed = run("broken", 12, resume=True)

    # The first step's metric again, from its saved rollouts and `transformers`.
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model)

    def log_probs(prompt, sample):
        response = sample["tokens"][-sample["response_length"] :]
        logits = network(torch.tensor([tokenizer.encode(prompt) + response])).logits[0]
        table = logits[-len(response) - 1 : -1, : sample["rollout_vocab_size"]].log_softmax(1)
        return table[range(len(response)), response]

    gaps = []
    for line in (folder / "whole/rollouts/step-000001.jsonl").read_text().splitlines():
        sample = json.loads(line)
        prompt, hint = sample["extra"]["prompt"], sample["extra"]["hint"]
        gaps.append(log_probs(prompt, sample) - log_probs(f"{prompt} is {hint}", sample))
    return history, resumed, torch.cat(gaps).mean().item()


HINTED_RUN = """
model = "model"
exact = true
save_rollouts = true
optimizer.lr = 3e-3
algorithm = { name = "hinted.py:SelfDistill", hinted_prompt = "{prompt} is {hint}" }
data = { prompts = "prompts.jsonl", chat_template = false }
sampling = { prompts_per_step = 2, group_size = 64, max_new_tokens = 1 }
"""


def test_self_distillation_takes_under_40_lines_learns_and_resumes(tmp_path):
    (source,) = (block.text for block in blocks("python") if block.text.startswith("# hinted.py"))
    assert len(source.splitlines()) < 40
    (tmp_path / "hinted.py").write_text(source)
    (tmp_path / "run.toml").write_text(HINTED_RUN)
    ((history, resumed, gap),) = run_ranks(
        distill_from_hints, 1, args=(tmp_path,), preload=PRELOAD, timeout=240
    )
    assert history[0]["hint_kl"] == pytest.approx(gap, abs=1e-5)
    assert max(row["hint_kl"] for row in history[-3:]) < gap / 2
    assert resumed[-1]["weights_digest"] == history[-1]["weights_digest"]
