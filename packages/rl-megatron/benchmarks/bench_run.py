"""What a run waits for outside its steps: a save, and a large file of prompts at the start."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch.distributed.checkpoint as dcp
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from rl_megatron import Trainer, TrainerConfig
from rl_megatron._learner.optimizer import STATE
from rl_megatron._run.saving import Saver
from rl_megatron._run.trainer import trained_networks
from rl_megatron._store.folder import RunFolder
from rl_megatron._store.retention import Retention

RUN = """
model = "small"
steps = 1
sampling.max_new_tokens = 2
data.prompts = "prompts.jsonl"
"""


def make_model(folder, width, layers, vocab):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**shape, num_attention_heads=4, vocab_size=vocab)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{at}": at for at in range(vocab)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.save_pretrained(folder)


def timed(begin, finish):
    started = time.perf_counter()
    under_way = begin()
    waited = time.perf_counter() - started
    finish(under_way)
    return waited, time.perf_counter() - started


def saving(folder, width):
    make_model(folder / "large", width, 12, 8192)
    trainer = Trainer(TrainerConfig(model=str(folder / "large")))
    shards = trained_networks(trainer)["policy"].optimizer.shards
    state = {f"{at}.{name}": getattr(one, name) for at, one in enumerate(shards) for name in STATE}
    state |= {f"{at}.weight": one.weight.param.detach() for at, one in enumerate(shards)}
    saver = Saver(trainer, RunFolder(folder / "saved"))
    ways = {
        "rl-megatron": (lambda: saver.begin({}, Retention()), lambda _: saver.finish()),
        "torch's async_save": (
            lambda: dcp.async_save(state, checkpoint_id=folder / "torch"),
            lambda future: future.result(),
        ),
    }
    print(f"saving {sum(tensor.nbytes for tensor in state.values()) / 2**30:.2f} GiB")
    for name, way in ways.items():
        waited, whole = map(min, zip(*(timed(*way) for _ in range(3)), strict=True))
        print(f"  {name:<20} training waits {waited:.2f} s of {whole:.2f} s", flush=True)


def starting(folder, counts):
    make_model(folder / "small", 16, 1, 100)
    (folder / "run.toml").write_text(RUN)
    command = [sys.executable, "-m", "rl_megatron", "train", folder / "run.toml", "--out"]
    for count in counts:
        with (folder / "prompts.jsonl").open("w") as file:
            for at in range(count):
                row = {"prompt": f"w{at % 97} w{at % 89} " * 25, "label": str(at)}
                file.write(json.dumps(row) + "\n")
        started = time.perf_counter()
        with subprocess.Popen([*command, folder / str(count)], stdout=subprocess.PIPE) as job:
            if not any(line.startswith(b"step 1:") for line in job.stdout):
                sys.exit("the run failed")
            seconds = time.perf_counter() - started
            job.communicate()
        print(f"{count:>9,} prompts: the first step has ended after {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="toy sizes")
    is_quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder:
        saving(Path(folder), 32 if is_quick else 512)
        starting(Path(folder), [10] if is_quick else [10, 1_000_000])


if __name__ == "__main__":
    main()
