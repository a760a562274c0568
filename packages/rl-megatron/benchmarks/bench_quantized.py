"""LoRA on a bfloat16 model, plain and with `lora.quantize`: memory, time and the scores' change.

Each has a process of its own. They take turns, and each one's best time counts.
"""

import argparse
import contextlib
import time

from workloads import MODEL, make_samples, own_process, peak_memory

HELD = {}  # this process's trainer, between the calls that it is sent
PROMPT = list(range(100, 132))


def build(model, bits):
    """Returns the memory that the imports took, and all behind the frozen weights, in GiB."""
    from rl_megatron import Trainer, TrainerConfig
    from rl_megatron._learner.learner import network_of

    imports = peak_memory()
    settings = {"layout": {"max_tokens": 512}, "lora": {"rank": 16, "quantize": bits}}
    HELD["trainer"] = trainer = Trainer(TrainerConfig(model=model, dtype="bfloat16", **settings))
    frozen = [x for x in network_of(trainer.policy).all_weights if not x.param.requires_grad]
    tensors = [x.param for x in frozen]
    tensors += [t for x in frozen if x.packed for t in (x.packed.codes, x.packed.scales, x.room)]
    held = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
    return imports, sum(held.values()) / 2**30


def scores(model):
    """Of a page of English that every installation has."""
    from transformers import AutoTokenizer

    from rl_megatron import Sample

    tokens = AutoTokenizer.from_pretrained(model)(argparse.__doc__)
    sample = Sample.unscored(tokens.input_ids[:512], min(512, len(tokens.input_ids)) - 1)
    return HELD["trainer"].log_probs([sample])[0].tolist()


def times(tokens):
    """Of an update on twice that many tokens, and of 8 answers of a sixteenth as many each."""
    from rl_megatron import Request

    started = time.perf_counter()
    HELD["trainer"].update(make_samples([tokens - 16] * 2, 16, 2))
    middle = time.perf_counter()
    HELD["trainer"].sample([Request(PROMPT, range(8), tokens // 16, 1.0, 1.0)])
    return middle - started, time.perf_counter() - middle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="a quarter of the tokens")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        calls = {bits: stack.enter_context(own_process()) for bits in (None, 8, 4)}
        built = {bits: call(build, options.model, bits) for bits, call in calls.items()}
        found = {bits: call(scores, options.model) for bits, call in calls.items()}
        tokens = 128 if options.quick else 512
        turns = [
            {x: call(times, tokens) for x, call in calls.items()} for _ in range(options.turns)
        ]
        print("| bits | weights, GiB | rise in memory, GiB | loss | update, s | sampling, s |")
        print("| --- " * 6 + "|")
        for bits, call in calls.items():
            imports, weights = built[bits]
            update, sampling = (min(turn[bits][at] for turn in turns) for at in range(2))
            loss = -sum(found[bits]) / len(found[bits])
            cells = weights, call(peak_memory) - imports, loss, update, sampling
            print(f"| {bits or 16} | " + " | ".join(f"{x:.3f}" for x in cells) + " |")


if __name__ == "__main__":
    main()
