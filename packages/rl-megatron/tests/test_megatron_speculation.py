"""Drafts, overlapping stages and a small cache, on real models: none may change an answer."""

import asyncio
import dataclasses
import signal
import sys
from unittest import mock

import openai
import pytest
import torch.distributed as dist
from megatron_fixtures import (
    add_tokenizer,
    interruptible,
    layout_id,
    make_config,
    make_model,
    model_bytes,
    on_ranks,
    read_metrics,
    slow,
    train,
)
from megatron_hybrids import make_hybrid
from megatron_server import read_lines, settings, write_run
from transformers import AutoTokenizer

from rl_megatron import Learner, Request
from rl_megatron._dist.agree import from_all
from rl_megatron._generate.event_loop import EventLoop

WORDS = 14
PASSAGE = [3 + at * at % 11 for at in range(40)]
REQUESTS = [
    Request(PASSAGE, [0, 1], 50, 0, 1),
    Request(PASSAGE[:21], [2, 3], 45, 0.1, 0.9),
    Request([7, 8], [4], 60, 0.15, 1, top_k=3, stop=["w9 w9 w9 w9 w9 w9", "w4 w13"]),
]


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    """With few ids and a low temperature, its answers repeat themselves for a while."""
    shape = {"vocab_size": WORDS, "num_hidden_layers": 2, "eos_token_id": None}
    folder = make_model(tmp_path_factory.mktemp("looping"), "llama", **shape)
    add_tokenizer(folder, WORDS)
    return folder


def make_engine(learner, **sampling):
    from rl_megatron._config import Sampling
    from rl_megatron._generate.engine import Engine

    network = learner._network
    tokenizer = AutoTokenizer.from_pretrained(network.spec.folder, eos_token=None)
    return Engine(network, Sampling(**sampling), tokenizer)


def as_dicts(groups):
    return [
        dataclasses.asdict(x) | {"kept_ids": x.kept_ids and list(x.kept_ids)}
        for group in groups
        for x in group
    ]


def draw_each_way(config, ways):
    learner, found = Learner(config, frozen=True), []
    for sampling in ways:
        engine = make_engine(learner, **sampling)
        answers = as_dicts(engine.sample(REQUESTS, 0))
        found.append((answers, dict(engine.counts), engine.take_metrics()))
    return found


@pytest.fixture(scope="module")
def without_drafts(looping):
    config = make_config(looping, exact=True)
    ((plain,),) = on_ranks(draw_each_way, config, [{"speculate": False}])
    return plain


@pytest.mark.parametrize(
    "layout", [{}, {"pp": 2}, slow({"tp": 2, "pp": 2}), slow({"tp": 2, "dp": 2})], ids=layout_id
)
def test_drafts_change_no_bit(looping, without_drafts, layout):
    expected, plain_counts, no_metric = without_drafts
    assert no_metric == {}
    config = make_config(looping, layout, exact=True)
    for (answers, counts, metrics), again in on_ranks(draw_each_way, config, [{}, {}]):
        assert answers == expected
        assert 0 < metrics["drafts_kept"] < 1
        assert again == (answers, counts, metrics)
        if not layout:
            assert counts["steps"] < plain_counts["steps"]
            assert metrics["drafts_kept"] == counts["kept"] / counts["drafted"]


def test_stages_serve_callers_that_come_late_or_give_up(looping, without_drafts):
    def run(config):
        engine = make_engine(Learner(config, frozen=True), batch_size=2)

        async def call():
            async with engine.serving(0):
                unwanted = asyncio.ensure_future(engine.generate(REQUESTS[0]))
                while engine.counts["steps"] < 3 + dist.get_rank():
                    await asyncio.sleep(0)
                unwanted.cancel()
                groups = [await engine.generate(request) for request in REQUESTS]
            return as_dicts(groups)

        return [EventLoop().run(call()) for _ in range(2)]

    for found in on_ranks(run, make_config(looping, {"pp": 2}, exact=True)):
        for answers in found:
            assert answers == without_drafts[0]


