"""Sampling and an update on two ranks, at each kind of parallelism, beside one rank.

On a CPU the two ranks divide the cores that the one rank has to itself. No layout can gain much
then, and the ratios show what each loses to its exchanges. The models have random weights.
"""

import argparse
import functools
import math
import tempfile
import time

import transformers
from workloads import in_new_process, make_samples

from rl_megatron import Layout, Request, Trainer, TrainerConfig
from rl_megatron._dist.launch import launch

PROMPT, RESPONSE, GROUP = 32, 32, 4
LAYOUTS = {
    "llama": [{}, {"dp": 2}, {"tp": 2}, {"cp": 2}, {"pp": 2}],
    "mixtral": [{}, {"dp": 2, "ep": 2}, {"tp": 2, "ep": 2}, {"tp": 2, "etp": 2}],
}


def write_model(folder, family, options):
    """The mixture has eight experts, and a token's two are as wide as the dense layer."""
    width = options.width
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=width,
        intermediate_size=width * (2 if family == "llama" else 1),
        num_hidden_layers=options.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=16_000,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def measure(config, options):
    """The best seconds of sampling, and of an update. The first round loads the kernels."""
    trainer = Trainer(config)
    samples = make_samples([RESPONSE] * options.answers, PROMPT, GROUP)
    prompts = [sample.tokens[:PROMPT] for sample in samples[::GROUP]]
    requests = [Request(prompt, range(GROUP), RESPONSE, 1.0, 1.0) for prompt in prompts]
    works = functools.partial(trainer.sample, requests), functools.partial(trainer.update, samples)
    best = [math.inf] * len(works)
    for _ in range(1 + options.rounds):
        for at, work in enumerate(works):
            started = time.perf_counter()
            work()
            best[at] = min(best[at], time.perf_counter() - started)
    return {"seconds": best}


def launched(config, options):
    return launch(config.layout, functools.partial(measure, config, options))


def compare(family, folder, options):
    alone = None
    for sizes in LAYOUTS[family]:
        config = TrainerConfig(model=folder, exact=options.exact, layout=Layout(**sizes))
        seconds = in_new_process(launched, config, options)["seconds"]
        alone = alone or seconds
        layout = ", ".join(f"{key.upper()} {size}" for key, size in sizes.items()) or "One rank"
        cells = (f"{own:.2f} s ({one / own:.2f}×)" for own, one in zip(seconds, alone, strict=True))
        print(f"| {family} | {layout} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--answers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--exact", action="store_true")
    options = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    print("| Model | Layout | Sampling | Update |\n| --- | --- | --- | --- |")
    for family in options.families:
        with tempfile.TemporaryDirectory() as folder:
            write_model(folder, family, options)
            compare(family, folder, options)


if __name__ == "__main__":
    main()
