"""Answers, the checks of a server's settings, and bad input."""

import asyncio
import subprocess
import sys
import traceback

import clients_fake as fake
import numpy as np
import pytest
from aiohttp import web

from rl_clients import Client, Probe, ServerError

both = pytest.mark.parametrize("engine", fake.ENGINES)
PROMPT = [3, 4, 5]


@both
async def test_log_probabilities_are_after_temperature_and_seeds_repeat(engine):
    async with Client(engine, (await fake.start(engine)).url) as client:
        draws = [(seed, 0.7) for seed in (-1, 2**64 - 2, np.int64(5), -1)] + [(0, 0)]
        answers = await asyncio.gather(
            *(client.generate(PROMPT, seed=s, max_new_tokens=9, temperature=t) for s, t in draws)
        )
    assert answers[0] == answers[3]
    assert len({tuple(answer.tokens) for answer in answers}) == 4
    for answer, (_, temperature) in zip(answers, draws, strict=True):
        assert (answer.version, answer.kept_ids, answer.routed_experts) == (None, None, None)
        expected = fake.scores(fake.weights(0), PROMPT, answer.tokens, temperature or 1)
        assert answer.log_probs == pytest.approx(expected)


@both
async def test_each_reason_for_stopping(engine):
    async with Client(engine, (await fake.start(engine)).url) as client:

        async def draw(prompt=PROMPT, **options):
            answer = await client.generate(prompt, **{"seed": 3, "max_new_tokens": 4} | options)
            return answer.tokens, answer.stop_reason

        tokens, reason = await draw(np.array(PROMPT))
        assert (len(tokens), reason) == (4, "length")
        assert await draw(stop=f"w{tokens[0]} w{tokens[1]}") == (tokens[:2], "stop")
        assert await draw(end_ids=tokens[:1]) == (tokens[:1], "end")
        tokens, reason = await draw(max_new_tokens=1000)
        assert (tokens[-1], reason) == (fake.END, "end")
        tokens, reason = await draw([5] * (fake.CONTEXT - 2), max_new_tokens=1000)
        assert (len(tokens), reason) == (2, "length")
        with pytest.raises(ServerError, match=r"status 400.*bad prompt"):
            await draw([5] * 100)
        with pytest.raises(ServerError, match=r"status 400|with 16 tokens, so no id 16"):
            await draw([fake.VOCABULARY])
        assert (await draw())[1] == "length"  # A refused request costs no server.


@both
async def test_log_probabilities_are_over_the_kept_ids(engine):
    server = await fake.start(engine, return_sampling_mask=True)
    async with Client(engine, server.url) as client:
        options = {"seed": 1, "max_new_tokens": 9, "top_k": 6, "top_p": 0.6}
        answer = await client.generate(PROMPT, temperature=0.5, **options)
        greedy = await client.generate(PROMPT, temperature=0, **options)
    assert 1 <= min(map(len, answer.kept_ids)) < max(map(len, answer.kept_ids)) <= 6
    expected = fake.scores(fake.weights(0), PROMPT, answer.tokens, 0.5, answer.kept_ids)
    assert answer.log_probs == pytest.approx(expected)
    assert greedy.tokens[0] == answer.kept_ids[0][0]
    expected = fake.scores(fake.weights(0), PROMPT, greedy.tokens, 1, greedy.kept_ids)
    assert greedy.log_probs == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "options", "text"),
    [
        ({}, {"top_k": 5}, "Start it with --return-sampling-mask"),
        ({"return_sampling_mask": True}, {}, "needs a top_k"),
        ({"skip_tokenizer_init": True}, {"stop": ["w1"]}, "has no tokenizer"),
    ],
)
async def test_what_vllm_would_leave_out_is_refused(settings, options, text):
    async with Client("vllm", (await fake.start("vllm", **settings)).url) as client:
        with pytest.raises(ServerError, match=text):
            await client.generate(PROMPT, seed=0, max_new_tokens=1, **options)


@both
@pytest.mark.parametrize("top_k", [fake.VOCABULARY, 1024, 10_000])
async def test_a_top_k_above_the_vocabulary_keeps_every_id(engine, top_k):
    server = await fake.start(engine, return_sampling_mask=True)
    async with Client(engine, server.url) as client:
        answer = await client.generate(PROMPT, seed=1, max_new_tokens=4, top_k=top_k)
    assert {tuple(sorted(ids)) for ids in answer.kept_ids} == {tuple(range(fake.VOCABULARY))}
    assert answer.log_probs == pytest.approx(fake.scores(fake.weights(0), PROMPT, answer.tokens))


