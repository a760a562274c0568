"""Whole runs with pictures: episodes, demonstrations, checkpoints, kept rollouts and the report."""

import json
import pickle
import shutil
import signal
import socket
import sys

import openai
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from megatron_fixtures import command, interruptible, model_bytes, read_metrics, slow, train
from megatron_server import read_lines, settings
from megatron_vision import make_vision_model, png, their_inputs

from rl_envs import Episode, Image, Prompt
from rl_megatron import Sample
from rl_megatron._commands.report import write_report
from rl_megatron._data.images import on_this_rank, with_image_names

ENV = """
from PIL import Image

class Mirror:
    def step(self, response):
        shade = sum(response.encode()) % 256
        return Image.new("RGB", (30, 12), (shade, 0, 0)), shade / 256, False
"""
RUN = """
model = "./model"
steps = 3
exact = true
exact_chunk = 8
optimizer = { lr = 1e-2 }
"""
EPISODES = """
save_rollouts = true
eval_every = 3
data = { prompts = "rows.parquet", eval_prompts = "rows.parquet", env = "env.py:Mirror" }
sampling = { prompts_per_step = 2, group_size = 2, max_new_tokens = 4, max_turns = 2, lag = 1 }
"""
PICTURES = [png(at, 20 + 9 * at, 30) for at in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    make_vision_model(folder / "model", "qwen3_vl")
    rows = [
        {"prompt": "<image>What?", "images": [{"bytes": data}], "label": "it"}
        | {"chosen": "good", "rejected": "bad", "completion": "it", "liked": data != PICTURES[1]}
        for data in PICTURES
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    (folder / "env.py").write_text(ENV)
    (folder / "run.toml").write_text(RUN + EPISODES)
    (folder / "rows.toml").write_text(RUN + 'data = { prompts = "rows.parquet" }')
    return folder


@pytest.fixture(scope="module")
def whole(folder):
    train(folder / "run.toml", folder / "whole")
    return folder / "whole"


def test_a_run_resumed_at_another_layout_ends_as_the_unbroken_one(folder, whole, tmp_path):
    train(folder / "run.toml", tmp_path / "a", "--steps", 1, "--dp", 2, ranks=2)
    # Alone, the checkpoint must have the pictures of the episodes that were drawn ahead.
    shutil.move(tmp_path / "a/checkpoints/step-000001", tmp_path / "saved")
    shutil.rmtree(tmp_path / "a")
    train(folder / "run.toml", tmp_path / "b", "--resume", tmp_path / "saved", "--cp", 2, ranks=2)
    assert model_bytes(tmp_path / "b") == model_bytes(whole)
    assert read_lines(tmp_path / "b/samples.jsonl") == read_lines(whole / "samples.jsonl")[4:]
    first = read_metrics(whole)[0]
    assert (first["sampler_gap"], first["turns"]) == (0, 2)


def test_replay_makes_a_step_again(whole):
    status, printed, error = command("replay", whole, "--step", 2)
    assert status == 0, printed + error


@pytest.mark.parametrize(
    "changes",
    [
        {"sampling__lag": 0, "sampling__round_tokens": 3, "lora__rank": 2, "dtype": "bfloat16"},
        slow({"algorithm__name": "ppo", "sampling__top_p": 0.9}),
    ],
    ids=["partial-lora-bfloat16", "ppo-top_p"],
)
def test_other_features_keep_one_result_at_two_layouts(folder, tmp_path, changes):
    flags = settings(steps=2, **changes)
    train(folder / "run.toml", tmp_path / "a", *flags)
    train(folder / "run.toml", tmp_path / "b", *flags, "--tp", 2, ranks=2)
    assert model_bytes(tmp_path / "a") == model_bytes(tmp_path / "b")
    assert read_metrics(tmp_path / "a") == read_metrics(tmp_path / "b")
    assert read_metrics(tmp_path / "a")[0]["sampler_gap"] == 0


def test_a_trained_tower_is_resumed_and_never_silently_dropped(folder, tmp_path):
    flags = settings(exact=False, images__train_tower=True, sampling__lag=0)
    train(folder / "run.toml", tmp_path / "a", *flags, "--steps", 2)
    train(folder / "run.toml", tmp_path / "b", *flags, "--steps", 1)
    frozen = "--out", tmp_path / "b", "--resume", *settings(exact=False)
    status, _, error = command("train", folder / "run.toml", *frozen)
    assert status == 2
    assert "model.visual" in error
    train(folder / "run.toml", tmp_path / "b", *flags, "--steps", 2, "--resume")
    assert model_bytes(tmp_path / "a") == model_bytes(tmp_path / "b")
    assert read_metrics(tmp_path / "a")[1]["sampler_gap"] < 1e-4  # so no feature was stale


def test_kept_rollouts_bring_their_images(folder, whole, tmp_path):
    flags = ["--rollouts", whole / "rollouts/step-000001.jsonl", "--out", tmp_path, "--exact"]
    flags += settings(exact_chunk=8, optimizer__lr=1e-2)
    status, _, error = command("step", "--model", folder / "model", *flags)
    assert status == 0, error
    assert read_metrics(tmp_path)[0]["weights_digest"] == read_metrics(whole)[0]["weights_digest"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_shows_the_pictures(whole, tmp_path):
    from playwright.sync_api import sync_playwright

    row = read_lines(whole / "samples.jsonl")[0]
    assert row["prompt"][0]["images"][0] in {Image(data).digest for data in PICTURES}
    write_report([whole], tmp_path / "report.html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("body.ready img.picture", state="attached")
        decode = "all => Promise.all(all.map(x => x.decode().then(() => x.naturalHeight)))"
        assert set(page.eval_on_selector_all("img.picture", decode)) == {30, 12}


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "kto"])
def test_demonstrations_and_preferences_depend_on_their_pictures(folder, tmp_path, algorithm):
    flags = settings(algorithm__name=algorithm, sampling__prompts_per_step=3, steps=1)
    flags += settings(data__label_key="liked") if algorithm == "kto" else []
    train(folder / "rows.toml", tmp_path / "a", *flags, "--dp", 2, ranks=2)
    rows = pyarrow.parquet.read_table(folder / "rows.parquet").to_pylist()
    rows[0]["images"] = [{"bytes": png(9, 20, 30)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), other := tmp_path / "b.parquet")
    train(folder / "rows.toml", tmp_path / "b", *flags, *settings(data__prompts=str(other)))
    a, b = (read_metrics(tmp_path / name)[0]["grad_norm"] for name in "ab")
    assert 0 < a != b
    assert len(list((tmp_path / "a/images").glob("*.webp"))) == 3


@pytest.mark.slow
def test_serve_sees_a_picture_as_transformers_does(folder):
    arguments = [sys.executable, "-m", "rl_megatron", "serve", folder / "model", "--port", "0"]
    # A run with either of these refuses pictures, but serving uses neither.
    unused = settings(data__reward_model="./none", sampling__engine="vllm", sampling__servers=1)
    with interruptible([*arguments, *unused, *settings(sampling__top_k=1)]) as server:
        try:
            url = next(line for line in server.stdout if line.startswith("serving")).split()[-1]
            with openai.OpenAI(base_url=url, api_key="any") as client:
                served = [_ask(client, data) for data in PICTURES]
        finally:
            server.send_signal(signal.SIGINT)
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "model")
    reserved = [model.config.image_token_id, model.config.video_token_id]
    for data, text in zip(PICTURES, served, strict=True):
        inputs = their_inputs(processor, [Image(data).open(), "What?"])
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False, suppress_tokens=reserved)
        answer = ids[0, inputs["input_ids"].shape[1] :]
        assert text == processor.decode(answer, skip_special_tokens=True)
    assert len(set(served)) > 1


