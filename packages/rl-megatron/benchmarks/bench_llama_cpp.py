"""The built-in sampler beside llama.cpp, on SmolLM2-135M's shapes and the same threads.

Give it the folder of `llama-batched-bench`, built with `GGML_NATIVE`: a portable build is several
times slower. Without one it times our side alone.

Both sides get the same random weights, share no prefix, and make the same number of passes. A time
covers the prompts and the answers. Ours also has the scheduler and the draws; llama.cpp draws
nothing. Our steps are recorded in the first repeat, as they are in a run's first step.
Random weights repeat nothing, so speculation gains nothing.
"""

import argparse
import json
import math
import random
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import transformers

from rl_megatron import Request, Trainer, TrainerConfig

SHAPES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
# Answers, and the tokens of each prompt and each answer.
WORKLOADS = [(1, 64, 64), (8, 64, 64), (32, 64, 48), (1, 1500, 64)]


def write_gguf(model, path, dtype):
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name = names.get_name(name, try_suffixes=[".weight"])
        if dtype == "bfloat16" and weight.dim() == 2:
            stored = weight.detach().bfloat16().view(torch.uint8).numpy()
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(folder, weights, workload, flash_attention):
    answers, prompt, new = workload
    options = {
        "--model": weights,
        "--threads": torch.get_num_threads(),
        "--ctx-size": answers * (prompt + new),
        "--flash-attn": flash_attention,
        "-npl": answers,
        "-npp": prompt,
        "-ntg": new,
        "--output-format": "jsonl",
    }
    command = [folder / "llama-batched-bench", *(str(x) for pair in options.items() for x in pair)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"llama-batched-bench failed:\n{done.stderr[-2000:]}")
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("{"))
    return json.loads(line)["t"]


def our_seconds(trainer, workload):
    answers, prompt, new = workload
    ids = range(SHAPES["vocab_size"])
    # The first token comes from the prompt's pass, so one more makes `new` decoding steps.
    requests = [
        Request(random.Random(seed).choices(ids, k=prompt), [seed], new + 1, 1.0, 1.0)
        for seed in range(answers)
    ]
    started = time.perf_counter()
    trainer.sample(requests)
    return time.perf_counter() - started


def compare(model, scratch, dtype, options):
    exact = dtype == "float32"
    trainer = Trainer(TrainerConfig(model=scratch, dtype=dtype, exact=exact))
    our_seconds(trainer, (2, 20, 4))  # kernels are loaded or compiled
    weights = Path(scratch) / "model.gguf"
    if options.folder:
        write_gguf(model, weights, dtype)
    for workload in WORKLOADS:
        ours = theirs = math.inf
        # In turns, so that both sides meet the machine in the same state.
        for _ in range(options.repeats):
            ours = min(ours, our_seconds(trainer, workload))
            for choice in options.flash_attention if options.folder else ():
                theirs = min(theirs, llama_cpp_seconds(options.folder, weights, workload, choice))
        answers, prompt, new = workload
        peer = f"{theirs:.2f} | {theirs / ours:.2f}×" if options.folder else "|"
        mode = f"{dtype}, {'exact' if exact else 'default'}"
        print(f"| {answers} × ({prompt:,} + {new}) | {mode} | {ours:.2f} | {peer} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="where llama-batched-bench is")
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=3, help="each side's best time counts")
    parser.add_argument(
        "--flash-attention", nargs="+", default=["on", "off"], help="llama.cpp's best counts"
    )
    options = parser.parse_args()
    if options.folder and not (options.folder / "llama-batched-bench").is_file():
        parser.error(f"{options.folder} has no llama-batched-bench")
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPES))
    print("| Answers × (prompt + new tokens) | Mode | Lockstep, s | llama.cpp, s | Speed |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        for dtype in options.dtype:
            compare(model, scratch, dtype, options)


if __name__ == "__main__":
    main()
