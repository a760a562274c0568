"""The built-in sampler, against `transformers` and against the trainer's own pass."""

import contextlib
import dataclasses
import itertools
import json
import shutil
from unittest import mock

import pytest
import torch
from megatron_fixtures import add_tokenizer, layout_id, make_config, make_model, on_ranks, slow
from transformers import AutoModelForCausalLM

import rl_megatron
from rl_megatron import Answer, InputError, Request, RunConfig, RunError, Sample, TrainerConfig

WORDS, SPARE_ROWS = 12, 57
SHARED = [3 + at * 5 % 9 for at in range(37)]
PROMPTS = [[5], SHARED, SHARED[:32], [*SHARED[:20], 4, 4, 4], [8, 8], SHARED]


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """Its embedding has more rows than its tokenizer has ids, and two ids end an answer."""
    shape = {"vocab_size": WORDS + SPARE_ROWS, "num_hidden_layers": 2, "tie_word_embeddings": False}
    folder = make_model(tmp_path_factory.mktemp("words"), "llama", **shape)
    add_tokenizer(folder, WORDS)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    return folder


def with_sampling(config, **sampling):
    run = {"out": "unused", "steps": 1, "data": {"prompts": "unused"}, "sampling": sampling}
    return RunConfig(**{name: getattr(config, name) for name in TrainerConfig.model_fields}, **run)


def sample(trainer, requests):
    return [[dataclasses.asdict(x) for x in answers] for answers in trainer.sample(requests)]


def draw(config, requests):
    found = on_ranks(lambda config: sample(rl_megatron.Trainer(config), requests), config)
    assert all(other == found[0] for other in found)
    return [[Answer(**fields) for fields in answers] for answers in found[0]]


def mixed_requests(length=20):
    """Prompts that share whole pages and parts of pages, under each way of drawing."""
    ways = itertools.cycle([(1.0, None), (0.9, None), (1.0, 5), (0.7, 40)])
    return [
        Request(prompt, [7 * at, 2**64 - 1 - at, 99], length - 2 * at, 0.8, *next(ways))
        for at, prompt in enumerate(PROMPTS)
    ]


def as_samples(requests, groups):
    samples = []
    for group, (request, answers) in enumerate(zip(requests, groups, strict=True)):
        for answer in answers:
            fields = {
                "rollout_log_probs": answer.log_probs,
                "rollout_vocab_size": answer.vocab_size,
            }
            if kept := answer.kept_ids:
                fields["rollout_top_p_token_ids"] = list(itertools.chain(*kept))
                fields["rollout_top_p_token_offsets"] = [0, *itertools.accumulate(map(len, kept))]
            tokens = [*request.prompt, *answer.tokens]
            samples.append(Sample(tokens, len(answer.tokens), tokens[-1] % 3, group, **fields))
    return samples


@pytest.mark.parametrize(
    ("model", "layout"),
    [("llama", {}), ("qwen2", {"tp": 2, "max_tokens": 7}), ("qwen3", {"pp": 2, "vpp": 2})],
    ids=layout_id,
)
def test_greedy_answers_are_those_of_generate(tiny, model, layout):
    plain = AutoModelForCausalLM.from_pretrained(tiny(model))
    requests = [Request(prompt, [0], 18, 0, 1) for prompt in PROMPTS[:4]]
    groups = draw(make_config(tiny(model), layout), requests)
    for request, (answer,) in zip(requests, groups, strict=True):
        ids = torch.tensor([request.prompt])
        expected = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=18)
        assert answer.tokens == expected[0, ids.shape[1] :].tolist()


