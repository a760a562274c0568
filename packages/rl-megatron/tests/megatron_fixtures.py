"""Tiny models, ragged rollouts, and a way to run code on a layout's ranks."""

import contextlib
import dataclasses
import functools
import io
import json
import random
import signal
import subprocess

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rl_megatron import Sample, TrainerConfig
from rl_megatron._logs.metrics import depends_on_machine
from rl_megatron.cli import main
from rl_testing import run_ranks

BACKEND = "nccl" if torch.cuda.is_available() else "gloo"
PRELOAD = (
    "rl_megatron._commands.preload",
    "transformers.models.llama.modeling_llama",
    "torch.utils.tensorboard",
)
VOCAB = 1001
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 2.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False, "rope_parameters": YARN_ROPE}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "head_dim": 12}),
    # Three key-value heads and six layers, for the odd sizes.
    "odd": (
        "llama",
        {"num_attention_heads": 6, "num_key_value_heads": 3, "num_hidden_layers": 6},
    ),
}


def make_model(folder, name, **changes):
    family, options = MODELS[name]
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 84,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 256,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **shape | options | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for key, param in model.named_parameters():  # gains and biases must matter too
        param.data = 0.15 * torch.randn(param.shape, generator=generator) + ("norm" in key)
    model.save_pretrained(folder, max_shard_size="200KB" if name == "qwen2" else "1GB")
    return folder


def add_tokenizer(folder, size):
    words = {"?": 0, "<s>": 1, "</s>": 2} | {f"w{token}": token for token in range(3, size)}
    backend = Tokenizer(models.WordLevel(words, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder)


def make_samples(seed=0):
    """Groups of several sizes in no order, with every awkward kind of sample among them."""
    rng = random.Random(seed)

    prompts = {}

    def sample(total, response, group, **fields):
        tokens = [rng.choice([2, 7, VOCAB - 1, rng.randrange(VOCAB)]) for _ in range(total)]
        prompt = total - response
        tokens[:prompt] = prompts.setdefault((group, prompt), tokens[:prompt])
        log_probs = [rng.uniform(-8.5, -6.5) for _ in range(response)]
        return Sample(tokens, response, rng.random(), group, rollout_log_probs=log_probs, **fields)

    return [
        sample(131, 120, 0),
        sample(10, 2, 1),  # at zigzag CP 2, rank 0 scores none of it
        sample(47, 30, 0, loss_mask=[int(at % 7 < 4) for at in range(30)]),
        sample(2, 1, 1),
        sample(33, 17, "b", rollout_id="cut"),
        sample(9, 0, 0),
        sample(25, 9, "b"),  # the same prompt as the first of its group
        sample(17, 1, "b"),
        sample(12, 5, 1, loss_mask=[0] * 5),
        sample(25, 6, "b", rollout_id="cut"),
        sample(20, 11, "alone"),
    ]


def write_rollouts(path, samples):
    path.write_text("".join(json.dumps(dataclasses.asdict(sample)) + "\n" for sample in samples))
    return path


def make_config(model, layout=(), algorithm=(), optimizer=(), **settings):
    # A large epsilon keeps Adam's step smooth, so that updated weights can be compared closely.
    return TrainerConfig(
        model=str(model),
        layout={"max_tokens": 128} | dict(layout),
        algorithm=dict(algorithm),
        optimizer={"lr": 2e-3, "critic_lr": 3e-3, "eps": 1e-3} | dict(optimizer),
        **settings,
    )


def skip_without_devices(ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or none")


def on_ranks(function, config, *args):
    """Each rank's result of `function(config, *args)`."""
    ranks = config.layout.world_size
    skip_without_devices(ranks)

    def run():
        # On torch 2.16, megatron-core 0.19 cannot read back a tensor that plain pickle wrote.
        torch.save(function(config, *args), buffer := io.BytesIO())
        return buffer.getvalue()

    results = run_ranks(run, ranks, preload=PRELOAD, backend=BACKEND, timeout=240)
    return [torch.load(io.BytesIO(result), "cpu", weights_only=True) for result in results]


def slow(*values):
    """A case of a wide matrix, which `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def layout_id(value):
    if isinstance(value, dict):
        return (
            "-".join(f"{key}{'' if size is True else size}" for key, size in value.items()) or "one"
        )
    return None


def command(*arguments, ranks=None, before=None):
    """Run `rl-megatron` in a warm process, and return its status, output and error text.

    With `ranks`, it joins a job of that size, as under torchrun. `before` runs first on each rank.
    """

    def run():
        if before is not None:
            before()
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([str(argument) for argument in arguments])
        return status, out.getvalue(), err.getvalue()

    skip_without_devices(ranks or 1)
    backend = BACKEND if ranks else None
    return run_ranks(run, ranks or 1, backend=backend, preload=PRELOAD, timeout=240)[0]


def interruptible(arguments):
    """A process that SIGINT reaches. It would inherit that a shell's background job ignores it."""
    restore = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, preexec_fn=restore)


def train(config, out, *flags, **options):
    status, printed, error = command("train", config, "--out", out, *flags, **options)
    assert status == 0, error
    return printed


def read_metrics(out):
    """Each step's logged numbers, apart from those of time, memory and the plan."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [results(row) for row in rows]


def results(metrics):
    return {name: value for name, value in metrics.items() if not depends_on_machine(name)}


def model_bytes(out):
    return (out / "hf" / "model.safetensors").read_bytes()
