"""Partial rollouts: which groups a step takes, what each token keeps, and going on after a kill."""

import asyncio
import itertools
import json
import os
import random
import shutil
import signal
import time
from collections import Counter

import megatron_families  # noqa: F401 (it adds the tiny models)
import pytest
import torch
from megatron_fixtures import (
    add_tokenizer,
    command,
    make_model,
    model_bytes,
    on_ranks,
    read_metrics,
)
from megatron_server import WORDS, Server, read_lines, settings, write_run
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rl_megatron
from rl_megatron import Answer, Generator, InputError, load_config
from rl_megatron._episodes.partial.choice import first_to_end
from rl_testing import RankError

PARTIAL = {"sampling__round_tokens": 3, "sampling__max_new_tokens": 24, "save_rollouts": True}
TEMPLATE = "{% for m in messages %}w4 {{ m.content }} </s> {% endfor %}w4"
TASKS = """
import asyncio, os, random
from pathlib import Path

import aiohttp

def mark(text):
    with open(Path(__file__).with_name("marks"), "a") as file:
        print(text, file=file)

class Game:
    '''Its replies depend on all the turns before, and come after a random time.'''

    def __init__(self, seed):
        self.total = seed % 5
        mark("opened")

    async def step(self, response):
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.003))
        self.total += len(response) + int(os.environ.get("GAME_SHIFT", 0))
        return f"w{5 + self.total % 7}", float(self.total % 3 == 0), self.total % 4 == 0

    def close(self):
        mark("closed")

async def ask(base_url, api_key, messages, **more):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        body = {"model": "policy", "messages": messages, **more}
        async with session.post(f"{base_url}/chat/completions", json=body) as reply:
            return (await reply.json())["choices"][0]["message"]

async def in_turn(prompt, base_url, api_key):
    messages = [{"role": "user", "content": prompt}]
    messages += [await ask(base_url, api_key, messages, n=2), {"role": "user", "content": "w5"}]
    return len((await ask(base_url, api_key, messages, stop=["w6 w7"]))["content"] or "") / 10

async def at_once(prompt, base_url, api_key):
    asked = ([{"role": "user", "content": f"{prompt} {word}"}] for word in ("w5", "w6"))
    replies = await asyncio.gather(*(ask(base_url, api_key, each) for each in asked))
    return sum(len(reply["content"] or "") for reply in replies) / 10

class Troubled(Game):
    '''On the last rank, it runs the line in TROUBLE once a step has been logged.'''

    async def step(self, response):
        import signal, torch.distributed as dist
        log = Path(os.environ.get("OUT", "nowhere"), "metrics.jsonl")
        if dist.get_rank() == 1 and log.exists() and log.read_text():
            exec(os.environ["TROUBLE"])
        return await super().step(response)

def fails_once(response, label):
    if label == "w10" and os.environ.get("FAILS"):
        raise ValueError("no grader")
    return len(response) / 10
"""


def train(config, out, *flags, status=0, **options):
    found, printed, error = command("train", config, "--out", out, *flags, **options)
    assert found == status, error
    return printed + error