def test_answers_are_drawn_from_the_distribution_that_they_report(words):
    plain, count = AutoModelForCausalLM.from_pretrained(words), 2000
    ways = [(1.0, 1.0, None), (0.6, 0.8, None), (1.5, 1.0, 4), (1.0, 0.7, 6)]
    requests = [Request([5, 6], range(count), 1, *way) for way in ways]
    logits = plain(torch.tensor([[5, 6]])).logits[0, -1, :WORDS].detach().double()
    groups = draw(with_sampling(make_config(words), batch_size=500), requests)
    for (temperature, top_p, top_k), answers in zip(ways, groups, strict=True):
        ranked, ids = (logits / temperature).sort(descending=True)
        chances = ranked[:top_k].softmax(0)
        chances = chances[chances.cumsum(0) - chances < top_p]
        ids, chances = ids[: len(chances)].tolist(), chances / chances.sum()
        assert len(ids) > 1
        drawn = [ids.index(answer.tokens[0]) for answer in answers]  # so no other id is drawn
        reported = torch.tensor([answer.log_probs[0] for answer in answers], dtype=torch.float64)
        torch.testing.assert_close(reported, chances[drawn].log(), atol=1e-5, rtol=0)
        assert answers[0].kept_ids == (None if len(ids) == WORDS else [sorted(ids)])
        counts = torch.bincount(torch.tensor(drawn), minlength=len(ids))
        chi_squared = ((counts - count * chances) ** 2 / (count * chances)).sum()
        freedom = torch.tensor(len(ids) - 1.0, dtype=torch.float64)
        assert torch.special.gammaincc(freedom / 2, chi_squared / 2) > 1e-3


def test_each_answer_says_why_it_ended(words):
    request = Request([5, 6], range(150), 6, 1.5, 1.0, stop=["w7 w", "w11"])
    greedy = Request([5, 6], [0], 9, 0, 1)
    answers, (best,) = draw(make_config(words), [request, greedy])
    assert max(best.tokens) < WORDS

    def reason(tokens):
        if tokens[-1] in (0, 2):
            return "end"
        if tokens[-1] == 11 or (tokens[-2:-1] == [7] and tokens[-1] > 2):
            return "stop"
        return "length" if len(tokens) == 6 else None

    for answer in answers:
        *before, last = (reason(answer.tokens[: at + 1]) for at in range(len(answer.tokens)))
        assert (any(before), last) == (False, answer.stop_reason)
        assert (answer.version, answer.vocab_size) == (0, WORDS)
    endings = {(answer.stop_reason, answer.tokens[-1]) for answer in answers}
    assert endings >= {("end", 0), ("end", 2), ("stop", 11)}
    assert {"length", "stop"} <= {reason for reason, last in endings if last != 11}


def sample_and_train(_, configs):
    """Two rounds, so that the second samples from changed weights."""
    results = []
    for config in configs:
        trainer, requests, rounds = rl_megatron.Trainer(config), mixed_requests(12), []
        for part in (requests[::4], [r for at, r in enumerate(requests) if at % 4]):
            groups = trainer.sample(part)
            gap = trainer.update(as_samples(part, groups))["sampler_gap"]
            rounds.append((gap, [[dataclasses.asdict(x) for x in group] for group in groups]))
        results.append(rounds)
    return results


@pytest.fixture(scope="module")
def exact_configs(tiny, words):
    def configs(layout):
        models = [(words, "float32"), (tiny("qwen3"), "bfloat16")][layout.get("vpp", 1) - 1 :]
        settings = {"exact": True, "exact_chunk": 16, "temperature": 0.8}
        return [make_config(model, layout, dtype=dtype, **settings) for model, dtype in models]

    return configs


@pytest.fixture(scope="module")
def on_one_rank(exact_configs):
    configs = exact_configs({})
    return on_ranks(sample_and_train, configs[0], configs)[0]


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "cp": 2},
        {"dp": 2, "pp": 2, "max_tokens": 9},
        slow({"tp": 4}),
        slow({"dp": 3, "distributed_optimizer": True}),
        slow({"tp": 2, "pp": 2, "vpp": 2, "recompute": True}),
    ],
    ids=layout_id,
)
def test_with_exact_the_gap_is_0_and_the_answers_are_one_rank_s(exact_configs, on_one_rank, layout):
    assert [gap for rounds in on_one_rank for gap, _ in rounds] == [0] * 4
    configs = exact_configs(layout)
    for found in on_ranks(sample_and_train, configs[0], configs):
        assert found == on_one_rank[-len(configs) :]


@contextlib.contextmanager
def counted_rows():
    """Each step's number of tokens."""
    from rl_megatron._generate.runner import ModelRunner

    rows, run = [], ModelRunner.run
    with mock.patch.object(
        ModelRunner, "run", lambda self, step: rows.append(len(step.tokens)) or run(self, step)
    ):
        yield rows


