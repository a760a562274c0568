"""Several sources of prompts, the prompts that rest, and pass rates."""

import collections
import itertools
import json
import random
import re
import tomllib
from fractions import Fraction

import PIL.Image
import pytest
from megatron_fixtures import command, model_bytes, read_metrics, train
from megatron_server import read_lines, settings, write_run

from rl_envs import Prompt, read_prompts
from rl_megatron import InputError, load_config
from rl_megatron._config.files import dump_config
from rl_megatron._config.sources import source_configs
from rl_megatron._episodes.mix import Mix, deal, record_of
from rl_megatron._episodes.prompt_checks import read_sources
from rl_megatron._episodes.task import load_tasks
from rl_megatron._store.progress import Progress
from rl_megatron.cli import main

CONFIG = """
model = "model"
out = "unused"
steps = 4
eval_every = 2
exact = true
optimizer.lr = 3e-3
sampling = { prompts_per_step = 4, group_size = 4, max_new_tokens = 6 }

[data]
label_key = "word"

[data.sources.words]
prompts = "words/*.jsonl"
eval_prompts = "held.csv"
reward = "tasks.py:echoes"
weight = 3

[data.sources.games]
prompts = "games.jsonl"
eval_prompts = "games.jsonl"
env = "tasks.py:Game"
max_new_tokens = 2
max_turns = 2
"""
TASKS = """
def echoes(response, label):
    return float(label == "any" or label in response.split())

class Game:
    def step(self, response):
        return "w4", 10 + len(set(response.split()) & {"w5", "w6", "w7"}), False
"""


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = write_run(tmp_path_factory.mktemp("mix") / "a [copy]")
    folder = path.parent
    hard = [{"prompt": f"w3 w{n}", "word": f"w{n}", "data_source": "hard"} for n in (5, 6, 7)]
    easy = [{"prompt": f"w4 w{n}", "word": "any", "data_source": "easy"} for n in (5, 6, 7)]
    write_rows(folder / "words/1.jsonl", hard)
    write_rows(folder / "words/2.jsonl", easy)
    write_rows(folder / "games.jsonl", [{"prompt": f"w{n}", "word": "-"} for n in (8, 9)])
    rows = "w3 w8,w8,007\nw3 w9,any,2\nw3 w10,never,3\nw3 w11,w11,4\n"
    (folder / "held.csv").write_text("Prompt,word,id\n" + rows)
    (folder / "tasks.py").write_text(TASKS)
    path.write_text(CONFIG)
    return path


def first_rows(out):
    """One for each group."""
    groups = itertools.groupby(
        read_lines(out / "samples.jsonl"), lambda row: (row["step"], row["group_index"])
    )
    return [next(rows) for _, rows in groups]


def make_mix(config, sizes, **changes):
    prompts = {name: [Prompt(f"{name} {n}") for n in range(size)] for name, size in sizes.items()}
    return Mix(load_config(config, changes), prompts)


@pytest.mark.parametrize("seed", range(10))
def test_dealing_equals_handing_out_one_at_a_time(seed):
    rng = random.Random(seed)
    weights = {name: rng.choice([0.1, 0.25, 1, 1, 3, 70]) for name in "abcde"[: 1 + seed % 5]}
    counts = dict.fromkeys(weights, 0)
    for total in range(150):
        assert deal(weights, total) == counts
        counts[max(counts, key=lambda x: Fraction(str(weights[x])) / (2 * counts[x] + 1))] += 1


def test_shares_are_counts_and_remainders_even_out(config):
    sizes = {"games": 1, "words": 1}
    mix = make_mix(config, sizes, **{"sampling.prompts_per_step": 8})
    assert all(mix.shares(step) == {"words": 6, "games": 2} for step in (1, 2, 3, 10**9))
    mix = make_mix(config, sizes, **{"data.sources.words.weight": 11})
    shares = [collections.Counter(mix.shares(step)) for step in (1, 2, 3)]
    assert [share.total() for share in shares] == [4, 4, 4]
    assert sum(shares, collections.Counter()) == {"words": 11, "games": 1}


def test_a_lone_source_has_the_order_and_counts_of_a_run_without_sources(config):
    picks = itertools.islice(make_mix(config, {"words": 5}, seed=7).coming("words", Progress()), 10)
    order = [n for e in (0, 1) for n in random.Random(f"7/epoch {e}").sample(range(5), 5)]
    assert [(x.count, x.prompt.content) for x in picks] == [
        (count, f"words {n}") for count, n in enumerate(order)
    ]