def test_a_run_logs_drafts_kept_and_is_the_run_without_drafts(tmp_path):
    config = write_run(tmp_path)
    flags = ["--exact", *settings(steps=1, temperature=0.1, sampling__max_new_tokens=40)]
    train(config, tmp_path / "with", *flags)
    train(config, tmp_path / "without", *flags, *settings(sampling__speculate=False))
    (drafting,), (plain,) = (
        read_lines(tmp_path / x / "metrics.jsonl") for x in ("with", "without")
    )
    assert 0 < drafting["drafts_kept"] <= 1
    assert "drafts_kept" not in plain
    assert read_metrics(tmp_path / "with") == read_metrics(tmp_path / "without")
    assert model_bytes(tmp_path / "with") == model_bytes(tmp_path / "without")


def test_serve_refuses_a_prompt_that_its_cache_cannot_hold_and_goes_on(looping, tmp_path):
    folder = make_model(tmp_path, "llama", vocab_size=WORDS, num_hidden_layers=2)
    template = "{% for m in messages %}{{ m.content }} </s> {% endfor %}<s> "
    AutoTokenizer.from_pretrained(looping, chat_template=template).save_pretrained(folder)
    two_pages = 2.5 * (2 * 16 * 2 * 4 * 6 * 4) / 2**30
    flags = settings(sampling__cache_gib=two_pages, sampling__max_new_tokens=200)
    arguments = [sys.executable, "-m", "rl_megatron", "serve", folder, "--port", "0", *flags]
    with interruptible(arguments) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("serving")).split()[-1]
            with openai.OpenAI(base_url=url, api_key="any", max_retries=0) as client:

                def ask(words):
                    messages = [{"role": "user", "content": " ".join(["w5"] * words)}]
                    return client.chat.completions.create(model="policy", messages=messages)

                with pytest.raises(openai.BadRequestError, match="context length is 33 tokens"):
                    ask(40)
                assert 32 <= ask(29).usage.total_tokens <= 33
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 130


def draw_with_states(config):
    from rl_megatron._generate.runner import ModelRunner, page_bytes, state_bytes

    learner = Learner(config, frozen=True)
    # Pipeline stages differ in their layers, and must all pass the same setting.
    sizes = from_all((page_bytes(learner._network), state_bytes(learner._network)))
    tight = max(2 * max(4 * state, 7 * page) for page, state in sizes) / 2**30
    found = []
    for sampling in ({"speculate": False}, {}, {"cache_gib": tight}):
        engine = make_engine(learner, **sampling)
        steps, run = [], ModelRunner.run

        async def two_turns(engine=engine, steps=steps):
            async with engine.serving(0):
                groups = await asyncio.gather(*map(engine.generate, REQUESTS))
                steps.clear()
                history = [*REQUESTS[2].prompt, *groups[2][0].tokens, 5, 6]
                groups.append(await engine.generate(Request(history, [0], 3, 1, 1)))
            return as_dicts(groups)

        def noted(self, step, steps=steps, run=run):
            steps.append(len(step.tokens))
            return run(self, step)

        with mock.patch.object(ModelRunner, "run", noted):
            answers = EventLoop().run(two_turns())
        found.append((answers, dict(engine.counts), max(steps)))
    return found


@pytest.mark.parametrize(
    ("name", "layout"), [("qwen3_5_text", {}), slow("nemotron_h", {"pp": 2})], ids=layout_id
)
def test_recurrent_states_give_the_same_bits_with_drafts_and_in_a_small_cache(
    tmp_path, name, layout
):
    add_tokenizer(make_hybrid(tmp_path, name, vocab_size=WORDS, eos_token_id=None), WORDS)
    config = make_config(tmp_path, layout, exact=True)
    found = on_ranks(draw_with_states, config)
    for plain, drafting, tight in found:
        assert drafting[0] == tight[0] == plain[0]
        assert 0 < drafting[1]["kept"] < drafting[1]["drafted"]
        assert tight[1]["steps"] > drafting[1]["steps"]
    # The second turn computes the last drawn token, and the two new ones. Stages end their first
    # turns at different steps, so a rank may find those three in the cache from another's.
    assert max(plain[2] for plain, _, _ in found) == 3