def test_an_answer_has_the_same_bits_alone_in_a_batch_and_when_evicted(tiny):
    requests = mixed_requests()
    singles = [dataclasses.replace(r, seeds=[seed]) for r in requests for seed in r.seeds]

    def run(config):
        roomy = rl_megatron.Trainer(config)
        page_bytes = 2 * 16 * 4 * 4 * 6 * 4
        tight = rl_megatron.Trainer(with_sampling(config, cache_gib=5.5 * page_bytes / 2**30))
        with counted_rows() as rows:
            batched = sample(roomy, requests)
        with counted_rows() as more_rows:
            evicted = sample(tight, requests)
        computed = [sum(rows), sum(more_rows)]
        with pytest.raises(InputError, match="room for 86 in the KV cache, which has 80; raise"):
            tight.sample([Request(SHARED, [0], 50, 1, 1)])
        alone = [sample(roomy, [request])[0][0] for request in singles[::4]]
        return batched, evicted, alone, computed

    ((batched, evicted, alone, computed),) = on_ranks(run, make_config(tiny("llama"), exact=True))
    assert evicted == batched
    assert alone == list(itertools.chain(*batched))[::4]
    assert computed[1] > computed[0]


def test_a_prefix_is_computed_once_for_a_group_and_for_later_turns(tiny):
    def run(config):
        from rl_megatron._generate.engine import Engine
        from rl_megatron._generate.event_loop import EventLoop

        trainer = rl_megatron.Trainer(config)
        engine = Engine(trainer.policy._network, config.sampling, None)

        async def two_turns(rows):
            async with engine.serving(0):
                first = await engine.generate(Request(SHARED, range(4), 10, 1, 1))
                counts = [sum(rows), sum(len(answer.tokens) for answer in first)]
                rows.clear()
                history = [*SHARED, *first[3].tokens, 7, 8, 9]
                (second,) = await engine.generate(Request(history, [0], 5, 1, 1))
                return counts, [sum(rows), len(second.tokens)]

        with counted_rows() as rows:
            return EventLoop().run(two_turns(rows))

    ((first, second),) = on_ranks(run, with_sampling(make_config(tiny("llama")), speculate=False))
    # Each drawn token takes one row, the first of them that of its prompt's last token.
    assert first[0] == len(SHARED) - 1 + first[1]
    assert second[0] == 3 + second[1]


def test_a_bad_request_is_refused_on_every_rank_and_the_next_is_served(tiny):
    good = Request([5, 6], [0], 3, 1.0, 1.0)
    faults = [
        ({"prompt": [5] * 254}, "254 tokens and max_new_tokens of 3 do not fit .* of 256"),
        ({"prompt": []}, "one or more ids"),
        ({"prompt": [1001]}, "from 0 to 1000"),
        ({"prompt": "hello"}, "prompt must be a list of integers"),
        ({"seeds": 3}, "seeds must be a list"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"stop": ["."]}, "need a tokenizer"),
    ]

    def run(config):
        trainer, rank = rl_megatron.Trainer(config), torch.distributed.get_rank()
        for changes, message in faults:
            with pytest.raises(InputError, match=message):
                trainer.sample([good, dataclasses.replace(good, **changes if rank else {})])
        with pytest.raises(InputError, match="different requests"):
            trainer.sample([good] * (1 + rank))
        assert trainer.sample([]) == []
        served = sample(trainer, [good])
        trainer.policy._network.weights[-1].param.data[0] = torch.nan
        with pytest.raises(RunError, match="logits are not finite"):
            trainer.sample([good])
        return len(served[0][0]["tokens"])

    assert on_ranks(run, make_config(tiny("llama"), {"tp": 2})) == [3, 3]


def test_a_tied_model_that_stores_its_head_twice_samples_from_the_trained_table(tiny, tmp_path):
    from safetensors.torch import load_file, save_file

    path = shutil.copytree(tiny("qwen3"), tmp_path / "model") / "model.safetensors"
    tensors = load_file(tiny("qwen3") / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, path)
    configs = [make_config(x, temperature=0.8, exact=True) for x in (path.parent, tiny("qwen3"))]
    ((twice, once),) = on_ranks(sample_and_train, configs[0], configs)
    assert twice == once
