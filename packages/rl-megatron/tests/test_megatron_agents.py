"""An agent on OpenAI's client through `train` and `serve`, on a model with a dozen words."""

import json
import re
import signal
import sys

import openai
import pytest
from megatron_fixtures import command, interruptible, model_bytes, read_metrics, train
from megatron_server import Server, read_lines, settings, write_run
from transformers import AutoModelForCausalLM, AutoTokenizer

TEMPLATE = (
    "{% for m in messages %}{{ '<s> ' if m.role == 'assistant' }}{{ m.content }} </s> "
    "{% endfor %}<s> "
)
AGENT = """
import asyncio, random
import openai

async def run(prompt, label, base_url, api_key, model):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(*messages):
            await asyncio.sleep(random.SystemRandom().random() / 20)
            result = await client.chat.completions.create(
                model=model, messages=messages, temperature=0, stop="w9"
            )
            return result.choices[0].message

        def user(text):
            return {"role": "user", "content": text}

        plan = await ask(user(prompt))
        reports = await asyncio.gather(*(ask(user(f"{w} {plan.content}")) for w in ("w4", "w5")))
        last = await ask(user(prompt), plan, user(" ".join(one.content for one in reports)))
    return last.content
"""
COMMAND = """
import json, os, sys, urllib.request
body = json.dumps({"input": json.load(sys.stdin)["prompt"]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/responses", body, headers)
print(json.dumps(json.load(urllib.request.urlopen(request))["output"][0]["content"][0]["text"]))
"""
EXACT = ["--exact", *settings(eval_every=1, sampling__lag=1, data__date="2024-03-09")]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    config = write_run(folder)
    model = folder / "model"
    AutoTokenizer.from_pretrained(model, chat_template=TEMPLATE).save_pretrained(model)
    (folder / "agent.py").write_text(AGENT)
    (folder / "command.py").write_text(COMMAND)
    (folder / "held_out.jsonl").write_text('{"prompt": "w4 w5", "label": "w5"}\n')
    text = config.read_text()
    own = f'data = {{ agent_command = [{json.dumps(sys.executable)}, "command.py"], '
    (folder / "command.toml").write_text(text.replace("data = { ", own))
    own = 'data = { agent = "agent.py:run", eval_prompts = "held_out.jsonl", '
    config.write_text(text.replace("data = { ", own))
    return config


@pytest.fixture(scope="module")
def whole(config):
    printed = train(config, out := config.parent / "whole", *EXACT)
    return out, printed


def test_an_agents_calls_are_trained_as_they_were_sampled(whole):
    out, printed = whole
    first = read_metrics(out)[0]
    assert first["sampler_gap"] == 0 < first["grad_norm"]
    assert (first["turns"], "eval_reward" in first) == (4, True)
    assert printed.count("temperature") == 1
    written = b"".join(path.read_bytes() for path in out.rglob("*.*") if path.is_file())
    assert not re.search(rb"sk-[0-9a-f]{48}", written + printed.encode())


def test_the_console_shows_an_agents_reply_and_no_branchs_prompt(whole):
    out, printed = whole
    rows = read_lines(out / "samples.jsonl")
    assert min(row["branches"] for row in rows) == 3  # a stop string may part one more
    shown = [line for line in printed.splitlines() if "(reward " in line]
    assert shown
    for line in shown:
        found = re.search(r"'([^']*)' \(reward \S+, \d branches", line)
        assert found[1] in {row["response"] for row in rows}
        assert line.count(" -> ") <= 1


def test_an_exact_run_depends_on_neither_the_order_of_calls_nor_the_layout(config, whole, tmp_path):
    train(config, tmp_path, *EXACT, "--steps", 1, "--dp", 2, ranks=2)
    train(config, tmp_path, *EXACT, "--resume", "--tp", 2, ranks=2)
    assert model_bytes(tmp_path) == model_bytes(whole[0])
    for name in "samples.jsonl", "eval_samples.jsonl":
        assert read_lines(tmp_path / name) == read_lines(whole[0] / name)


def test_an_agent_draws_from_servers_while_the_ranks_train(config, tmp_path):
    with Server(config.parent / "model") as server:
        flags = settings(sampling__engine="vllm", sampling__urls=[server.url], sampling__lag=1)
        train(config, tmp_path, *flags, "--steps", 2)
    metrics = read_metrics(tmp_path)
    assert metrics[0]["sampler_gap"] < 1e-4
    assert [row["turns"] == 4 and row["grad_norm"] > 0 for row in metrics] == [True] * 2


def test_a_command_is_trained(config, tmp_path):
    train(config.with_name("command.toml"), tmp_path, "--steps", 1)
    [row] = read_metrics(tmp_path)
    assert row["sampler_gap"] < 1e-4 < row["grad_norm"]


def test_serve_answers_with_the_runs_last_weights(whole):
    model = whole[0] / "hf"
    tokenizer = AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": "w3 w7"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    flags = ["--port", "0", "--tp", "2", *settings(sampling__top_k=1)]
    arguments = [sys.executable, "-m", "rl_megatron", "serve", whole[0], *flags]
    with interruptible(arguments) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("serving")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="any") as client:
                served = client.responses.create(model="policy", input=messages).output_text
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 130
    ids = AutoModelForCausalLM.from_pretrained(model).generate(
        prompt["input_ids"], max_new_tokens=4, do_sample=False, eos_token_id=tokenizer.eos_token_id
    )
    assert served == tokenizer.decode(
        ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True
    )


def test_serve_needs_a_key_beyond_loopback(config):
    status, _, error = command("serve", config.parent / "model", "--host", "not loopback")
    assert (status, "needs a key" in error) == (2, True)