@pytest.mark.parametrize(
    ("rewards", "epochs"),
    [
        (lambda visit: [1, 1, 1, 1], [0, 5, 14, 31, 64, 97]),
        (lambda visit: [0.2] * 4, [0, 5, 14, 31, 64, 97]),
        (lambda visit: [0, 0, 0, 0.5], [0, 1, 2, 3, 4, 5]),  # none passes, yet it can teach
        (lambda visit: [0, 0, 0, int(visit == 1)], [0, 5, 6, 11, 20, 37]),
        (lambda visit: [1, 1], [0, 1, 6, 11, 20, 29]),  # two answers show too little
    ],
)
def test_a_prompt_rests_longer_each_time_that_its_rewards_are_equal(config, rewards, epochs):
    mix = make_mix(config, {"words": 1}, **{"data.skip_solved": True})
    progress = Progress()
    for visit, epoch in enumerate(epochs):
        pick = next(mix.coming("words", progress))
        assert pick.position == epoch
        moved = pick.position + 1 - progress.positions.get("words", 0)
        results = [(pick.key, record_of(pick, rewards(visit), 1))]
        progress = progress.after({"words": {"positions": moved, "results": results}})
    (record,) = progress.records["words"].values()
    every = [reward for visit in range(6) for reward in rewards(visit)]
    assert (record.passed, record.answers) == (every.count(1), len(every))


def test_prompts_with_images_keep_their_records_when_the_data_is_moved(config, tmp_path):
    keys = []
    for folder in (tmp_path / "here", tmp_path / "there"):
        write_rows(folder / "p.jsonl", [{"prompt": "w3", "image": f"{n}.png"} for n in range(2)])
        for n in range(2):
            PIL.Image.new("L", (4, 4), n).save(folder / f"{n}.png")
        mix = Mix(load_config(config), {"words": read_prompts(folder / "p.jsonl")})
        keys.append({pick.key for pick in itertools.islice(mix.coming("words", Progress()), 2)})
    assert keys[0] == keys[1]
    assert len(keys[0]) == 2


@pytest.mark.parametrize("has_tower", [False, True])
def test_a_link_to_a_thumbnail_is_a_picture_only_for_a_model_made_for_pictures(tmp_path, has_tower):
    config = load_config(write_run(tmp_path), {"data.prompts": str(tmp_path / "linked.jsonl")})
    row = {"prompt": "w3", "label": "w4", "image": "http://127.0.0.1/thumbnail.png"}
    write_rows(tmp_path / "linked.jsonl", [row])
    if has_tower:
        path = tmp_path / "model/config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"vision_config": {}}))
    prompts, _ = read_sources(config, load_tasks(config, None))
    assert (prompts[""][0].content != "w3") == has_tower