def _ask(client, picture):
    parts = [
        {"type": "image_url", "image_url": {"url": Image(picture).as_url()}},
        {"type": "text", "text": "What?"},
    ]
    messages = [{"role": "user", "content": parts}]
    reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=8)
    return reply.choices[0].message.content


def test_servers_are_refused_with_the_row_before_any_is_asked(folder, tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        flags = settings(sampling__engine="vllm", sampling__urls=[url])
        status, _, error = command("train", folder / "run.toml", "--out", tmp_path / "out", *flags)
    assert status == 2
    assert "rows.parquet:row 1: images cannot go to servers" in error


def test_what_goes_to_other_ranks_has_no_pixels():
    image = Image(PICTURES[0])
    messages = [{"role": "user", "content": "<image>", "images": [image]}]
    row = {"images": [PICTURES[0]], "level": 3}
    episode = with_image_names(Episode(Prompt(messages, None, row, row=row), messages))
    sent = pickle.dumps((Sample.unscored([1, 2], 1, None, on_this_rank([image])), episode))
    assert len(sent) < len(PICTURES[0])
    sample, episode = pickle.loads(sent)
    assert (sample.images[0].digest, sample.images[0].size) == (image.digest, (20, 30))
    assert json.dumps(episode.messages[0]["images"]) == f'["{image.digest}"]'
    assert episode.prompt.extra == {"level": 3}
