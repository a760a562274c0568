"""The configurations for GPUs: each runs scaled down, and fits its devices by the estimate."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rl_megatron import load_config
from rl_megatron.cli import main
from rl_testing import run_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"
PRELOAD = ("rl_megatron._commands.preload", "torch.utils.tensorboard")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES += ("num_key_value_heads", "vocab_size", "max_position_embeddings")
EXPERTS = ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "head_dim")
# Each example's kind of model, its real sizes, and ours.
MODELS = {
    "gsm8k": ("qwen2", (1536, 8960, 28, 12, 2, 151936, 32768), (16, 32, 1, 2, 2, 4, 64)),
    "dapo": ("qwen2", (5120, 27648, 64, 40, 8, 152064, 131072), (16, 32, 1, 2, 2, 4, 64)),
    "experts": (
        "qwen3_moe",
        (2048, 6144, 48, 32, 4, 151936, 40960, 128, 8, 768, 128),
        (16, 32, 1, 2, 2, 4, 64, 4, 2, 8, 8),
    ),
}
GSM8K_ROW = {"question": "What is 1 + 1?", "answer": "1 + 1 = <<1+1=2>>2\n#### 2"}
VERL_ROW = {
    "prompt": [{"role": "user", "content": "What is 1 + 1?"}],
    "reward_model": {"ground_truth": "2"},
    "data_source": "math_dapo",
}
SMALLER = {
    "gsm8k": "",
    "dapo": "layout.dp=1 layout.tp=1 sampling.overlong_tokens=1 eval_answers=2",
    "experts": "layout.dp=1 layout.ep=2",
}


def model_config(name, sizes):
    return transformers.AutoConfig.for_model(
        MODELS[name][0], **dict(zip(SIZES + EXPERTS, sizes, strict=False)), eos_token_id=0
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_example_runs_scaled_down(name, tmp_path):
    if 0 < torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs, or none")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(model_config(name, MODELS[name][2]))
    model.save_pretrained(tmp_path / "model")
    words = Tokenizer(models.WordLevel({"</s>": 0, "1": 1, "2": 2, "?": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(tmp_path / "model")
    config = tmp_path / "run.toml"
    config.write_text((EXAMPLES / f"{name}.toml").read_text())
    for path in (data := load_config(config).data).prompts, data.eval_prompts:
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = [VERL_ROW if name == "dapo" else GSM8K_ROW] * 2
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)

    sizes = "sampling.prompts_per_step=2 sampling.group_size=32 sampling.max_new_tokens=3"
    flags = [word for pair in f"{sizes} {SMALLER[name]}".split() for word in ("--set", pair)]
    flags += ["--model", tmp_path / "model", "--out", tmp_path / "out", "--steps", 2]
    arguments = ["train", *map(str, [config, *flags])]
    ranks, backend = 1 if name == "gsm8k" else 2, "nccl" if torch.cuda.is_available() else "gloo"
    statuses = run_ranks(
        lambda: main(arguments), ranks, backend=backend, preload=PRELOAD, timeout=240
    )
    assert statuses == [0] * ranks
    rows = list(map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines()))
    assert all(row["grad_norm"] > 0 and row["equal_groups"] < 1 for row in rows)
    assert "eval_reward" in rows[-1]


@pytest.mark.parametrize(("name", "devices"), [("gsm8k", 1), ("dapo", 64), ("experts", 16)])
def test_an_example_fits_its_devices_by_the_estimate(name, devices, tmp_path, capsys):
    model_config(name, MODELS[name][1]).save_pretrained(tmp_path)
    flags = ["--model", str(tmp_path), "--devices", str(devices), "--memory", "79"]
    assert main(["estimate", str(EXAMPLES / f"{name}.toml"), *flags]) == 0
    printed = capsys.readouterr().out
    assert "the configured layout" in printed
    assert "does not fit" not in printed
