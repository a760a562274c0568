"""The examples for trainers that are not ours, each on two ranks beside the plain computation."""

import contextlib
import importlib
import io
import itertools
import json
import os
import random
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from workspace import ROOT

from rl_testing import run_ranks

# One list for all, so that one fork server makes these slow imports once.
IMPORTS = (
    "transformers.models.llama.modeling_llama",
    "torch.distributed.fsdp",
    "trl.trainer.grpo_trainer",
    "megatron.core.models.gpt",
    "rl_ppo_fused._log_probs.cpu",
)


def on_ranks(function, *arguments, ranks=2):
    return run_ranks(function, ranks, args=arguments, preload=IMPORTS, timeout=300)


def example(name):
    sys.path.insert(0, str(ROOT / "examples"))
    return importlib.import_module(name)


def _write_inputs(folder):
    os.chdir(folder)
    runpy.run_path(str(ROOT / "tools/tiny_inputs.py"), run_name="__main__")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`my-model`, and rollouts in which groups share a prompt and one answer extends another."""
    path, rng, samples = tmp_path_factory.mktemp("examples"), random.Random(0), []
    on_ranks(_write_inputs, path, ranks=1)
    for group in range(2):
        prompt, answer = (rng.choices(range(1000), k=k) for k in (9, 12))
        for response in (answer, answer[:5], answer[:3] + answer[7:], [7]):
            row = {"tokens": prompt + response, "response_length": len(response)}
            samples.append(row | {"reward": rng.random(), "group_index": group})
    (path / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in samples))
    return path


def read_samples(folder):
    return [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]


def plain_backward(samples, logits_of):
    """GRPO's gradient, one sample at a time, from whole logits."""
    count = sum(s["response_length"] for s in samples)
    for sample in samples:
        group = [s["reward"] for s in samples if s["group_index"] == sample["group_index"]]
        group = torch.tensor(group)
        advantage = (sample["reward"] - group.mean()) / (group.std() + 1e-6)
        tokens, trained = torch.tensor(sample["tokens"]), sample["response_length"]
        logits = logits_of(tokens[None])[0, -trained - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, tokens[-trained:], reduction="sum")
        (advantage * loss / count).backward()


def _transformers(folder):
    from transformers import AutoModelForCausalLM

    grpo, samples = example("grpo_transformers"), read_samples(folder)
    plain = AutoModelForCausalLM.from_pretrained(folder / "my-model")
    plain_backward(samples, lambda tokens: plain(tokens).logits)
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item()
    torch.optim.SGD(plain.parameters(), lr=1).step()

    for fsdp, trees in itertools.product((False, True), repeat=2):
        model = AutoModelForCausalLM.from_pretrained(folder / "my-model")
        wrapped = grpo.distribute(model, fsdp, trees)
        optimizer = torch.optim.SGD(wrapped.parameters(), lr=1)
        assert grpo.grpo_step(wrapped, optimizer, samples, 26, trees) == pytest.approx(norm, 1e-5)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            found = ours.full_tensor() if fsdp else ours
            torch.testing.assert_close(found, theirs, atol=1e-6, rtol=0)
    paths = [str(folder / name) for name in ("my-model", "rollouts.jsonl")]
    assert grpo.main([*paths, "--fsdp", "--trees"]) == pytest.approx(norm, 1e-5)


def test_transformers_under_ddp_and_fsdp2_with_and_without_trees(folder):
    on_ranks(_transformers, folder)


def _trl(folder):
    import trl

    grpo, calls = example("grpo_trl"), []
    ours = grpo.ppo.model_log_probs
    grpo.ppo.model_log_probs = lambda *args, **kwargs: calls.append(1) or ours(*args, **kwargs)
    # Two passes over each batch and a KL term bring in the old policy and the reference.
    settings = {"num_iterations": 2, "beta": 0.1, "temperature": 0.8, "max_completion_length": 5}
    settings |= {"optim": "sgd", "learning_rate": 0.3, "save_strategy": "no", "disable_tqdm": True}

    def digits(completions, **_):  # a random model cannot count, and would get no gradient
        return [sum(map(str.isdigit, text)) / 32 for text in completions]

    trainers = [
        grpo.train(str(folder / "my-model"), str(folder / "out"), kind, digits, **settings)
        for kind in (trl.GRPOTrainer, grpo.FusedHeadTrainer)
    ]
    assert calls
    assert trainers[1].accelerator.num_processes == 2
    for theirs, found in zip(*(x.state.log_history[:2] for x in trainers), strict=True):
        assert theirs["grad_norm"] > 0.01
        for name in ("grad_norm", "loss", "entropy", "kl"):
            assert found[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-6)
    torch.testing.assert_close(*(x.model.state_dict() for x in trainers), atol=1e-5, rtol=0)


def test_trl_trains_as_it_does_with_its_own_head(folder):
    on_ranks(_trl, folder)


def _megatron(folder):
    grpo, samples = example("grpo_megatron"), read_samples(folder)
    # Megatron's own attention forks the GPU's random state for a dropout that is off.
    tracker = SimpleNamespace(fork=contextlib.nullcontext)
    grpo.tensor_parallel.get_cuda_rng_tracker = lambda: tracker

    for tp in (1, 2):
        flags = ["--tp", str(tp), "--vocab", "1002", "--max-tokens", "40"]
        gradients = grpo.main([str(folder / "rollouts.jsonl"), *flags])
        with grpo.megatron_state(tp):
            stock = grpo.build_model(1002, stock=True)

            def logits_of(tokens, stock=stock):
                future = torch.ones(1, 1, tokens.shape[1], tokens.shape[1]).triu(1).bool()
                return stock(tokens, None, future, runtime_gather_output=True)

            plain_backward(samples, logits_of)
        expected = [parameter.main_grad for parameter in stock.parameters()]
        assert torch.nn.utils.get_total_norm(expected) > 0.1
        torch.testing.assert_close(gradients, expected, atol=1e-6, rtol=1e-4)
    assert "rl_megatron" not in sys.modules
    assert dist.get_world_size() == 2


def test_a_stock_megatron_model_at_dp_2_and_tp_2(folder):
    on_ranks(_megatron, folder)


def _gains():
    with contextlib.redirect_stdout(io.StringIO()) as table:
        flags = ["--quick", "--device", "cpu", "--rounds", "1", "--layers", "1"]
        example("grpo_transformers_gains").main(flags)
    return [line.strip("| ").split(" | ") for line in table.getvalue().splitlines()[2:]]


def test_the_benchmark_times_steps_with_the_same_gradient():
    (rows,) = on_ranks(_gains, ranks=1)
    plain = {row[0]: float(row[-1]) for row in rows if row[1] == "plain"}
    assert len(rows) == 5
    for row in rows:
        assert float(row[-1]) == pytest.approx(plain[row[0]], rel=1e-4)