def test_a_source_inherits_what_it_leaves_out_also_from_a_stored_file(config, tmp_path):
    shared = {"data.tools": "/tools.py", "data.shuffle": False, "data.pattern": "x"}
    loaded = load_config(config, shared | {"data.sources.games.shuffle": True})
    (tmp_path / "stored.toml").write_text(dump_config(loaded))
    for settings_ in (loaded, load_config(tmp_path / "stored.toml")):
        games, words = source_configs(settings_).values()
        assert (words.data.tools, words.data.shuffle) == ("/tools.py", False)
        assert (words.data.reward, words.data.pattern) == (f"{config.parent}/tasks.py:echoes", None)
        assert (games.data.tools, games.data.shuffle, games.data.label_key) == (None, True, "word")
        assert "reward" not in games.data.model_fields_set
        assert (games.sampling.max_new_tokens, words.sampling.max_new_tokens) == (2, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__prompts": "x"}, "data.sources.NAME.prompts"),
        ({"data__sources__words__wieght": 2}, "did you mean data.sources.words.weight"),
        ({"data__sources__words__weight": -1}, "greater than or equal to 0"),
        ({"data__sources__words__weight": 0, "data__sources__games__weight": 0}, "weight above 0"),
        ({"data__sources__a/b__prompts": "x"}, "letters, digits"),
        ({"data__sources__new__weight": 2}, "a source needs prompts"),
        ({"data__sources__words__prompts": []}, "the list is empty"),
        (
            {"data__sources__words__prompts": "{}/*.parquet"},
            "data.sources.words: .*no file matches",
        ),
        ({"data__sources__words__prompts": "{}/*.csv"}, "takes in .*held.csv, which is held out"),
        ({"sampling__overlong_tokens": 3}, "data.sources.games.max_new_tokens"),
        ({"data__skip_solved": True, "algorithm__name": "sft"}, "skip_solved works on rewards"),
    ],
)
def test_mistakes_are_refused_before_training(config, tmp_path, capsys, changes, message):
    flags = [flag.replace("{}", str(config.parent)) for flag in settings(**changes)]
    assert main(["train", str(config), "--out", str(tmp_path), *flags]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.fixture(scope="module")
def trained(config):
    train(config, config.parent / "run")
    return config.parent / "run"


def test_each_source_has_its_share_epochs_task_and_metrics(trained):
    groups = first_rows(trained)
    assert [row["source"] for row in groups] == ["games", "words", "words", "words"] * 4
    for source, size in {"games": 2, "words": 6}.items():
        drawn = [(row["file"], row["line"]) for row in groups if row["source"] == source]
        assert len(set(drawn[:size])) == size
        assert sorted(drawn[:size]) == sorted(drawn[size:])
    rows = read_lines(trained / "samples.jsonl")
    for row in rows:
        if row["source"] == "games":
            assert (row["turns"], row["tokens"] <= 4, row["reward"] >= 20) == (2, True, True)
        else:
            assert "turns" not in row
            assert row["reward"] == (row["label"] in ["any", *row["response"].split()])
    held_out = read_lines(trained / "eval_samples.jsonl")
    for metrics in read_metrics(trained):
        for name, every in {"source/{}/reward": rows, "eval_reward/{}": held_out}.items():
            parts = collections.defaultdict(list)
            for row in (row for row in every if row["step"] == metrics["step"]):
                parts[row["source"]].append(row["reward"])
                if "data_source" in row:
                    parts[f"words/{row['data_source']}"].append(row["reward"])
            for part, rewards in parts.items():
                assert metrics[name.format(part)] == pytest.approx(sum(rewards) / len(rewards))


def test_a_resume_may_change_the_weights(config, trained, tmp_path):
    flags = settings(data__sources__games__weight=0, sampling__prompts_per_step=6)
    printed = train(config, tmp_path, "--resume", trained, "--steps", 5, *flags)
    assert "data.sources.games.weight was 1.0 and is 0.0" in printed
    assert len({(row["file"], row["line"]) for row in first_rows(tmp_path)}) == 6  # a whole epoch
    progress = json.loads((tmp_path / "checkpoints/step-000005/progress.json").read_text())
    assert progress["positions"] == {"games": 4, "words": 18}


def test_resting_is_exact_across_a_lag_a_resume_and_layouts(config, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    flags = settings(data__skip_solved=True, data__rest_epochs=2, eval_every=9)
    flags += settings(sampling__dynamic=True, sampling__lag=1)
    train(config, whole, *flags, "--steps", 6)
    train(config, broken, *flags, "--steps", 3, "--dp", 2, ranks=2)
    train(config, broken, *flags, "--steps", 6, "--resume")
    assert read_lines(broken / "samples.jsonl") == read_lines(whole / "samples.jsonl")
    assert model_bytes(broken) == model_bytes(whole)
    saved = [(out / "checkpoints/step-000006/progress.json").read_text() for out in (whole, broken)]
    assert saved[0] == saved[1]

    metrics = read_metrics(whole)
    assert [(m["source/words/prompts"], m["source/games/prompts"]) for m in metrics] == [(3, 1)] * 6
    # Step 2 is drawn before step 1 is finished.
    assert [m["rested_prompts"] for m in metrics[:2]] == [0, 0]
    easy = [m.get("source/words/easy/drawn_prompts", 0) for m in metrics]
    hard = [m["source/words/hard/drawn_prompts"] for m in metrics]
    assert 0 < sum(easy[2:]) < sum(hard[2:])
    records = json.loads(saved[0])["records"]["words"].values()
    solved = [(passed, answers) for place, passed, answers, *_ in records if "2.jsonl" in place]
    assert [sum(column) for column in zip(*solved, strict=True)] == [4 * sum(easy)] * 2


def test_sft_mixes_a_data_set_with_files(config, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": "w3", "word": "w5 " * size} for size in (1, 2, 3)]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "set")
    table = f'data.sources.games.prompts={{dataset = "{tmp_path / "set"}"}}'
    out = tmp_path / "out"
    train(config, out, "--algorithm", "sft", "--steps", 2, "--set", table)
    assert [row["source"] for row in first_rows(out)] == ["games", "words", "words", "words"] * 2
    assert first_rows(out)[0]["file"] == f"{tmp_path / 'set'}[train]"
    last = read_metrics(out)[-1]
    tokens = [last[f"source/{name}/trained_tokens"] for name in ("games", "words")]
    assert sum(tokens) == last["trained_tokens"]
    # Each held-out row has two trained tokens.
    mean = (2 * last["eval_loss/games"] + 4 * last["eval_loss/words"]) / 6
    assert last["eval_loss"] == pytest.approx(mean)
    assert last["eval_loss/games"] != last["eval_loss/words"]


def test_dpo_mixes_a_data_set_with_a_folder(config, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"prompt": f"w{n}", "chosen": " w5", "rejected": f" w{n}"} for n in range(5, 9)]
    datasets.Dataset.from_list(rows[1:]).save_to_disk(tmp_path / "set")
    write_rows(tmp_path / "files/1.jsonl", rows[:2])
    write_rows(tmp_path / "files/2.jsonl", rows[2:])
    (tmp_path / "run.toml").write_text(
        f'model = "{config.parent / "model"}"\nsteps = 1\nalgorithm.name = "dpo"\n'
        'data.sources.a = { prompts = "files", weight = 3 }\n'
        'data.sources.b = { prompts = { dataset = "set" } }\n'
    )
    assert "1 with equal sides" in train(tmp_path / "run.toml", tmp_path / "out")
    groups = first_rows(tmp_path / "out")
    assert [row["source"] for row in groups] == ["a"] * 6 + ["b"] * 2
    assert {row["rejected"] for row in groups} == {" w6", " w7", " w8"}


def test_eval_writes_the_prompts_in_a_range_of_pass_rates(trained, tmp_path):
    flags = ["--source", "words", "--answers", 16, "--pass-rate", 0.01, 0.99, "--out", tmp_path]
    flags += settings(eval_temperature=10)  # so that any word is likely in some answer
    status, printed, error = command("eval", trained, *flags, "--write-prompts", tmp_path / "p.csv")
    assert status == 0, error
    assert "wrote 2 of 4 prompts" in printed
    rewards = [row["reward"] for row in read_lines(tmp_path / "eval_samples.jsonl")]
    assert [prompt.row for prompt in read_prompts(tmp_path / "p.csv")] == [
        {"Prompt": "w3 w8", "word": "w8", "id": "007", "pass_rate": str(sum(rewards[:16]) / 16)},
        {"Prompt": "w3 w11", "word": "w11", "id": "4", "pass_rate": str(sum(rewards[48:]) / 16)},
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--write-prompts new.jsonl", "takes one --source"),
        ("--source word --prompts held.csv", "--source word: the settings have only"),
        ("--prompts held.csv", "--source NAME"),
        ("--source words --write-prompts held.csv", "exists already"),
        ("--source words --write-prompts new.txt", "must end in .jsonl"),
        ("--source words --write-prompts new.jsonl --pass-rate 0.1 0.9", "more --answers"),
        ("--source words --pass-rate 0 1", "--write-prompts"),
        ("--source words --prompts chat.csv --write-prompts new.jsonl", "would not read back"),
    ],
)
def test_eval_refuses_before_it_samples(config, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(config.parent)
    # The model has no template.
    monkeypatch.setattr("rl_megatron._episodes.prompt_checks._opening_length", lambda *_: 1)
    cell = '"[{""role"": ""user"", ""content"": ""w3""}]"'
    config.with_name("chat.csv").write_text(f"prompt,word\n{cell},w3\n")
    assert main(["eval", str(config), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_run_records_a_data_sets_revision_and_a_resume_keeps_it(config, monkeypatch):
    from rl_megatron._config.files import dotted_settings
    from rl_megatron._episodes import prompt_files

    def pinned(prompts, head, earlier):
        monkeypatch.setattr(prompt_files, "dataset_revision", lambda _, __, asked: asked or head)
        loaded = load_config(config, {"data.sources.words.prompts": prompts})
        return prompt_files.with_revisions(loaded, earlier)

    table = {"dataset": "someone/sums", "split": "train"}
    for prompts in (table, [table, "more.jsonl"]):
        first = pinned(prompts, "abc", {})
        stored = tomllib.loads(dump_config(first))["data"]["sources"]["words"]["prompts"]
        assert (stored if prompts is table else stored[0]) == table | {"revision": "abc"}
        assert dump_config(pinned(prompts, "def", dotted_settings(first))) == dump_config(first)
    with pytest.raises(InputError, match=r"prompts\.splt: unknown key"):
        pinned({"dataset": "x", "splt": "train"}, "abc", {})