@both
@pytest.mark.parametrize("broken", [float("nan"), -float("inf")])
async def test_an_answer_from_broken_logits_is_never_returned(engine, broken, monkeypatch):
    server = await fake.start(engine)
    async with Client(engine, server.url) as client:
        monkeypatch.setattr(fake, "scores", lambda *_: [-0.5, -0.5, broken, -0.5])
        with pytest.raises(ServerError, match=f"{server.url}.*not finite"):
            await client.generate(PROMPT, seed=3, max_new_tokens=4)


@pytest.mark.parametrize(
    ("engine", "setting", "flag"),
    [("vllm", "max_model_len", "--max-model-len"), ("sglang", "max_req_len", "--context-length")],
)
async def test_a_short_context_is_found_at_the_start_and_at_an_update(
    engine, setting, flag, tmp_path
):
    good, short = await fake.start(engine), await fake.start(engine, **{setting: 63})
    text = f"context of 63 tokens would cut answers short, since 64 are needed.*{flag}"
    with pytest.raises(ServerError, match=f"^{short.url}.*{text}"):
        await Client(engine, [good.url, short.url], context_length=64).__aenter__()
    async with Client(engine, good.url, context_length=64) as client:
        good.settings[setting] = 63
        with pytest.raises(ServerError, match=text):
            await client.load_weights(fake.saved(tmp_path / "1", 1), version=1)


async def test_an_answer_cut_by_a_limit_that_the_server_did_not_state_is_never_returned():
    server = await fake.start("vllm")
    async with Client("vllm", server.url) as client:
        server.settings["max_model_len"] = len(PROMPT) + 2
        with pytest.raises(ServerError, match="cut an answer short, at 2 of 4 tokens"):
            await client.generate(PROMPT, seed=3, max_new_tokens=4)


@pytest.mark.parametrize(("engine", "dtype"), [("vllm", "torch.bfloat16"), ("sglang", "auto")])
async def test_a_narrow_dtype_is_refused_where_float32_is_required(engine, dtype):
    wide, narrow = await fake.start(engine), await fake.start(engine, dtype=dtype)
    async with Client(engine, narrow.url), Client(engine, wide.url, require_float32=True):
        pass
    with pytest.raises(ServerError, match=f"^{narrow.url}.*{dtype}.*--dtype float32"):
        await Client(engine, [wide.url, narrow.url], require_float32=True).__aenter__()


@both
async def test_routed_experts_have_one_form(engine):
    server = await fake.start(engine)
    with pytest.raises(ServerError, match="need --enable-return-routed-experts"):
        await Client(engine, server.url, experts_per_token=2).__aenter__()
    server.settings["enable_return_routed_experts"] = True
    async with Client(engine, server.url, experts_per_token=2) as client:
        answer = await client.generate(PROMPT, seed=3, max_new_tokens=4)
    assert (answer.routed_experts.shape, answer.routed_experts.dtype) == ((6, 3, 2), np.int32)
    assert np.array_equal(answer.routed_experts, fake.routing(PROMPT + answer.tokens))
    async with Client(engine, server.url, experts_per_token=4) as client:
        with pytest.raises(ServerError, match="shape"):
            await client.generate(PROMPT, seed=3, max_new_tokens=4)


SPECULATES = {"speculative_algorithm": "EAGLE"}


@pytest.mark.parametrize(
    ("engine", "settings", "text"),
    [
        ("vllm", {"logprobs_mode": "raw_logprobs"}, "--logprobs-mode processed_logprobs"),
        ("vllm", {"logits_processors": ["a:B"]}, "--logits-processors"),
        ("vllm", {"watermark_config": {"key": 1}}, "watermark"),
        ("vllm", {"speculative_config": {"rejection_sample_method": "synthetic"}}, "synthetic"),
        ("sglang", {"preferred_sampling_params": {"min_p": 0.1}}, "--preferred-sampling-params"),
        ("sglang", {"allow_auto_truncate": True}, "--allow-auto-truncate"),
        ("sglang", {"enable_watermark": True}, "--enable-watermark"),
        ("sglang", SPECULATES, "ignores seeds"),
        ("sglang", SPECULATES | {"speculative_accept_threshold_acc": 0.9}, "threshold below 1"),
    ],
)
async def test_one_server_with_unsuitable_settings_is_named(engine, settings, text):
    good, bad = await fake.start(engine), await fake.start(engine, **settings)
    with pytest.raises(ServerError, match=f"^{bad.url} cannot be used for training: .*{text}"):
        await Client(engine, [good.url, bad.url]).__aenter__()


