"""What `rl-megatron estimate` predicts, beside the peak that the fullest rank then reaches.

Each case is three steps of `train`, in new processes. It saves after the second too, since a run's
last save makes no copy of the state. All models but one are random.
The peak is the process's resident memory on a CPU, and torch's allocated memory on a GPU.
"""

import argparse
import contextlib
import functools
import io
import json
import resource
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import MODEL

import rl_megatron
from rl_megatron._commands.estimate import find_workload
from rl_megatron._commands.footprint import Footprint
from rl_megatron._dist.launch import launch

PROMPT_TOKENS = 500
SHAPE = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
TINY = {"hidden_size": 16, "head_dim": 8}
MODELS = {
    "tiny": ("llama", {"intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 600} | TINY),
    "dense": ("llama", {"intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 32000}),
    "experts": (
        "qwen3_moe",
        {"moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 4}
        | {"num_hidden_layers": 4, "vocab_size": 8000},
    ),
}
SHARED = {"layout.share_prompts": True}
CASES = {
    "plain": ("dense", {}),
    "runtime alone": ("tiny", {}),
    "bfloat16": ("dense", {"dtype": "bfloat16"}),
    "exact": ("dense", {"exact": True}),
    "recompute": ("dense", {"layout.recompute": True}),
    "ppo with kl": ("dense", {"algorithm.name": "ppo", "algorithm.kl_coef": 0.1}),
    "lora": ("dense", {"lora.rank": 16}),
    "dp 2, sharded": ("dense", {"layout.dp": 2, "layout.distributed_optimizer": True}),
    "tp 2": ("dense", {"layout.tp": 2}),
    "cp 2": ("dense", {"layout.cp": 2}),
    "pp 2": ("dense", {"layout.pp": 2, "layout.max_tokens": 1024}),
    "experts": ("experts", {}),
    "experts, ep 2": ("experts", {"layout.dp": 2, "layout.ep": 2}),
    "long answers": ("dense", {"sampling.group_size": 8, "sampling.max_new_tokens": 200} | SHARED),
    "SmolLM2-135M": (MODEL, {"sampling.group_size": 4} | SHARED),
}
CONFIG = """
steps = 3
save_every = 2
data = { prompts = "prompts.jsonl", reward = "reward.py:length", chat_template = false }
sampling = { prompts_per_step = 2, group_size = 2, max_new_tokens = 12 }
layout.share_prompts = false
exact_tree_tokens = 0
"""


def make_model(folder, name, quick):
    family, shape = MODELS[name]
    shape = SHAPE | shape | ({"num_hidden_layers": 2, "vocab_size": 600} if quick else {})
    config = transformers.AutoConfig.for_model(family, **shape, max_position_embeddings=1024)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = ["a", "b", *map(str, range(598))]
    backend = Tokenizer(
        models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="a")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def train_and_measure(config):
    with contextlib.redirect_stdout(io.StringIO()):
        rl_megatron.train(config, overwrite=True)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peaks = [None] * dist.get_world_size()
    dist.all_gather_object(peaks, torch.cuda.max_memory_allocated() or resident)
    return max(peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {list(CASES)}")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prompts = (f" {word}" * PROMPT_TOKENS for word in "ab")
        (folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": p}) for p in prompts))
        (folder / "reward.py").write_text("def length(response):\n    return len(response)\n")
        (folder / "run.toml").write_text(CONFIG)
        print(f"{'GiB':16} estimated  measured   error")
        for case in arguments.cases or list(CASES)[: 1 if arguments.quick else None]:
            model, changes = CASES[case]
            if model in MODELS and not (folder / model).exists():
                make_model(folder / model, model, arguments.quick)
            paths = {
                "model": str(folder / model) if model in MODELS else model,
                "out": folder / "out",
            }
            config = rl_megatron.load_config(folder / "run.toml", paths | changes)
            footprint = Footprint(
                find_workload(config, PROMPT_TOKENS, not torch.cuda.is_available())
            )
            expected = footprint.peak(footprint.fullest(config.layout)) / 2**30
            work = functools.partial(train_and_measure, config)
            peak = launch(config.layout, work, for_check=True) / 2**30
            print(f"{case:16} {expected:9.2f} {peak:9.2f} {expected / peak - 1:+7.0%}", flush=True)


if __name__ == "__main__":
    main()