def same_runs(one, other):
    assert read_lines(one / "samples.jsonl") == read_lines(other / "samples.jsonl")
    assert read_metrics(one) == read_metrics(other)
    assert model_bytes(one) == model_bytes(other)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    config = write_run(tmp_path_factory.mktemp("partial"))
    (config.parent / "tasks.py").write_text(TASKS)
    model = AutoModelForCausalLM.from_pretrained(config.parent / "model")
    model.lm_head.weight.data *= 0.1  # any id may come next, so answers have all lengths
    model.save_pretrained(config.parent / "model")
    chat = shutil.copytree(config.parent / "model", config.parent / "chat")
    (chat / "chat_template.jinja").write_text(TEMPLATE)
    return config


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"in_flight": 4}, "in_flight is for partial rollouts"),
        ({"round_tokens": 4, "in_flight": 1}, r"at least prompts_per_step \(2\)"),
        ({"round_tokens": 4, "in_flight": 7, "max_staleness": 2}, "only 6 groups.*staleness to 3"),
        ({"round_tokens": 4, "in_flight": 5, "max_staleness": 2, "lag": 1}, "only 4 groups"),
        ({"round_tokens": 4, "max_staleness": 1, "lag": 2}, "a lag of 2"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(config, changes, words):
    with pytest.raises(InputError, match=words):
        load_config(config, {f"sampling.{key}": value for key, value in changes.items()})


def test_a_step_takes_the_first_to_end_that_leave_the_others_their_room():
    """Against a search of all choices."""
    rng = random.Random(0)
    forced = 0
    for _ in range(300):
        shares = [rng.randrange(4) for _ in range(4)]
        slots = [step for step, share in enumerate(shares) for _ in range(share)]
        lasts = [rng.randrange(step, 4) for step in rng.sample(slots, rng.randint(0, len(slots)))]
        if len(lasts) < shares[0]:
            continue

        def leaves_room(taken, lasts=lasts, later=slots[shares[0] :]):
            rest = sorted(last for at, last in enumerate(lasts) if at not in taken)
            return len(rest) <= len(later) and all(map(int.__ge__, rest, later))

        groups = range(len(lasts))  # in the order in which they end
        best = next(filter(leaves_room, itertools.combinations(groups, shares[0])))
        room = list(itertools.accumulate(shares)).__getitem__
        for ended in range(len(lasts) + 1):
            found = first_to_end(range(ended), lasts.__getitem__, groups, 0, room)
            assert found == [at for at in best if at < ended]
        forced += best != tuple(range(shares[0]))
    assert forced > 20


class Scripted(Generator):
    """Prompt `n` is answered with `LENGTHS[n]` tokens, each of which names its weights."""

    LENGTHS = (30, 1, 5, 1, 1, 2, 1, 9, 1, 1, 1, 4, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1)

    async def load_weights(self, weights, version):
        self.version = version

    async def generate(self, request):
        number = 5 * (request.prompt[0] - 3) + request.prompt[1] - 3
        missing = self.LENGTHS[number] - len(request.prompt[2:])
        await asyncio.sleep(random.random() / 500)
        tokens = [3 + self.version] * (missing - 1) + [2]
        size = min(missing, request.max_new_tokens)
        return [Answer(tokens[:size], [-1.0 - self.version] * size) for _ in request.seeds]


def run_scripted(config):
    rl_megatron.train(config, make_generator=Scripted)


def test_a_long_group_goes_on_and_is_taken_when_it_reaches_the_limit(config, tmp_path):
    rows = ({"prompt": f"w{3 + n // 5} w{3 + n % 5}", "label": str(n)} for n in range(22))
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    changes = {"out": tmp_path / "out", "steps": 6, "save_rollouts": True, "layout.dp": 2}
    changes |= {"data.prompts": tmp_path / "prompts.jsonl", "data.shuffle": False}
    sampling = {"round_tokens": 2, "max_staleness": 3, "group_size": 2, "max_new_tokens": 32}
    changes |= {f"sampling.{key}": value for key, value in sampling.items()}
    on_ranks(run_scripted, load_config(config, changes))
    rows = read_lines(tmp_path / "out/samples.jsonl")[::2]
    assert [int(row["label"]) for row in rows] == [1, 3, 4, 5, 2, 6, 0, 8, 7, 9, 10, 12]
    metrics = read_metrics(tmp_path / "out")
    assert [row["rounds"] for row in metrics] == [1, 1, 1, 12, 0, 1]
    assert [row["staleness_max"] for row in metrics] == [0, 0, 2, 3, 2, 0]
    assert rows[6]["versions"] == [[0, 2], [1, 2], [2, 2], [3, 24]]
    assert metrics[3]["staleness"] == (2 * 3 + 2 * 2 + 2 * 1) / 31
    longest = read_lines(tmp_path / "out/rollouts/step-000004.jsonl")[0]
    versions = [0, 0, 1, 1, 2, 2] + [3] * 24
    assert longest["extra"]["rollout_versions"] == versions
    assert longest["rollout_log_probs"] == [-1.0 - version for version in versions]
    assert longest["tokens"][2:-1] == [3 + version for version in versions[:-1]]


def test_a_cut_changes_no_token_and_no_stop_string(config, tmp_path):
    """With weights that hardly move, answers in pieces are those of a run without cuts."""
    common = {"optimizer__lr": 1e-30, "sampling__max_new_tokens": 24, "save_rollouts": True}
    common |= {"sampling__stop": ["w5 w", "w9 w9"], "sampling__top_p": 0.9}
    cuts = {"sampling__round_tokens": 1, "sampling__max_staleness": 0}
    for name, more in (("whole", {}), ("cut", cuts)):
        train(config, tmp_path / name, "--exact", *settings(**common, **more))
    tokenizer = AutoTokenizer.from_pretrained(config.parent / "model")
    stopped = 0
    for file in sorted((tmp_path / "whole/rollouts").iterdir()):
        pieces = read_lines(tmp_path / "cut/rollouts" / file.name)
        for whole, cut in zip(read_lines(file), pieces, strict=True):
            assert whole | {"extra": None} == cut | {"extra": None}
            stopped += tokenizer.decode(whole["tokens"][2:][-2:]).startswith("w5 w")
    assert stopped >= 3


def test_each_token_has_the_log_probability_of_its_own_weights(config, tmp_path):
    flags = settings(**PARTIAL, optimizer__lr=2e-2, keep_last=9)
    models = [AutoModelForCausalLM.from_pretrained(config.parent / "model")]
    out = tmp_path / "out"
    for steps in (1, 2, 3):
        train(config, out, *flags, "--steps", steps, "--resume")
        models.append(
            AutoModelForCausalLM.from_pretrained(shutil.copytree(out / "hf", tmp_path / str(steps)))
        )
    spans = 0
    for row in (row for file in (out / "rollouts").iterdir() for row in read_lines(file)):
        tokens, count = torch.tensor(row["tokens"]), row["response_length"]
        logits = torch.stack([model(tokens[None]).logits[0, -count - 1 : -1] for model in models])
        table = (logits / 0.7).log_softmax(-1)[:, range(count), tokens[-count:]]
        gaps = (table - torch.tensor(row["rollout_log_probs"])).abs()
        assert gaps.argmin(0).tolist() == row["extra"]["rollout_versions"]
        assert gaps.amin(0).max() < 1e-4
        spans += len(set(row["extra"]["rollout_versions"])) > 1
    assert spans >= 2
    assert 'correction = "truncate"' in (out / "resolved.toml").read_text()


def mixed(config, **more):
    """Two sources, of which one has turns, with top-p, dynamic sampling and a lag."""
    text = config.read_text().replace('"model"', '"chat"').replace("steps = 3", "steps = 5")
    text = text.replace('prompts = "prompts.jsonl", reward = "rewards.py:echoes"', SOURCES)
    (file := config.with_name("mixed.toml")).write_text(text)
    sampling = {"top_p": 0.95, "dynamic": True, "lag": 1, "max_turns": 3, "in_flight": 7}
    sampling |= {"group_size": 2, "max_new_tokens": 5, "max_staleness": 4}
    return file, [
        "--exact",
        *settings(**PARTIAL | {f"sampling__{k}": v for k, v in sampling.items()} | more),
    ]


SOURCES = (
    'sources = { game = { prompts = "prompts.jsonl", env = "tasks.py:Game", weight = 2 }, '
    'echo = { prompts = "prompts.jsonl", eval_prompts = "held.jsonl", '
    'reward = "rewards.py:echoes" } }'
)


@pytest.fixture(scope="module")
def whole(config):
    (config.parent / "held.jsonl").write_text('{"prompt": "w4 w4", "label": "w4"}\n')
    file, flags = mixed(config, eval_every=2)
    train(file, config.parent / "whole", *flags)
    marks = Counter((config.parent / "marks").read_text().split())
    assert marks["opened"] == marks["closed"]  # also those that were unfinished at the end
    return config.parent / "whole"


@pytest.fixture(scope="module")
def killed(config, whole):
    """On two ranks with a small batch, and killed in its third update."""

    def die_in_the_third_update():
        update = rl_megatron.Trainer.update

        def update_or_die(self, samples):
            if self.step < 2:
                return update(self, samples)
            while not (out / "checkpoints/step-000002").exists():  # a thread is writing it
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

        rl_megatron.Trainer.update = update_or_die

    out = config.parent / "killed"
    file, flags = mixed(config, eval_every=2, save_every=2, sampling__batch_size=2)
    with pytest.raises(RankError, match="SIGKILL"):
        train(file, out, *flags, "--dp", 2, ranks=2, before=die_in_the_third_update)
    files = (out / "checkpoints/step-000002").glob("unfinished-*.jsonl")
    episodes = [episode for file in files for line in read_lines(file) for episode in line]
    turns = [episode["turns"] for episode in episodes if not episode["is_over"]]
    assert any(len(some) > 1 and some[-1]["tokens"] for some in turns)  # in mid-episode
    return out


@pytest.fixture
def out(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "out")


def test_a_kill_in_mid_episode_and_other_layouts_change_no_bit(config, whole, out):
    file, flags = mixed(config, eval_every=2)
    printed = train(file, out, *flags, "--resume", "--tp", 2, ranks=2)
    assert "unfinished group(s), from their turns so far" in printed
    assert "begin again" not in printed
    same_runs(out, whole)
    metrics = read_metrics(whole)
    assert max(row["staleness_max"] for row in metrics) in (3, 4)
    assert any(row["drawn_prompts"] > 2 for row in metrics)
    sources = Counter(row["source"] for row in read_lines(whole / "samples.jsonl"))
    assert sources == {"game": 7 * 2, "echo": 3 * 2}


def test_replay_draws_the_unfinished_episodes_again(config, whole, out):
    file, flags = mixed(config, eval_every=2, keep_last=2)
    train(file, out, *flags, "--resume")
    status, printed, error = command("replay", out, "--step", 5, "--redraw")
    assert status == 0, printed + error
    assert "step-000002" in printed
    assert "every digest agrees with the log, in steps 3 to 5" in printed


def test_an_environment_that_answers_differently_begins_again(config, whole, out):
    file, flags = mixed(config, eval_every=2)
    printed = train(file, out, *flags, "--resume", before=lambda: os.environ.update(GAME_SHIFT="1"))
    assert "unfinished episode(s) begin again, such as one of" in printed
    assert [row["staleness_max"] <= 4 for row in read_metrics(out)] == [True] * 5


def test_no_prompt_is_lost_to_a_failure_or_to_other_settings(config, tmp_path):
    reward = f"{config.parent}/tasks.py:fails_once"
    flags = settings(**PARTIAL, data__reward=reward, data__shuffle=False)
    flags += [*settings(sampling__in_flight=3), "--exact", "--steps", 3]
    train(config, tmp_path / "whole", *flags)
    out = tmp_path / "out"
    fails = {"before": lambda: os.environ.update(FAILS="1"), "ranks": 2}
    told = train(config, out, *flags, "--dp", 2, status=2, **fails)
    assert "no grader" in told
    assert "is saved; go on with --resume" in told
    train(config, out, *flags, "--resume")
    same_runs(out, tmp_path / "whole")
    train(config, out, "--resume", "--steps", 7, *settings(data__shuffle=False))
    labels = Counter(row["label"] for row in read_lines(out / "samples.jsonl")[::4])
    assert labels == {f"w{word}": 2 for word in range(5, 12)}  # two whole epochs
    assert not list(out.glob("checkpoints/*/unfinished*"))


def agent_flags(config, name, **more):
    given = {"data__agent": f"tasks.py:{name}", "sampling__group_size": 2} | more
    text = config.read_text().replace('"model"', '"chat"')
    text = text.replace(', reward = "rewards.py:echoes"', f', agent = "{given.pop("data__agent")}"')
    (file := config.with_name(f"{name}.toml")).write_text(text)
    return file, ["--exact", *settings(**PARTIAL | given)]


def test_an_agent_that_calls_in_turn_is_cut_and_resumed(config, tmp_path):
    file, flags = agent_flags(config, "in_turn", data__sequential_agent=True)
    train(file, tmp_path / "whole", *flags)
    train(file, tmp_path / "out", *flags, "--steps", 1)
    assert "begin again" not in train(file, tmp_path / "out", *flags, "--resume")
    same_runs(tmp_path / "out", tmp_path / "whole")
    assert any(len(row["versions"]) > 1 for row in read_lines(tmp_path / "whole/samples.jsonl"))


def test_any_other_agent_finishes_under_its_first_weights(config, tmp_path):
    file, flags = agent_flags(config, "at_once")
    train(file, tmp_path / "out", *flags)
    assert [row["staleness_max"] for row in read_metrics(tmp_path / "out")] == [0, 0, 0]
    declared = settings(data__sequential_agent=True)
    told = train(file, tmp_path / "wrong", *flags, *declared, status=2)
    assert "data.sequential_agent says that it makes one at a time" in told


def test_too_few_places_for_paused_episodes_are_refused(config, whole, tmp_path):
    file, flags = mixed(config, data__concurrency=4)
    told = train(file, tmp_path, *flags, status=2)
    assert "keep 10 episodes open on a rank" in told


def test_on_servers_each_piece_has_its_own_seed(config, tmp_path):
    seeds = []

    class Watched(Server):
        def generate(self, prompt, max_tokens, top_k, seed=None, **more):
            seeds.extend([seed] if seed is not None else [])
            assert max_tokens <= 3
            return super().generate(prompt, max_tokens, top_k, seed, **more)

    with Watched(config.parent / "model") as server:
        servers = {"sampling__engine": "vllm", "sampling__urls": [server.url], "sampling__lag": 1}
        flags = settings(**PARTIAL, **servers, sampling__max_staleness=2)
        train(config, tmp_path, *flags, "--steps", 4, "--dp", 2, ranks=2)
    assert len(set(seeds)) == len(seeds) > 50
    assert max(row["staleness_max"] for row in read_metrics(tmp_path)) == 2
    rows = read_lines(tmp_path / "samples.jsonl")
    assert any(len(row["versions"]) > 1 for row in rows)


def test_a_mixture_s_routing_is_joined_over_the_pieces(config, tmp_path):
    model = make_model(tmp_path / "model", "mixtral", vocab_size=WORDS, num_experts_per_tok=2)
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(model, save_original_format=False)
    add_tokenizer(model, WORDS)
    with Server(model) as server:
        server.route_otherwise()
        servers = {"sampling__engine": "vllm", "sampling__urls": [server.url]}
        cuts = {"sampling__round_tokens": 1, "optimizer__lr": 1e-30, "model": str(model)}
        for steps in (1, 2):
            flags = [*settings(**servers, **cuts), "--steps", steps, "--resume"]
            assert "begin again" not in train(config, tmp_path / "out", *flags)
    metrics = read_metrics(tmp_path / "out")
    assert [(row["sampler_gap"] < 1e-4, row["staleness_max"]) for row in metrics] == [
        (True, 0),
        (True, 1),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trouble", "status"), [("1 / 0", 2), ("os.kill(os.getpid(), signal.SIGTERM)", 75)]
)
def test_trouble_on_one_rank_in_mid_round_hangs_no_other(config, whole, tmp_path, trouble, status):
    file, flags = mixed(config, eval_every=2)
    flags += settings(data__sources__game__env=f"{config.parent}/tasks.py:Troubled")
    options = {"ranks": 2, "before": lambda: os.environ.update(OUT=str(tmp_path), TROUBLE=trouble)}
    assert "is saved" in train(file, tmp_path, *flags, "--tp", 2, status=status, **options)
    train(file, tmp_path, *flags, "--resume")
    same_runs(tmp_path, whole)


@pytest.mark.slow
def test_a_reward_model_decides_which_groups_dynamic_sampling_passes_over(config, tmp_path):
    """Answers are so short that many groups have one text, and so one score."""
    judge = shutil.copytree(config.parent / "chat", tmp_path / "judge")
    AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(judge)
    sampling = {
        "round_tokens": 1,
        "max_new_tokens": 2,
        "top_k": 2,
        "group_size": 2,
        "dynamic": True,
    }
    given = {f"sampling__{key}": value for key, value in sampling.items()}
    given |= {"data__reward_model": str(judge), "data__skip_solved": True, "steps": 8}
    flags = ["--exact", *settings(**given)]
    train(config, tmp_path / "whole", *flags)
    train(config, tmp_path / "out", *flags, "--steps", 3, "--dp", 2, ranks=2)
    train(config, tmp_path / "out", *flags, "--resume")
    same_runs(tmp_path / "out", tmp_path / "whole")
    metrics = read_metrics(tmp_path / "whole")
    assert {row["equal_groups"] for row in metrics} == {0}
    assert sum(row["drawn_prompts"] for row in metrics) > 2 * 8


class Caller:
    """Calls a tool in two tokens, and then says the tool's reply."""

    def load_weights(self, weights):
        pass

    def sample(self, requests):
        def next_token(prompt):
            if prompt[-1] != 4:  # the template's token, which opens a turn
                return {11: 3}.get(prompt[-1], 2)
            return prompt[-3] if 3 in prompt else 11

        return [[Answer([next_token(request.prompt)], [-1.0])] for request in requests]


def run_caller(config):
    rl_megatron.train(config, make_sampler=Caller)


def test_a_tool_call_may_span_rounds_with_a_plain_sampler(config, tmp_path):
    model = shutil.copytree(config.parent / "chat", tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words['<tool_call>{"name":'], words['"look"}</tool_call>'] = words.pop("w11"), words.pop("w3")
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "tools.py").write_text("def look():\n    return 'w6'\n")
    changes = {"model": str(model), "out": tmp_path / "out", "steps": 1, "sampling.round_tokens": 1}
    on_ranks(run_caller, load_config(config, changes | {"data.tools": f"{tmp_path}/tools.py"}))
    (metrics,) = read_metrics(tmp_path / "out")
    assert (metrics["tool_calls"], metrics["tool_errors"], metrics["rounds"]) == (1, 0, 5)
    assert {row["response"] for row in read_lines(tmp_path / "out/samples.jsonl")} == {"w6"}