async def test_log_probabilities_from_before_temperature_are_found_by_sampling():
    server = await fake.start("sglang")
    server.original_log_probs = True
    with pytest.raises(ServerError, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
        await Client("sglang", server.url).__aenter__()


@pytest.mark.parametrize(
    ("engine", "other", "text"),
    [("vllm", "sglang", "VLLM_SERVER_DEV_MODE=1"), ("sglang", "vllm", "It must be SGLang")],
)
async def test_the_other_kind_of_server_is_named(engine, other, text):
    with pytest.raises(ServerError, match=f"status 404.*{text}"):
        await Client(engine, (await fake.start(other)).url).__aenter__()


def sglang_reply(tokens, log_probs):
    meta = {
        "finish_reason": {"type": "length"},
        "output_token_logprobs": [[value, 0, None] for value in log_probs],
        "weight_versions": [{"version": "default"}],
    }
    return {"output_ids": tokens, "meta_info": meta}


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ({"text": "hello"}, "unknown form.*output_ids"),
        ([], "unknown form"),
        (sglang_reply([1, 1], [-1.0]), "2 tokens and 1 log-probabilities"),
        (sglang_reply([], []), "0 tokens"),
        (sglang_reply([1], [None]), "not finite"),
        (sglang_reply([1], [float("nan")]), "not finite"),
    ],
)
async def test_a_malformed_answer_is_never_returned(reply, text):
    async def answer(request):
        return web.json_response(reply)

    server = await fake.start("sglang")
    async with Client("sglang", server.url) as client:
        server.faults["/generate"] = answer
        with pytest.raises(ServerError, match=f"{server.url}.*{text}"):
            await client.generate(PROMPT, seed=0, max_new_tokens=2)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"prompt": "Hello"}, TypeError, "prompt must be a sequence of token ids"),
        ({"prompt": [1.0]}, TypeError, "prompt must be a sequence of token ids"),
        ({"prompt": []}, ValueError, "prompt has no token"),
        ({"prompt": [1, -100]}, ValueError, "negative id -100"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens must be at least 1"),
        ({"temperature": float("nan")}, ValueError, "temperature must be positive"),
        ({"temperature": 0.001}, ValueError, "0 or at least 0.01"),
        ({"top_p": 1.5}, ValueError, "top_p must be at most 1"),
        ({"top_p": 0.9}, ValueError, "top_p needs a top_k"),
        ({"top_k": -1}, ValueError, "top_k must be at least 1"),
        ({"stop": [2]}, ValueError, "stop must hold strings"),
        ({}, RuntimeError, "not open"),
    ],
)
async def test_a_bad_request_is_named(options, error, text):
    client = Client("vllm", "http://127.0.0.1:1")
    with pytest.raises(error, match=text):
        await client.generate(**{"prompt": [1], "seed": 0, "max_new_tokens": 1} | options)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"engine": "tgi"}, "engine must be"),
        ({"urls": []}, "urls is empty"),
        ({"urls": ["127.0.0.1:8000"]}, "http://host:port"),
        ({"urls": ["http://127.0.0.1:99999"]}, "http://host:port"),
        ({"urls": ["http://127.0.0.1:1", "http://127.0.0.1:1/v1/"]}, "more than once"),
        ({"urls": ["http://me:secret@127.0.0.1"]}, "^an address must have no user[^@]*$"),
        ({"timeout": 0}, "timeout must be positive"),
        ({"context_length": 0}, "context_length must be at least 2"),
        ({"retries": -1}, "retries must be at least 0"),
        ({"max_concurrency": 0}, "max_concurrency must be at least 1"),
    ],
)
def test_a_bad_option_is_named(options, text):
    with pytest.raises(ValueError, match=text):
        Client(**{"engine": "vllm", "urls": ["http://127.0.0.1:1"]} | options)


@pytest.mark.parametrize(
    "form",
    [
        "http://me:{}@127.0.0.1:1",
        "me:{}@127.0.0.1:1",
        "http://me:a/{}@127.0.0.1:1",
        "http://me:{}%40127.0.0.1:1",
        "http://me:{}\uff20127.0.0.1:1",  # a full-width @
        "http://me:{}127.0.0.1:1",
        "http://127.0.0.1:1?password={}",
    ],
)
def test_a_password_in_an_address_is_never_shown(form):
    url = form.format(password := "hunter2")
    for arguments in [("vllm", url), ("vllm", [url, url]), ("vllm", [[url]]), (url, "vllm")]:
        with pytest.raises((TypeError, ValueError)) as caught:
            Client(*arguments)
        assert password not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (([1, 2], [-1, -1], 0.1), "it has 2 and 2"),
        (([1], [], 0.1), "two or more tokens"),
        (([1, 2], [float("nan")], 0.1), "not all finite"),
        (([1, 2], [-1], float("inf")), "tolerance must be positive and finite"),
    ],
)
def test_a_probe_that_could_not_fail_or_pass_is_refused(arguments, text):
    with pytest.raises(ValueError, match=text):
        Probe(*arguments)


def test_importing_needs_neither_torch_nor_numpy():
    code = "import sys, rl_clients; sys.exit(bool({'torch', 'numpy'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)
